"""Runs one job through a loaded model: decode, animate, render and encode."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from mutoscope.bus.tracing import tracer
from mutoscope.errors import JobError
from mutoscope.media.picture import read_picture
from mutoscope.media.video import ENCODINGS, Frame, write_video
from mutoscope.models.interface import Model, Params, Task
from mutoscope.models.reporter import Reporter
from mutoscope.protocol.internal import JobInput, JobOutput
from mutoscope.protocol.params import bad_params


def params_schema(model: Model) -> dict[str, Any]:
    return msgspec.json.schema(model.params)


def read_params(model: Model, params: dict[str, Any]) -> Params:
    try:
        return msgspec.convert(params, model.params)
    except msgspec.ValidationError as error:
        raise bad_params(str(error), params_schema(model)) from error


def run_job(model: Model, job: JobInput, reporter: Reporter) -> JobOutput:
    start_s = time.perf_counter()
    params = read_params(model, job.params)
    with reporter.stage("decode"):
        picture, (width, height) = read_picture(job.image, job.size)
    task = Task(picture, job.prompt, job.seed, width, height, job.frames, params)
    clip = model.animate(task, reporter)
    with reporter.stage("encode"):
        frames = _rendered(clip.frames, job.frames, reporter)
        video = write_video(frames, clip.fps, ENCODINGS[job.format])
    timings = reporter.timings
    timings["encode_s"] -= timings["render_s"]  # the two take turns
    timings["work_s"] = time.perf_counter() - start_s
    return JobOutput(video, reporter.warnings, timings)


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


def model_failure(error: Exception) -> JobError:
    """What the caller is told when a model raises."""
    if isinstance(error, JobError):
        return error
    return JobError("failed", f"The model failed: {type(error).__name__}: {error}"[:1000])
