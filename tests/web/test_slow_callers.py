"""The gateway's own readers and writers, on a server with little patience and little memory."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from mutoscope.bus import health
from mutoscope.protocol.public import AnimateResult
from mutoscope.traffic.transfers import Transfers
from mutoscope_gateway.web import requests, responses

VIDEO = bytes(range(256)) * 80_000  # more than a socket's buffers take


async def upload(request):
    job, _ = await requests.read_job(request)
    return responses.as_json(len(job.image))


async def video(_):
    facts = {"job_id": "", "region": "", "worker": "", "seed": 0, "warnings": [], "timings": {}}
    return responses.as_video(VIDEO, AnimateResult(format="mp4", **facts))


async def text(_):
    return responses.as_json(VIDEO)


async def events(request):
    await (stream := responses.EventStream()).prepare(request)
    with suppress(ConnectionError):
        await stream.send("result", VIDEO)
    return stream


@pytest.fixture
async def call(monkeypatch):
    """Sends bytes on a new connection, and gives its reader."""
    monkeypatch.setattr(responses, "TRANSFERS", Transfers(300_000))
    monkeypatch.setattr(health, "IDLE_S", 0.5)
    app, writers = web.Application(middlewares=[responses.errors_as_json]), []
    app.add_routes(web.post(f"/{f.__name__}", f) for f in (upload, video, text, events))

    async def send(path, body=b"", size_bytes=0, end="\r\n"):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        head = f"POST /{path} HTTP/1.0\r\nContent-Length: {size_bytes or len(body)}\r\n{end}"
        writer.write(head.encode() + body)
        writers.append(writer)
        return reader

    async with health.serving(app, "127.0.0.1", [0]) as url:
        yield send
        for writer in writers:
            writer.close()


async def test_a_stalled_upload_is_given_up_and_so_is_a_request_that_never_ends(call, monkeypatch):
    monkeypatch.setattr(responses, "STALL_S", 0.1)
    stalled, unfinished = await call("upload", b"{", 1000), await call("upload", end="")
    async with asyncio.timeout(10):
        assert b" 408 " in await stalled.readline() and await unfinished.read() == b""


async def test_a_stalled_upload_makes_room_for_one_that_moves(call):
    stalled = await call("upload", b" " * 700_000, 800_000)
    await asyncio.sleep(0.2)
    moving = await call("upload", b'{"prompt": "", "image": "%b"}' % (b"A" * 400_000))
    async with asyncio.timeout(10):
        assert b" 503 " in await stalled.readline() and (await moving.read()).endswith(b"300000")


@pytest.mark.parametrize("path", ["video", "text", "events"])
async def test_a_reader_that_stalls_is_cut_off_and_one_that_reads_gets_all(call, monkeypatch, path):
    whole = await (await call(path)).read()
    assert len(whole) > len(VIDEO) and (path != "video" or whole.endswith(VIDEO))
    monkeypatch.setattr(responses, "STALL_S", 0.1)
    stalled = await call(path)
    await stalled.readline()
    await asyncio.sleep(0.4)
    with suppress(ConnectionResetError):
        assert len(await stalled.read()) < len(VIDEO)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 80)), max_size=60))
def test_beside_the_largest_transfers_hold_no_more_than_their_share(steps):
    transfers, held = Transfers(100), {}

    def is_within():
        return sum(sorted(held.values())[:-1]) <= 100

    for now_s, (name, more_bytes) in enumerate(steps):
        if name not in held:
            transfers.begin(name, now_s)
        held[name] = held.get(name, 0) + more_bytes
        for cut in transfers.grow(name, more_bytes, now_s):
            assert not is_within()
            del held[cut]
        assert is_within()
