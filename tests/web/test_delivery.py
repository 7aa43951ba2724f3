"""Videos, webhooks, fetched pictures and the guard, on one stack of two regions."""

import base64
import hashlib
import hmac
import json
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

import mutoscope
from apps import App, bulk, files_in
from fleet import Diary, wait_for
from mutoscope_gateway.video_store import VideoStores
from samples import TINY, noise, saved
from stacks import JOBS, Minio, UnforkedStack

ASYNC, ORIGIN = {"Prefer": "respond-async"}, "https://app.example.com"
HUGE_BYTES = 77_000_000


class BulkyStack(UnforkedStack):
    model = "apps:Bulky"


@pytest.fixture(scope="module")
def app():
    with App() as started:
        yield started


@pytest.fixture(scope="module")
def stack(tmp_path_factory, app):
    flags = ["--regions", "eu,us", "--max-wait", "3600", "--guard", "apps:Moody"]
    flags += ["--allow-host", app.url.removeprefix("http://"), "--cors-origin", f"{ORIGIN}:443/"]
    with BulkyStack(tmp_path_factory.mktemp("delivery") / "data", *flags) as started:
        yield started


def finished(caller, **fields):
    return caller.until(caller.background(**fields), "succeeded")


def peak_bytes_of_twelve_downloads(gateway, pid, address):
    def download(_):
        digest = hashlib.sha256()
        with gateway.fetch(address, stream=True) as response:
            all_begun.wait(60)
            for piece in response.iter_content(1 << 20):
                digest.update(piece)
        return response.status_code, digest.digest()

    all_begun, whole = threading.Barrier(12), hashlib.sha256(bulk(HUGE_BYTES)).digest()
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(download, range(12))) == [(200, whole)] * 12
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    print(f"The gateway's peak: {peak / 1e6:.0f} MB")
    return peak


def test_twelve_downloads_of_a_huge_video_arrive_whole_from_a_small_gateway(stack):
    pid, gateway = stack.gateways()["eu"]
    record = finished(stack, prompt=f"bytes {HUGE_BYTES}", pin=True)
    assert stack.sql("SELECT count(video) FROM background") == [(0,)]
    assert peak_bytes_of_twelve_downloads(gateway, pid, record["video_url"]) < 300e6
    stack.sql(  # as the previous release kept it
        """WITH moved AS (UPDATE videos SET entry = NULL WHERE entry = $1)
        UPDATE background SET video = $2 WHERE entry = $1""",
        record["entry"], bulk(HUGE_BYTES),
    )  # fmt: skip
    assert peak_bytes_of_twelve_downloads(gateway, pid, record["video_url"]) < 300e6
    assert stack.fetch(record["video_url"], {"Range": "bytes=5-9"}).content == bulk(9000)[5:10]
    assert stack.job(record["job_id"], "DELETE", "/video").json() == {"deleted": True}
    assert stack.sql("SELECT count(video) FROM background") == [(0,)]


@pytest.mark.parametrize("size_bytes", [9000, 9_000_000])
@pytest.mark.parametrize("headers", [ASYNC, {}])
def test_any_gateway_serves_a_signed_address_in_ranges_until_its_video_is_deleted(
    stack, headers, size_bytes
):
    video, job_id = bulk(size_bytes), f"é/{size_bytes} {len(headers)}"
    assert stack.post(headers, job_id=job_id, prompt=f"bytes {size_bytes}").ok
    address = stack.until(job_id, "succeeded")["video_url"]
    assert address.startswith(stack.url)
    _, far = stack.gateways()["us"]
    wait_for(lambda: far.fetch(address, method="HEAD").ok)
    whole = far.fetch(address)
    assert whole.content == video and "Mutoscope-Result" not in whole.headers
    for asked, start, stop in (
        ("0-1", 0, 2),
        ("990-", 990, size_bytes),
        ("-3", size_bytes - 3, size_bytes),
    ):
        part = far.fetch(address, {"Range": f"bytes={asked}"})
        assert (part.status_code, part.content) == (206, video[start:stop])
        assert part.headers["Content-Range"] == f"bytes {start}-{stop - 1}/{size_bytes}"
    assert far.fetch(address, {"Range": f"bytes={size_bytes}-"}).status_code == 416

    assert stack.job(job_id, "DELETE").json() == {"cancelled": False} and far.fetch(address).ok
    before = files_in(stack.folder / "videos")
    assert [far.job(job_id, "DELETE", "/video").json()["deleted"] for _ in "12"] == [True, False]
    assert len(before - files_in(stack.folder / "videos")) == len(headers)
    assert stack.fetch(address).status_code == stack.job(job_id, then="/video").status_code == 410
    record = stack.job(job_id).json()
    assert (record["status"], record["video_url"]) == ("succeeded", None)
    repeat = stack.post(headers, job_id=job_id, prompt=f"bytes {size_bytes}")
    assert repeat.json() == record if headers else "was deleted" in repeat.text


def test_a_signature_fits_one_video_for_a_while(stack):
    first, second = finished(stack), finished(stack)
    address = first["video_url"]
    assert 3600 < int(re.search(r"expires=(\d+)", address)[1]) - time.time() <= 7200
    for forged in (
        address.replace(first["entry"], second["entry"]),
        address.replace("expires=", "expires=9"),
        address[:-1],
        f"{address}é",
        address.partition("?")[0],
    ):
        assert stack.fetch(forged).status_code == 403
    ((secret,),) = stack.sql("SELECT secret FROM secrets WHERE name = 'video urls'")
    name, past = f"{first['entry']}.mp4", int(time.time()) - 1
    signature = hmac.new(secret.encode(), f"{name}/{past}".encode(), "sha256").hexdigest()
    assert "expired" in stack.fetch(f"/v1/files/{name}?expires={past}&signature={signature}").text
    assert stack.new_caller().job(first["job_id"], "DELETE", "/video").status_code == 404


def test_forgetting_expiry_and_deleting_a_record_each_erase_the_file(stack):
    def has_file(record):
        return any(name.startswith(record["entry"]) for name in files_in(stack.folder / "videos"))

    forgotten, expired, deleted, kept = (finished(stack, user=name) for name in "abcd")
    assert stack.command("events", "forget", "a").returncode == 0 and not has_file(forgotten)
    stack.sql("UPDATE background SET expires_at = now() WHERE entry = $1", expired["entry"])
    stack.sql("DELETE FROM jobs WHERE entry = $1", deleted["entry"])
    wait_for(lambda: not (has_file(expired) or has_file(deleted)))
    statuses = [
        stack.fetch(r["video_url"]).status_code for r in (forgotten, expired, deleted, kept)
    ]
    assert statuses == [410, 410, 410, 200]


def test_only_the_named_origin_may_call_from_a_browser(stack):
    def preflight(origin, method, path):
        asked = {"Origin": origin, "Access-Control-Request-Method": method}
        asked["Access-Control-Request-Headers"] = "authorization, prefer"
        return stack.fetch(path, asked, "OPTIONS").headers.get("Access-Control-Allow-Origin")

    for method, path in (("POST", JOBS), ("GET", JOBS), ("DELETE", f"{JOBS}/a/video")):
        assert preflight(ORIGIN, method, path) == ORIGIN
        assert preflight("https://other.example.com", method, path) is None
    for response in (
        stack.fetch(JOBS, {"Origin": ORIGIN}),
        stack.fetch(finished(stack)["video_url"], {"Origin": ORIGIN}),
        stack.post({"Origin": ORIGIN, "Accept": "text/event-stream"}),
    ):
        assert response.headers["Access-Control-Allow-Origin"] == ORIGIN


def test_a_webhook_is_signed_with_its_keys_secret_for_every_kind_of_ending(stack, app):
    caller, other = stack.new_caller(), stack.new_caller()
    secret, wrong = (
        each.call("GET", "/v1/caller").json()["webhook_secret"] for each in (caller, other)
    )
    jobs = {
        "succeeded": {},
        "failed": {"params": {"raises": "/secret/path"}},
        "timeout": {"params": {"seconds": 60}, "timeout_s": 0.5},
        "cancelled": {"params": {"seconds": 60}},
    }
    for name, fields in jobs.items():
        caller.background(job_id=name, webhook_url=f"{app.url}/{name}?token=a%2Fb", **fields)
    caller.job("cancelled", "DELETE")
    for name in jobs:
        ((headers, body),) = wait_for(lambda name=name: app.got(f"/{name}?token=a%2Fb"))
        sent, record = Webhook(secret).verify(body, headers), caller.job(name).json()
        assert all(sent[key] == record[key] for key in ("entry", "status", "error", "video_url"))
        assert name in (sent["status"], sent["error"] and sent["error"]["code"])
        assert b"/secret/path" not in body.replace(b'"raises":"/secret/path"', b"")
        with pytest.raises(WebhookVerificationError):
            Webhook(wrong).verify(body, headers)
    assert "background job" in caller.post(webhook_url=app.url).text


def test_a_webhook_is_tried_again_through_a_restart_and_a_slow_one_delays_no_other(stack, app):
    released, slow = threading.Event(), stack.new_caller("--rate", "100")
    app.answers["/slow"] = [(200, {}, lambda: [b""] * released.wait(60))]
    app.answers["/flaky"], app.answers["/gone"] = [(500, {}, b"")], [(410, {}, b"")]
    app.answers["/moved"] = [(307, {"Location": "/elsewhere"}, b""), (200, {}, b"")]
    for _ in range(40):
        slow.job(slow.background(webhook_url=f"{app.url}/slow", params={"seconds": 60}), "DELETE")
    wait_for(lambda: len(app.got("/slow")) >= 16)
    for path in ("/flaky", "/gone", "/moved"):
        stack.background(webhook_url=app.url + path)
    wait_for(lambda: app.got("/flaky") and app.got("/gone") and app.got("/moved"))
    assert len(app.got("/slow")) < 40
    released.set()
    wait_for(lambda: stack.sql("SELECT count(*) FROM webhooks") == [(1,)])

    for pid, _ in stack.gateways().values():
        os.kill(pid, signal.SIGKILL)
    app.answers["/flaky"] = [(200, {}, b"")]
    wait_for(lambda: stack.sql("SELECT count(*) FROM webhooks") == [(0,)])
    wait_for(lambda: is_ready(stack))
    secret = stack.call("GET", "/v1/caller").json()["webhook_secret"]
    tries = app.got("/flaky")
    assert len({Webhook(secret).verify(body, headers)["entry"] for headers, body in tries}) == 1
    assert len(tries) > 1 and len({headers["webhook-id"] for headers, _ in tries}) == 1
    assert [len(app.got(path)) for path in ("/gone", "/moved", "/elsewhere")] == [1, 2, 0]


def is_ready(stack):
    try:
        gateways = stack.gateways().values()
        return len(gateways) == 2 and all(each.post(pin=True).ok for _, each in gateways)
    except OSError:
        return False


def test_a_picture_is_fetched_for_every_kind_of_caller_but_only_from_allowed_hosts(
    stack, app, tmp_path
):
    app.answers["/cat.png"] = [(200, {}, TINY)]
    address, video = f"{app.url}/cat.png", base64.b64decode(stack.post().json()["video"])
    assert base64.b64decode(stack.post(image=None, image_url=address).json()["video"]) == video
    assert stack.fetch(finished(stack, image=None, image_url=address)["video_url"]).content == video
    assert stack.command("animate", address, "", "-o", tmp_path / "a.mp4").returncode == 0
    assert (tmp_path / "a.mp4").read_bytes() == video
    with App() as private, mutoscope.connect_blocking(stack.facts["nats_url"]) as client:
        assert client.animate(address, "").video == video
        for refused in (
            stack.post(image=None, image_url=private.url),
            stack.post(ASYNC, webhook_url=private.url),
        ):
            assert refused.status_code == 400 and "--allow-host" in refused.text
        assert not private.seen
    assert "exactly one" in stack.post(image_url=address).text


def test_the_guard_sees_every_picture_before_a_worker_and_frames_before_the_caller(stack, tmp_path):
    diary, last = Diary(tmp_path), base64.b64encode(saved(noise(20, 10))).decode()
    for headers in ({}, ASYNC):
        refused = stack.post(headers, prompt="request rejects", params=diary.params(last=last))
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "rejected")
        assert refused.json()["error"]["message"] == "operator: [(48, 32), (20, 10)]"
    assert not diary.runs

    before = files_in(stack.folder / "videos")
    for format in ("mp4", "webm", "webp", "gif"):
        fields = {"prompt": "video rejects", "format": format, "size": 48, "frames": 20}
        fields |= {"job_id": format, "params": {"noise": True}}
        assert stack.post(**fields).json()["error"]["message"] == f"operator: {[(48, 32)] * 8}"
        assert stack.post(**fields).status_code == 422
        assert stack.job(format, then="/video").status_code == 409
    record = stack.until(stack.background(prompt="video rejects"), "failed")
    assert (record["error"]["code"], record["video_url"]) == ("rejected", None)
    assert files_in(stack.folder / "videos") <= before
    with mutoscope.connect_blocking(stack.facts["nats_url"]) as client:
        with pytest.raises(mutoscope.JobError) as caught:
            client.animate(TINY, "video rejects")
        assert caught.value.code == "rejected"


def test_a_guard_that_fails_lets_nothing_through_and_tells_only_the_operator_why(stack):
    caller = stack.new_caller("--rate", "100")
    prompts = [f"request {how}" for how in ("raises", "exits", "hangs", "answers")]
    with ThreadPoolExecutor(7) as pool:
        sent = [pool.submit(caller.post, prompt=each) for each in (*prompts, "video raises")]
        sent.append(pool.submit(caller.post, ASYNC, prompt="request raises"))
        record = caller.until(caller.background(prompt="video raises"), "failed")
    for response in (each.result() for each in sent):
        assert response.status_code == 500 and "password" not in response.text
    assert record["video_url"] is None and "password" not in json.dumps(record)
    assert "password" in stack.post(prompt="request raises").text and caller.post().ok


def test_a_large_picture_under_an_unknown_name_is_told_so(stack):
    response = stack.call(
        "POST", JOBS, files={"image": TINY, "prompt": "", "params.lsat": saved(noise(400, 400))}
    )
    assert response.status_code == 400 and "lsat" in response.json()["error"]["message"]


def test_videos_go_to_s3_outwait_it_and_those_of_an_earlier_folder_stay_readable(tmp_path):
    diary = Diary(tmp_path)
    with Minio(tmp_path / "s3") as s3, BulkyStack(tmp_path / "data", **s3.settings) as stack:
        earlier, objects = finished(stack), tmp_path / "s3/videos/our app"
        stack.stop(signal.SIGTERM)
        stack.start("--videos", "s3://videos/our app", "--public-url", "https://api.example.com/")
        record, (pid, _) = finished(stack, prompt=f"bytes {HUGE_BYTES}"), stack.gateways()["local"]
        assert record["video_url"].startswith("https://api.example.com/v1/")
        assert peak_bytes_of_twelve_downloads(stack, pid, record["video_url"]) < 300e6
        assert stack.fetch(record["video_url"], {"Range": "bytes=5-9"}).content == bulk(9000)[5:10]
        assert stack.fetch(earlier["video_url"]).ok and len(files_in(objects)) == 1

        s3.stop()
        assert stack.fetch(record["video_url"]).status_code == 503 and stack.post().ok
        assert stack.job(record["job_id"], "DELETE", "/video").json() == {"deleted": True}
        late = stack.background(params=diary.params(), user="ann")
        wait_for(lambda: stack.sql("SELECT count(*) FROM videos WHERE spared_until > now()")[0][0])
        s3.start()
        assert stack.fetch(stack.until(late, "succeeded")["video_url"]).ok and len(diary.runs) == 1
        assert stack.command("events", "forget", "ann").returncode == 0 and not files_in(objects)


def test_a_folder_is_known_by_its_id_wherever_it_lies(stack, tmp_path):
    record, stores = finished(stack), VideoStores(str(tmp_path))
    ((identity,),) = stack.sql("SELECT store FROM videos WHERE entry = $1", record["entry"])
    assert stores.own.identity != identity and stores.find(identity).path == stack.folder / "videos"
    with pytest.raises(mutoscope.MutoscopeError, match="share"):
        stores.find(f"{identity.split()[0]} {tmp_path}")
    shutil.copytree(stack.folder / "videos", tmp_path / "moved")
    assert VideoStores(str(tmp_path / "moved")).find(identity).path == tmp_path / "moved"
