import base64
import json
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import mutoscope
from fleet import Diary, environment, wait_for
from samples import PHOTO, TINY, bomb, frames_of, noise, saved
from stacks import JOBS, Http, Stack, events

ROOT = Path(__file__).parents[2]
STREAM = {"Accept": "text/event-stream"}


@contextmanager
def raw(stack, head, body=b""):
    with socket.create_connection(("127.0.0.1", urlsplit(stack.url).port), 30) as connection:
        start = f"POST {JOBS} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {stack.key}\r\n"
        connection.sendall(f"{start}{head}\r\n\r\n".encode() + body)
        yield connection


def test_json_a_form_and_the_bus_give_the_same_video(stack):
    fields = {"seed": 7, "size": 64, "frames": 4, "pin": True, "params": {"noise": True}}
    reply = stack.post(**fields).json()
    form = {name: json.dumps(value) for name, value in fields.items()} | {"prompt": "", "model": ""}
    as_form = stack.call("POST", JOBS, data=form, files={"image": ("a b.png", TINY)}).json()
    with mutoscope.connect_blocking(stack.facts["nats_url"]) as client:
        over_bus = client.animate(TINY, "", **fields)
    assert base64.b64decode(reply["video"]) == base64.b64decode(as_form["video"]) == over_bus.video
    assert set(reply) - {"model_version"} == {
        "job_id", "region", "worker", "video", "format", "seed", "warnings", "timings",
        "model", "quality", "width", "height", "frames", "fps",
    }  # fmt: skip


def test_json_and_a_form_both_carry_the_quality(stack):
    def as_form(quality):
        form = {"prompt": "zoom in", "job_id": "tiered", "quality": quality}
        return stack.call("POST", JOBS, data=form, files={"image": ("a.png", TINY)}).json()

    reply = stack.post(job_id="tiered", quality="any").json()
    assert reply["quality"] == "best" and as_form("any") == reply
    assert "job_id" in as_form("best")["error"]["message"]  # it is another request
    assert "quality" in as_form("quick")["error"]["message"]


def test_a_video_that_is_fetched_later_comes_with_the_rest_of_its_reply(stack):
    reply = stack.post(job_id="fetched later").json()
    record = stack.until(stack.background(), "succeeded")
    del reply["video"]
    for facts in (reply, record):
        header = stack.job(facts["job_id"], then="/video").headers["Mutoscope-Result"]
        assert json.loads(header) == {name: facts[name] for name in reply}


@pytest.mark.parametrize(
    ("accept", "fields", "given"),
    [
        ("video/mp4", {}, "video/mp4"),
        ("video/*", {}, "video/mp4"),
        ("IMAGE/GIF", {}, "image/gif"),
        ("application/json;q=0.2, video/webm", {}, "video/webm"),
        ("video/*, */*;q=0.1", {"format": "webm"}, "video/webm"),
        ("text/html, */*;q=0.8", {}, "application/json"),
    ],
)
def test_accept_chooses_the_answer(stack, accept, fields, given):
    response = stack.post({"Accept": accept}, seed=3, job_id=f"é\r\n{accept}", **fields)
    assert (response.status_code, response.headers["Content-Type"]) == (200, given)
    if given != "application/json":
        facts = json.loads(response.headers["Mutoscope-Result"])
        assert (facts["seed"], facts["job_id"]) == (3, f"é\r\n{accept}")
        assert given.endswith(facts["format"]) and frames_of(response.content).shape[1:3] == (
            32,
            32,
        )


def test_each_error_has_its_status_and_names_its_cause(stack):
    def form(*parts):
        return stack.call("POST", JOBS, files=[("image", TINY), ("prompt", "hi"), *parts])

    def body(data, kind="application/json"):
        return stack.call("POST", JOBS, {"Content-Type": kind}, data=data)

    cases = [
        (Http(stack.url, "wrong").post(), 401, "invalid", "unknown"),
        (stack.post({"Authorization": "Basic eDp5"}), 401, "invalid", "Bearer"),
        (body(b"{"), 400, "invalid", "JSON"),
        (body(b'{"prompt": "", "image_ref": "a"}'), 400, "invalid", "itself"),
        (body(b'{"params": {"a": ' + b"[" * 100_000), 413, "too_large", "nested"),
        (body(b'{"params": [' + b"0," * 400_000 + b"0]}"), 413, "too_large", "beside"),
        (body(b"--x\r\nnonsense", "multipart/form-data; boundary=x"), 400, "invalid", "form"),
        (body(b"", "multipart/form-data"), 400, "invalid", "form"),
        (form(("sise", "64")), 400, "invalid", "sise"),
        (form(("prompt", "twice")), 400, "invalid", "repeated"),
        (form(("size", "big")), 400, "invalid", "size"),
        (form(("params", "{")), 400, "invalid", "JSON"),
        (stack.post(image=b"Dear diary"), 400, "invalid", "not a JPEG"),
        (stack.post(image=bomb(10_000)), 413, "too_large", "pixels"),
        (stack.post(model="other"), 400, "invalid", "stand_ins:Scripted"),
        (stack.post({"Idempotency-Key": "a"}, job_id="b"), 400, "invalid", "differ"),
        (stack.post({"Idempotency-Key": "\xff"}), 400, "invalid", "UTF-8"),
        (stack.post({"Accept": "video/mp4"}, format="gif"), 406, "invalid", "image/gif"),
        (stack.post(params={"raises": "no memory"}), 500, "failed", "no memory"),
        (stack.post(params={"seconds": 60}, timeout_s=0.2), 504, "timeout", "0.2"),
        (stack.job("never sent"), 404, "invalid", "no job"),
        (stack.job("\0", "DELETE"), 404, "invalid", "no job"),
        (stack.call("GET", f"{JOBS}?status=lost"), 400, "invalid", "status"),
        (stack.call("PUT", JOBS), 405, "invalid", "openapi.json"),
    ]
    for response, status, code, cause in cases:
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (status, code) and cause in error["message"]
    with raw(stack, "Content-Length: 1000000000") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert stack.post().ok
    assert "Error handling request" not in stack.log


def test_progress_comes_as_events_and_then_the_ending(stack):
    *progress, (name, result) = events(stack.post(STREAM, True, params={"seconds": 0.5}))
    fractions = [data["fraction"] for _, data in progress if data["stage"] == "wait_around"]
    assert {name for name, _ in progress} == {"progress"} and name == "result" and result["video"]
    assert len(fractions) > 1 and fractions == sorted(fractions)
    *_, (name, failure) = events(stack.post(STREAM, True, params={"raises": "oops"}))
    assert (name, failure["error"]["code"]) == ("error", "failed")


def test_an_idempotency_key_runs_a_job_once(stack, tmp_path):
    diary, key = Diary(tmp_path), {"Idempotency-Key": '"a/{b} %2F?"'}
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: stack.post(key, params=diary.params()).json(), range(3)))
    assert replies[0] == replies[1] == replies[2] and len(diary.runs) == 1
    assert "different request" in stack.post(key, prompt="another").text
    assert stack.job("a/{b} %2F?").json()["status"] == "succeeded"
    video = stack.job("a/{b} %2F?", then="/video").content
    assert video == base64.b64decode(replies[0]["video"])
    assert stack.job(stack.post().json()["job_id"], then="/video").status_code == 410


def test_delete_cancels_a_job_and_frees_its_worker(stack):
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(stack.post, job_id="doomed", params={"seconds": 600})
        stack.until("doomed", "running")
        assert stack.job("doomed", then="/video").status_code == 409
        assert stack.job("doomed", "DELETE").json() == {"cancelled": True}
        assert sending.result().status_code == 409
    assert stack.job("doomed").json()["status"] == "cancelled" and stack.post().ok
    assert stack.job("doomed", "DELETE").json() == {"cancelled": False}


@pytest.mark.parametrize("accept", ["application/json", "text/event-stream"])
def test_hanging_up_cancels_a_job_and_leaves_its_id_free(stack, tmp_path, accept):
    diary = Diary(tmp_path)
    job = {"image": base64.b64encode(TINY).decode(), "prompt": "", "job_id": accept}
    body = json.dumps(job | {"params": diary.params(seconds=600)}).encode()
    for run in (1, 2):
        with raw(stack, f"Accept: {accept}\r\nContent-Length: {len(body)}", body):
            wait_for(lambda run=run: len(diary.runs) == run)
        stack.until(accept, "cancelled")
    assert stack.post().ok


@pytest.mark.parametrize("job_id", [None, "large"])
def test_a_picture_and_a_video_larger_than_a_message_travel_whole(stack, job_id):
    picture = saved(noise(1700, 1700), compress_level=0)
    options = {"size": 768, "frames": 16, "params": {"noise": True}, "job_id": job_id}
    video = stack.post({"Accept": "image/gif"}, image=picture, **options).content
    assert min(len(picture), len(video)) > 8 << 20 and frames_of(video).shape == (16, 768, 768, 3)


def test_overload_says_when_to_come_again_and_no_ledger_is_needed(tmp_path):
    with Stack(tmp_path, "--max-wait", "0", "--no-ledger") as stack:
        with stack.post(STREAM, True, job_id="long", params={"seconds": 600}):
            stack.until("long", "running")
            refused = stack.post()
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "overloaded")
        assert int(refused.headers["Retry-After"]) >= refused.json()["error"]["retry_after_s"] > 0
        assert stack.post({"Prefer": "respond-async"}).status_code == 501
        assert "no ledger" in stack.command("jobs").stderr


def test_every_service_says_whether_it_is_alive_and_ready(stack):
    processes = stack.call("GET", "/v1/fleet").json()["processes"]
    assert len({process["service"] for process in processes}) == 6
    for process in processes:
        anyone = Http(process["http_url"], "")
        assert [anyone.call("GET", path).status_code for path in ("/healthz", "/readyz")] == [
            200
        ] * 2


def test_a_service_off_the_bus_is_alive_and_not_ready(fleet):
    fleet.start("router")
    with mutoscope.connect_blocking(fleet.url) as client:
        (router,) = (Http(process.http_url, "") for process in wait_for(client.status))
    fleet.nats.kill()
    wait_for(lambda: router.call("GET", "/readyz").status_code == 503)
    assert router.call("GET", "/healthz").ok


def test_the_curl_examples_in_the_docs_work(stack, tmp_path):
    shutil.copy(PHOTO, tmp_path / "cat.jpg")
    (tmp_path / "data").symlink_to(stack.folder)
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/http.md").read_text(), re.S))
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=tmp_path, capture_output=True, text=True, env=environment(no_proxy="127.0.0.1"),
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert "event: result" in done.stdout and '{"cancelled":false}' in done.stdout
    for name in ("zoom.mp4", "pan.gif", "night.mp4"):
        assert len(frames_of((tmp_path / name).read_bytes())) > 0
