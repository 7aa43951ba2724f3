"""A video's shape and a picture's spelling, from the request to the reply and the ledger."""

import base64
import textwrap

import msgspec
import pytest
from PIL import Image

from mutoscope.protocol.public import parse_request
from samples import TINY, frames_of, saved
from stacks import JOBS

MADE = ("model", "width", "height", "frames", "fps")
NOISE = {"noise": True}
DIGITS = base64.b64encode(TINY).decode()


def test_the_reply_and_the_record_say_what_was_made(stack):
    asked = {"size": 64, "aspect_ratio": "9:16", "seconds": 0.5, "params": NOISE}
    reply = stack.post(**asked).json()
    assert frames_of(base64.b64decode(reply["video"])).shape == (12, 64, 36, 3)
    records = [
        stack.until(each, "succeeded") for each in (reply["job_id"], stack.background(**asked))
    ]
    for each in (reply, *records):
        assert [each[key] for key in MADE] == [stack.model, 36, 64, 12, 24]
    assert all(record[key] == asked[key] for record in records for key in asked)


def test_the_limit_goes_by_the_real_shape(stack):
    asked = {"size": 2048, "frames": 200, "model": stack.model}
    assert stack.post(image=saved(Image.new("RGB", (160, 90))), **asked).status_code == 200
    for headers in ({}, {"Prefer": "respond-async"}):
        refused = stack.post(headers, image=saved(Image.new("RGB", (90, 90))), **asked)
        assert refused.status_code == 413 and "2048x2048x200" in refused.text


@pytest.mark.parametrize(
    "asked",
    [{"frames": 9, "seconds": 1}, {"seconds": 0}]
    + [{"aspect_ratio": each} for each in ("wide", "16:0", "0.0:1", "16:9\n", "1e9:1", 1.5)],
)
def test_a_shape_that_makes_no_sense_is_refused_by_name(stack, asked):
    refused = stack.post(**asked)
    assert refused.status_code == 400 and all(name in refused.text for name in asked)


@pytest.mark.parametrize(
    "text",
    [
        f"data:image/png;base64,{DIGITS}",
        f"DATA:application/octet-stream;charset=utf-8;BASE64,{DIGITS}",
        "\n".join(textwrap.wrap(DIGITS, 76)) + "\n",
        base64.urlsafe_b64encode(TINY).decode().rstrip("="),
    ],
    ids=["data URL", "with parameters", "in lines", "URL-safe"],
)
def test_a_picture_is_read_however_its_base64_is_spelt(text):
    assert parse_request(msgspec.json.encode({"image": text, "prompt": ""})).image == TINY


def test_a_data_url_is_taken_in_json_and_in_a_form_and_an_address_is_not(stack):
    url = f"data:image/png;base64,{DIGITS}"
    assert stack.call("POST", JOBS, json={"image": url, "prompt": ""}).status_code == 200
    assert stack.call("POST", JOBS, files={"image": (None, url), "prompt": (None, "")}).ok
    refused = stack.call("POST", JOBS, json={"image": "https://example.com/a.jpg", "prompt": ""})
    assert refused.status_code == 400 and "own bytes" in refused.text


def test_a_request_keeps_the_identity_that_it_was_stored_under():
    def identity(**fields):
        return parse_request({"image": TINY, "prompt": "a", **fields}).identity

    assert identity() == ["a", None, 512, 48, "mp4", None, {}]
    others = [{"size": 512}, {"frames": 48}, {"seconds": 2}, {"aspect_ratio": "1:1"}]
    assert len({str(identity(**each)) for each in [{}, *others]}) == 5
