"""Runs the operator's guard, on threads of its own. Whatever goes wrong, nothing gets through."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.media.picture import check_header, read_picture
from mutoscope.models.guard import Guard, Submission
from mutoscope.models.own_class import own_instance
from mutoscope.models.reporter import sendable
from mutoscope.protocol.public import AnimateRequest, picture_from_text

log = logging.getLogger(__name__)

SIDE = 512  # to which a large photo is reduced, give or take, as classifiers want no more
WAITING_PER_THREAD = 16
VIDEO_TRIES, PAUSE_S = 3, 1.0  # a video has cost minutes, and a moderation service may stumble


class Screening:
    """Each check raises JobError unless the guard allows."""

    def __init__(self, spec: str) -> None:
        self._guard = guard = own_instance(spec, Guard)
        kind = type(guard)
        if (kind.check_request, kind.check_video) == (Guard.check_request, Guard.check_video):
            raise MutoscopeError(f"{spec} checks nothing: give it check_request or check_video.")
        self._threads = ThreadPoolExecutor(guard.threads, "guard")
        self._turns, self._checks = asyncio.Semaphore(guard.threads), 0

    async def check_request(self, request: AnimateRequest, caller: str) -> None:
        def check() -> object:
            job, files = _split(request, caller)
            pictures = [read_picture(file, _reduced) for file in files]
            return _contained(lambda: self._guard.check_request(job, pictures))

        if self._checks >= WAITING_PER_THREAD * self._guard.threads:
            raise JobError("overloaded", "Too many jobs wait to be checked. Send again.", 1.0)
        await self._run(check)

    async def check_video(self, request: AnimateRequest, caller: str, video: IO[bytes]) -> None:
        if type(self._guard).check_video is Guard.check_video:
            return None
        from mutoscope.media.sampling import sample_frames  # few gateways need FFmpeg

        def sample() -> Callable[[], object]:
            job, _ = _split(request, caller)
            frames = sample_frames(video, request.format, self._guard.sampled_frames)
            return lambda: _contained(lambda: self._guard.check_video(job, frames))

        async with self._turns:
            check = await asyncio.to_thread(sample)
        for tries in range(1, VIDEO_TRIES + 1):
            try:
                return await self._run(check)
            except JobError as error:
                if error.code == "rejected" or tries == VIDEO_TRIES:
                    raise
            await asyncio.sleep(PAUSE_S * tries)

    async def _run(self, check: Callable[[], object]) -> None:
        self._checks += 1
        try:
            with tracer.start_as_current_span("guard", record_exception=False):
                async with self._turns, asyncio.timeout(self._guard.timeout_s):
                    answer = await asyncio.wrap_future(self._threads.submit(check))
        except TimeoutError:
            raise _failure(f"it gave no answer in {self._guard.timeout_s:g} s") from None
        finally:
            self._checks -= 1
        if answer is not None:
            raise _failure(f"it returned {answer!r:.100}, and must return None or raise Rejected")


def _contained(check: Callable[[], object]) -> object:
    try:
        return check()
    except BaseException as error:  # SystemExit too, which would stop the gateway
        if isinstance(error, JobError) and error.code == "rejected":
            raise JobError("rejected", sendable(str(error.message))) from None
        raise _failure(f"{type(error).__name__}: {error}", error) from None


def _failure(cause: str, error: BaseException | None = None) -> JobError:
    log.error("The guard failed: %s", cause, exc_info=error)
    return JobError("failed", sendable(f"The guard failed: {cause}"))


def _split(request: AnimateRequest, caller: str) -> tuple[Submission, list[bytes]]:
    """A parameter is a picture if it reads as one, as a cold model's schema is not known yet."""
    params, files = dict(request.params), [request.image or b""]
    for name, value in request.params.items():
        with suppress(JobError):
            if isinstance(value, str):
                check_header(file := picture_from_text(value, name))
                files.append(file)
                del params[name]
    user = None if request.user is None else str(request.user)
    return Submission(prompt=request.prompt, params=params, caller=caller, user=user), files


def _reduced(width: int, height: int) -> tuple[int, int]:
    scale = SIDE / max(width, height)
    return max(round(width * scale), 1), max(round(height * scale), 1)
