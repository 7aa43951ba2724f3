import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mutoscope
from collector import Collector
from fleet import command, wait_for
from mutoscope.traffic.rate_limiter import RateLimiter
from samples import TINY
from stacks import JOBS, Http, UnforkedStack


def test_a_key_is_stored_hashed_works_at_once_and_ends_when_revoked(stack):
    made = json.loads(stack.command("keys", "create", "zoë", "--rate", 50, "--json").stdout)
    zoe = Http(stack.url, made["api_key"])
    job_id = zoe.post().json()["job_id"]
    assert made["api_key"] not in str(stack.sql("SELECT * FROM keys"))
    for name, cause in (("zoë", "already"), ("operator", "own"), ("a'b", "no key name")):
        assert cause in stack.command("keys", "create", name).stderr

    assert stack.command("keys", "revoke", "zoë").returncode == 0
    wait_for(lambda: zoe.post().status_code == 401)
    again = Http(stack.url, stack.command("keys", "create", "zoë").stdout.strip())
    assert again.job(job_id).json()["caller"] == "zoë"
    listed = json.loads(stack.command("keys", "list", "--json").stdout)["keys"]
    zoes = [(k["rate_per_s"], k["revoked_at"] is None) for k in listed if k["name"] == "zoë"]
    assert zoes == [(50, False), (10, True)]


def test_a_key_is_held_to_its_rate_and_its_priority(stack):
    slow, low = stack.new_caller("--rate", "0.01"), stack.new_caller("--priority", "low")
    first, second = slow.post(), slow.post({"Prefer": "respond-async"})
    assert (first.status_code, second.status_code) == (200, 429)
    assert 0 < int(second.headers["Retry-After"]) <= 100 and slow.job(first.json()["job_id"]).ok

    assert [low.post(priority=p).status_code for p in ("high", "normal", "low")] == [403, 403, 200]
    assert low.job(low.post().json()["job_id"]).json()["priority"] == "low"
    assert stack.post(priority="high").ok


@given(st.floats(0.1, 50), st.lists(st.floats(0, 1), max_size=100))
def test_a_bucket_never_gives_more_than_its_rate_and_its_size(per_s, pauses_s):
    limiter, now_s, taken = RateLimiter(), 100.0, 0
    for pause_s in pauses_s:
        now_s += pause_s
        taken += limiter.take(1000, per_s, 3, now_s)
        assert 3 <= taken <= 3 + per_s * (now_s - 100) + 1e-6


def test_one_key_can_neither_see_nor_cancel_anothers_jobs(stack):
    ann, bo = stack.new_caller(), stack.new_caller()
    ann.post(job_id="done")
    ann.until(ann.background(job_id="stored"), "succeeded")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(ann.post, job_id="running", params={"seconds": 600})
        ann.until("running", "running")
        ann.background(job_id="waiting")
        for job_id in ("done", "stored", "running", "waiting"):
            answers = bo.job(job_id), bo.job(job_id, then="/video"), bo.job(job_id, "DELETE")
            assert [answer.status_code for answer in answers] == [404] * 3
        with mutoscope.connect_blocking(stack.facts["nats_url"]) as client:
            assert not client.cancel("running")
        assert bo.call("GET", JOBS).json() == {"jobs": []}
        statuses = [job["status"] for job in ann.call("GET", JOBS).json()["jobs"]]
        assert statuses == ["waiting", "running", "succeeded", "succeeded"]
        ann.job("running", "DELETE")
        assert running.result().status_code == 409
    assert bo.post(job_id="done", prompt="the same id is free for another key").ok
    for path in (f"{JOBS}?caller={ann.name}", "/v1/fleet", "/v1/tables", "/v1/tables/t/events"):
        assert bo.call("GET", path).status_code == 403
    assert len(stack.call("GET", f"{JOBS}?caller={ann.name}").json()["jobs"]) == 4


def test_the_operator_alone_manages_keys_and_a_key_writes_only_its_own_tables(stack):
    def send(caller, table):
        body = {"events": [{"user": "ann", "time": "2026-01-01T00:00:00Z"}]}
        response = caller.call("POST", f"/v1/tables/{table}/events", json=body)
        return "allowed" if "no table" in response.text else response.status_code

    made = stack.call("POST", "/v1/keys", json={"name": "shop", "rate_per_s": 100})
    shop = Http(stack.url, made.json()["api_key"])
    assert made.status_code == 201 and send(shop, "mine") == 403
    stack.call("PATCH", "/v1/keys/shop", json={"scopes": ["events:mine"], "quota_s": 50})
    assert (send(shop, "mine"), send(shop, "mine2"), send(stack, "mine2")) == (
        "allowed",
        403,
        "allowed",
    )
    changed = json.loads(
        stack.command("keys", "update", "shop", "--scope", "events:*", "--json").stdout
    )
    assert changed in stack.call("GET", "/v1/keys").json()["keys"] and changed["quota_s"] == 50
    wait_for(lambda: send(shop, "mine2") == "allowed")
    assert "webhook_secret" not in stack.call("GET", "/v1/keys").text
    for method, path, body, status in (
        ("GET", "", None, 200),
        ("POST", "", {"name": "shop"}, 409),
        ("POST", "", {"name": "operator"}, 400),
        ("POST", "", {"name": "a", "scopes": ["admin"]}, 400),
        ("PATCH", "/shop", {"quota_s": -1}, 400),
        ("PATCH", "/nobody", {}, 404),
        ("DELETE", "/shop", None, 200),
    ):
        assert shop.call(method, f"/v1/keys{path}", json=body).status_code == 403
        assert stack.call(method, f"/v1/keys{path}", json=body).status_code == status
    assert shop.post().status_code == 401


def test_a_spent_quota_refuses_new_jobs_and_holds_back_stored_ones(stack):
    caller = stack.new_caller("--quota", "0.3")
    first = caller.post(params={"seconds": 0.3}, user="spender").json()
    refused = caller.post()
    assert refused.status_code == 429 and 0 < int(refused.headers["Retry-After"]) <= 86_400
    assert stack.command("events", "forget", "spender").returncode == 0  # which refunds nothing
    (day,) = caller.call("GET", "/v1/usage").json()["usage"]
    assert day["gpu_s"] == pytest.approx(first["timings"]["work_s"], abs=1e-3)
    assert caller.call("GET", "/v1/caller").json()["used_s"] == pytest.approx(
        day["gpu_s"], abs=2e-3
    )
    assert caller.call("GET", "/v1/usage?caller=operator").status_code == 403

    stack.call("PATCH", f"/v1/keys/{caller.name}", json={"quota_s": day["gpu_s"] + 0.3})
    spender, held = (caller.background(params={"seconds": s}) for s in (1, 0))
    caller.until(spender, "succeeded")
    stack.until(stack.background(priority="low"), "succeeded")
    assert caller.job(held).json()["status"] == "waiting"
    stack.sql("UPDATE usage SET day = day - 1 WHERE caller = $1", caller.name)
    caller.until(held, "succeeded")


def test_only_the_operator_and_the_bus_learn_why_a_model_failed(stack):
    caller, fields = stack.new_caller("--rate", "100"), {"params": {"fault": "exit"}}
    caller.until(stored := caller.background(**fields), "failed")
    told = [
        *(caller.post(job_id="twice", **fields) for _ in range(2)),
        caller.post({"Accept": "text/event-stream"}, **fields),
        caller.post({"Accept": "video/mp4"}, **fields),
        caller.post({"Prefer": "respond-async"}, job_id=stored, **fields),
        caller.job("twice"),
        caller.job(stored, headers={"Accept": "text/event-stream"}),
        *(caller.call("GET", path) for path in (JOBS, "/v1/videos", f"/v1/videos/{stored}")),
    ]
    assert all("failed" in each.text and "exit(3)" not in each.text for each in told)
    assert "exit(3)" in stack.call("GET", f"{JOBS}?caller={caller.name}").text
    with (
        mutoscope.connect_blocking(stack.facts["nats_url"]) as client,
        pytest.raises(mutoscope.JobError, match=r"exit\(3\)"),
    ):
        client.animate(TINY, "", **fields)


def test_jobs_come_in_pages_and_by_a_part_of_their_prompt_or_id(stack):
    caller = stack.new_caller("--rate", "100")
    prompts = ["Élan [a]", "100% élan", "a.c", "abc\\", ""]
    for number, prompt in enumerate(prompts):
        caller.post(job_id=f"{number % 2}_{number}", prompt=prompt)

    def found(**query):
        page = caller.call("GET", JOBS, params=query | {"limit": 2}).json()
        rest = found(**query | {"cursor": page["next"]}) if "next" in page else []
        return rest + [job["prompt"] for job in page["jobs"]][::-1]

    assert found() == prompts and found(id_prefix="1_") == prompts[1::2]
    assert found(after="0001-01-01T00:00:00+23:59", before="9999-12-31T23:59:59-23:59") == prompts
    assert found(prompt="ÉLAN") == prompts[:2] and found(id_prefix="_") == []
    assert [found(prompt=each) for each in ("[A]", "% ", ".", "\\")] == [[p] for p in prompts[:4]]


def test_secrets_are_the_stacks_own_and_reach_no_log_trace_or_command_line(stack, tmp_path):
    with Collector() as collector, UnforkedStack(tmp_path / "data", **collector.settings) as other:
        facts, caller = other.facts, other.new_caller()
        urls = [url for name, url in facts.items() if name.endswith(("nats_url", "postgres_url"))]
        secrets = [facts["api_key"], caller.key, *(urlsplit(url).password for url in urls)]
        assert len(set(secrets)) == 6 and not any(s in str(stack.facts) for s in secrets)

        caller.until(caller.background(), "succeeded")
        Http(other.url, caller.key + "x").post()
        with mutoscope.connect_blocking(facts["nats_url"]) as client:
            client.animate(TINY, "")
        with socket.create_connection(("127.0.0.1", urlsplit(other.url).port)) as connection:
            connection.sendall(f"GET / HTTP/1.1\r\nAuthorization: {caller.key}\0\r\n\r\n".encode())
            assert b" 400 " in connection.recv(100)
        seen = [
            command("status", MUTOSCOPE_NATS_URL=facts["nats_url"].replace("client:", "x:")).stderr,
            command("jobs", MUTOSCOPE_POSTGRES_URL=f"postgresql://me:{secrets[0]}/x@").stderr,
        ]
        assert "refused the credentials" in seen[0] and "URL" in seen[1]
        wait_for(lambda: sum(span.name == "run" for _, span in collector.spans) == 2)
        seen += [other.log, str(collector.spans), other.call("GET", "/metrics").text]
        seen += [path.read_text() for path in other.folder.glob("*.*") if path.suffix != ".json"]
        seen += [str(psutil.Process(each["pid"]).cmdline()) for each in facts["processes"]]
        assert not [text for text in seen for secret in secrets if secret in text]
        assert {path.stat().st_mode & 0o777 for path in other.folder.glob("*.json")} == {0o600}
