import asyncio
import json

import pytest

from fleet import Diary, error_of
from mutoscope.bus.object_store import ObjectStore
from samples import PHOTO, TINY, bomb, frames_of, noise, saved

CUT = PHOTO.read_bytes()[:9000]
CASES = {
    "broken JSON": ({"body": b'{"prompt": '}, "invalid", "JSON"),
    "no JSON": ({"body": b"\xff\xfe"}, "invalid", "JSON"),
    "a list": ({"body": b"[]"}, "invalid", "object"),
    "no prompt": ({"body": b'{"image": ""}'}, "invalid", "prompt"),
    "no picture": ({"body": b'{"prompt": ""}'}, "invalid", "image"),
    "deep nesting": ({"body": b'{"params": {"a": ' + b"[" * 100_000}, "too_large", "nested"),
    "nested parameters": (
        {"params": {"a": json.loads("[" * 40 + "]" * 40)}},
        "too_large",
        "nesting",
    ),
    "many values": ({"params": {"a": [[]] * 200_000}}, "too_large", "values"),
    "endless number": ({"params": {"seconds": 10**30}}, "invalid", "cannot be sent"),
    "bad base64": ({"image": "not base64!"}, "invalid", "image"),
    "text as a picture": ({"image": b"Dear diary"}, "invalid", "not a JPEG"),
    "truncated": ({"image": CUT}, "invalid", "truncated"),
    "bomb": ({"image": bomb(10_000)}, "too_large", "pixels"),
    "bigger bomb": ({"image": bomb(500_000)}, "too_large", "pixels"),
    "huge size": ({"size": 10**9}, "too_large", "size"),
    "no size": ({"size": 0}, "invalid", "size"),
    "many frames": ({"frames": 10**6}, "too_large", "frames"),
    "negative frames": ({"frames": -1}, "invalid", "frames"),
    "long prompt": ({"prompt": "a" * 5000}, "too_large", "prompt"),
    "unknown format": ({"format": "avi"}, "invalid", "format"),
    "unknown field": ({"framez": 4}, "invalid", "framez"),
    "unknown model": ({"model": "os:system"}, "invalid", "stand_ins:Scripted"),
    "unknown parameter": ({"params": {"secnds": 1}}, "invalid", "secnds"),
    "mistyped parameter": ({"params": {"seconds": "long"}}, "invalid", "seconds"),
    "unknown file": ({"image": None, "image_ref": "no.such *file"}, "invalid", "image_ref"),
}


@pytest.mark.parametrize("case", CASES)
async def test_bad_input_is_named_and_the_next_job_succeeds(shared_fleet, case):
    request, code, cause = CASES[case]
    reply = await shared_fleet.send(**request)
    assert set(reply) == {"job_id", "error"} and reply["job_id"]
    assert reply["error"]["code"] == code and cause in reply["error"]["message"]
    assert "video" in await shared_fleet.send()


async def test_bad_input_never_waits_for_a_worker(shared_fleet, client, tmp_path):
    diary = Diary(tmp_path)
    busy = client.animate(TINY, "", job_id="busy", params=diary.params(seconds=600))
    busy = asyncio.create_task(error_of(busy))
    await diary.run_number(1)
    for request, code, _ in CASES.values():
        assert (await shared_fleet.send(**request))["error"]["code"] == code
    await client.cancel("busy")
    await busy


async def test_a_refusal_carries_the_callers_id(shared_fleet):
    reply = await shared_fleet.send(json.dumps({"job_id": "mine", "size": "big"}).encode())
    assert reply["job_id"] == "mine"


async def test_a_picture_and_a_video_larger_than_a_message_travel_whole(client):
    picture = saved(noise(2000, 2000), compress_level=0)
    options = {"size": 768, "frames": 30, "format": "gif", "params": {"noise": True}}
    animation = await client.animate(picture, "", job_id="large", **options)
    assert len(picture) > 8 << 20 and len(animation.video) > 8 << 20
    assert frames_of(animation.video).shape == (30, 768, 768, 3)
    assert await client.animate(picture, "", job_id="large", **options) == animation


async def test_pictures_that_are_sent_by_reference_share_one_limit(fleet):
    fleet.start("gateway", "router", "worker --model stand_ins:Collage")
    files = ObjectStore(fleet.url, "local")
    small, large = [await files.put(TINY + bytes(size)) for size in (1_000_000, 63_500_000)]
    refs = {"first": f"ref:{small}", "last": f"ref:{small}"}
    assert "video" in await fleet.send(params=refs)
    for request in (
        {"params": refs | {"last": f"ref:{large}"}},
        {"params": {"last": f"ref:{large}"}, "image": None, "image_ref": small},
    ):
        error = (await fleet.send(**request))["error"]
        assert error["code"] == "too_large" and "64,000,000" in error["message"]
