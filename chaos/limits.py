"""The limits of a job, from both sides."""

import asyncio
import io
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import aiohttp
import msgspec
import numpy as np
from PIL import Image

from chaos import model
from chaos.promise import Promise, Promises
from chaos.stack import Memory, Stack, running
from chaos.traffic import PICTURE, steadily, tally
from mutoscope.bus.connection import open_connection
from mutoscope.bus.object_store import ObjectStore
from mutoscope.protocol import subjects
from mutoscope.protocol.http import ANIMATIONS

CAP_BYTES, REFUSAL_S, JOB_S = 1_500_000_000, 2.0, 60.0
PER_S = 10  # a key's, unless it is made with another
NO_SLEEP = {"seconds": 0}

Answer = dict[str, Any]
Send = Callable[[], Awaitable[Answer]]


async def trial() -> Promises:
    """Jobs pass each limit, or have ten times the usual size, with each process held to 1.5 GB."""
    async with running("--workers", "2", "--model", model.SPEC, "--max-wait", "5") as stack:
        pids = stack.pids("gateway") + stack.pids("worker")
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        async for text, cause, send in past_the_limits(stack):
            gateway, sent_s = Memory(pids[0]), time.monotonic()
            error = (await asyncio.wait_for(send(), JOB_S)).get("error", {})
            took_s, message = time.monotonic() - sent_s, error.get("message", "it was served")
            yield Promise(
                f"{text} is refused within {REFUSAL_S:g} s",
                error.get("code") == "too_large" and cause in message and took_s < REFUSAL_S,
                f"{took_s * 1000:.0f} ms, +{gateway.peak_mb - gateway.before_mb:.0f} MB. {message}",
            )
        yield await past_the_rate(stack)
        for text, usual, tenfold in ten_times(stack):
            (is_served, small), (is_also, large) = [
                await measure(s, pids) for s in (usual, tenfold)
            ]
            yield Promise(f"{text} is served", is_served and is_also, f"{small}; then {large}")
        is_same = pids == stack.pids("gateway") + stack.pids("worker")
        yield Promise("No process died", is_same, f"{stack.log.count('Restarting it.')} restarts")


async def past_the_limits(stack: Stack) -> AsyncIterator[tuple[str, str, Send]]:
    """What is wrong, a word that the refusal must have, and how to send it."""

    async def endless() -> AsyncIterator[bytes]:
        for _ in range(2000):
            yield b" " * 1_000_000

    form = aiohttp.FormData({"prompt": "", "image": io.BytesIO(bytes(65_000_000))})
    Image.new("1", (9000, 9000)).save(bomb := io.BytesIO(), "PNG")
    post, raw = partial(post_job, stack), partial(post_body, stack)
    yield "A body of 2 GB", "body", partial(raw, endless())
    yield "A picture of 65 MB", "picture", partial(raw, form)
    yield "A picture of 81 million pixels", "pixels", partial(post, bomb.getvalue())
    yield "A prompt of 2,001 characters", "prompt", partial(post, prompt="a" * 2001)
    yield "A prompt of 80 MB", "prompt", partial(post, prompt="a" * 80_000_000)
    yield "A size of 2,049", "size", partial(post, size=2049)
    yield "A clip of 481 frames", "frames", partial(post, frames=481)
    yield "A clip of 2,048 x 2,048 x 129", "frames", partial(post, size=2048, frames=129)
    yield "65 kB of parameters", "params", partial(post, params={"notes": ["a" * 1000] * 65})
    yield "Nesting 17 deep", "nesting", partial(post, params={"notes": nested(16)})
    yield (
        "Nesting 80 million deep",
        "nested",
        partial(raw, io.BytesIO(b'{"params":{"a":' + b"[" * 80_000_000)),
    )
    yield "A list of 20 million values", "values", partial(raw, io.BytesIO(b"[],[" * 20_000_000))
    async with await open_connection(stack.facts.nats_url, "chaos") as nats:

        async def ask(**fields: object) -> Answer:
            body = msgspec.json.encode({"prompt": ""} | fields)
            reply = await nats.request(subjects.animate(subjects.DEFAULT_REGION), body, JOB_S)
            return msgspec.json.decode(reply.data)

        files = ObjectStore(stack.facts.nats_url, subjects.DEFAULT_REGION)
        large, third = [await files.put(PICTURE + bytes(mb * 1_000_000)) for mb in (65, 22)]
        refs = {"first": f"ref:{third}", "last": f"ref:{third}"}
        values = {"notes": [[]] * 2_600_000}
        yield "On the bus, a picture of 65 MB", "picture", partial(ask, image_ref=large)
        yield (
            "On the bus, a job with three pictures of 22 MB",
            "picture",
            partial(ask, image_ref=third, params=refs),
        )
        yield (
            "On the bus, a message full of values",
            "values",
            partial(ask, image=PICTURE, params=values),
        )


async def past_the_rate(stack: Stack) -> Promise:
    key = {"Authorization": f"Bearer {await stack.command('keys', 'create', 'team')}"}

    async def send(_: int) -> tuple[int, float]:
        sent_s = time.monotonic()
        status, _ = await stack.post(PICTURE, key, params=NO_SLEEP)
        return status, time.monotonic() - sent_s

    started_s = time.monotonic()
    answers = await steadily(send, 10 * PER_S, 3)
    statuses, most = [status for status, _ in answers], PER_S * (time.monotonic() - started_s + 1)
    slowest_s = max((took_s for status, took_s in answers if status == 429), default=JOB_S)
    return Promise(
        f"Ten times a key's rate is cut down to it, with refusals within {REFUSAL_S:g} s",
        set(statuses) == {200, 429} and statuses.count(200) <= most and slowest_s < REFUSAL_S,
        f"{tally(f'with status {s}' for s in statuses)}; slowest refusal {slowest_s * 1000:.0f} ms",
    )


def ten_times(stack: Stack) -> list[tuple[str, Send, Send]]:
    def post(image: bytes = PICTURE, notes: object = None, **fields: object) -> Send:
        return partial(post_job, stack, image, params=NO_SLEEP | {"notes": notes}, **fields)

    async def stream(per_s: float) -> Answer:
        answers = await steadily(lambda _: post()(), per_s, 3)
        return max(answers, key=lambda each: each.get("timings", {"total_s": JOB_S})["total_s"])

    usual, large = photo(3000, 2000), photo(9480, 6320)
    clip = partial(post_job, stack, usual, params={"video": "moving"})
    sizes = f"{len(usual) / 1e6:.1f} MB and 6 million pixels, then {len(large) / 1e6:.0f} and 60,"
    return [
        (f"A picture of {sizes}", post(usual), post(large)),
        (
            "A prompt of 200 characters, then 2,000,",
            post(prompt="a" * 200),
            post(prompt="a" * 2000),
        ),
        ("A clip of 48 frames, then 480,", partial(clip, frames=48), partial(clip, frames=480)),
        (
            "A job with 6 kB of parameters, then 60,",
            post(notes=[0] * 3000),
            post(notes=[0] * 30_000),
        ),
        ("Nesting 2 deep, then 16,", post(notes=nested(1)), post(notes=nested(15))),
        ("The slowest of 5 jobs a second, then of 50,", partial(stream, 5), partial(stream, 50)),
    ]


async def measure(send: Send, pids: list[int]) -> tuple[bool, str]:
    gateway, *workers = map(Memory, pids)
    if "video" not in (answer := await asyncio.wait_for(send(), JOB_S)):
        return False, answer["error"]["message"]
    return True, (
        f"{answer['timings']['total_s'] * 1000:,.0f} ms, gateway {gateway.peak_mb:.0f} MB, worker "
        f"{max(each.peak_mb for each in workers):.0f} MB"
    )


async def post_job(stack: Stack, image: bytes = PICTURE, **fields: object) -> Answer:
    return (await stack.post(image, None, **fields))[1]


async def post_body(stack: Stack, body: object) -> Answer:
    async with stack.http.post(ANIMATIONS, data=body) as response:
        return await response.json()


def nested(depth: int) -> object:
    return msgspec.json.decode("[" * depth + "]" * depth)


def photo(width: int, height: int) -> bytes:
    """Noise, which takes about as many bytes as a camera's JPEG."""
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()
