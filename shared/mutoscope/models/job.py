"""Runs one job through a loaded model: decode, animate, render and encode."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError
from mutoscope.media.picture import read_picture
from mutoscope.media.video import ENCODINGS, Frame, write_video
from mutoscope.models.interface import Clip, Model, Task
from mutoscope.models.params import read_params
from mutoscope.models.reporter import Reporter
from mutoscope.protocol.internal import JobInput, JobOutput


class Filmed(NamedTuple):
    """A job that has its frames, and needs its device no more."""

    clip: Clip
    spent_s: float


def run_job(model: Model, job: JobInput, reporter: Reporter) -> JobOutput:
    """Rendering and encoding take turns, so that the clip is never held whole."""
    start_s = time.perf_counter()
    clip = model.animate(read_task(model, job, reporter), reporter)
    with reporter.stage("encode"):
        frames = _rendered(clip.frames, job.frames, reporter)
        video = write_video(frames, clip.fps, ENCODINGS[job.format])
    timings = reporter.timings
    timings["encode_s"] -= timings["render_s"]
    timings["work_s"] = time.perf_counter() - start_s
    return JobOutput(video, reporter.warnings, timings)


def film(model: Model, job: JobInput, reporter: Reporter) -> Filmed:
    """The first half of a job, where the next may start before this one is encoded."""
    start_s = time.perf_counter()
    clip = model.animate(read_task(model, job, reporter), reporter)
    frames = list(_rendered(clip.frames, job.frames, reporter))
    return Filmed(Clip(frames, clip.fps), time.perf_counter() - start_s)


def encode(filmed: Filmed, job: JobInput, reporter: Reporter) -> JobOutput:
    def frames() -> Iterator[Frame]:
        for done, frame in enumerate(filmed.clip.frames):
            reporter.progress(done / job.frames)
            yield frame

    with reporter.stage("encode"):
        video = write_video(frames(), filmed.clip.fps, ENCODINGS[job.format])
    reporter.timings["work_s"] = filmed.spent_s + reporter.timings["encode_s"]
    return JobOutput(video, reporter.warnings, reporter.timings)


def read_task(model: Model, job: JobInput, reporter: Reporter) -> Task:
    with reporter.stage("decode"):
        params = read_params(model, job.params, job.size)
        picture, (width, height) = read_picture(job.image, job.size)
    return Task(picture, job.prompt, job.seed, width, height, job.frames, params)


def _rendered(frames: Iterable[Frame], count: int, reporter: Reporter) -> Iterator[Frame]:
    """Passes frames on, and keeps the time spent in making them apart from the encoder's."""
    span = tracer.start_span("render")
    spent_s, since_s = reporter.timings.get("render_s", 0.0), time.perf_counter()
    try:
        for done, frame in enumerate(frames):
            spent_s += time.perf_counter() - since_s
            reporter.progress(done / count)
            yield frame
            since_s = time.perf_counter()
    finally:
        reporter.timings["render_s"] = spent_s
        span.end()


def model_failure(error: BaseException) -> JobError:
    """What the caller is told when a model raises."""
    if isinstance(error, JobError):
        return error
    return JobError("failed", f"The model failed: {type(error).__name__}: {error}"[:1000])
