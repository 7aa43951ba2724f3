"""Runs one job through a loaded model: decode, animate, render and encode."""

import time
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, get_args

import msgspec
from av import VideoFrame
from PIL import Image

from mutoscope.bus.tracing import tracer
from mutoscope.errors import ErrorCode, JobError
from mutoscope.media.picture import read_picture
from mutoscope.media.video import ENCODINGS, as_video_frame, video_sides, write_video
from mutoscope.models.interface import Clip, Model, Task
from mutoscope.models.params import read_params
from mutoscope.models.quick import quick_limits
from mutoscope.models.reporter import Reporter, sendable
from mutoscope.protocol.geometry import Framing, Geometry, Sides, Size
from mutoscope.protocol.internal import JobInput, JobOutput
from mutoscope.protocol.limits import MAX_FRAMES

ENDLESS_FRAMES = 16 * MAX_FRAMES  # room for a model that adds frames between those asked for


class Decoded(NamedTuple):
    """`asked` is what the video should be. The quick tier may have changed that."""

    task: Task
    photo: Sides
    asked: Framing


class Run:
    """Making one has the model animate. Its clip may make frames only as they are drawn."""

    def __init__(self, model: Model, job: JobInput, reporter: Reporter) -> None:
        self._start_s = time.perf_counter()
        self._job, self._reporter = job, reporter
        task, self._photo, self._asked = decode(model, job, reporter)
        shape = (task.width, task.height, task.frames)
        self._geometry = msgspec.structs.replace(model.geometry, shapes=(shape,))
        self._expected_frames = task.frames
        self._clip = model.animate(task, reporter)
        if not isinstance(self._clip, Clip):
            raise TypeError(f"animate must return a Clip, and not {type(self._clip).__name__}")

    def render(self) -> Iterator[VideoFrame]:
        """The frames, each the encoder's own. The time spent in making them is `render_s`."""
        span, timings = tracer.start_span("render"), self._reporter.timings
        spent_s, since_s = timings.get("render_s", 0.0), time.perf_counter()
        frames, done = self._clip.frames, 0
        try:
            for done, frame in enumerate(frames, 1):
                if done > ENDLESS_FRAMES:
                    raise ValueError(f"its clip has over {ENDLESS_FRAMES:,} frames")
                checked = as_video_frame(frame)
                spent_s += time.perf_counter() - since_s
                self._reporter.progress((done - 1) / self._expected_frames)
                yield checked
                since_s = time.perf_counter()
            # A `map` takes a StopIteration from its function for its own end, and says nothing.
            if isinstance(frames, map | filter) and done < self._expected_frames:
                self._reporter.warn(
                    f"The model's frames ended after {done} of {self._expected_frames}. It may "
                    "have raised StopIteration."
                )
        finally:
            if isinstance(frames, Generator):
                frames.close()  # it may hold gigabytes of the device's memory
            timings["render_s"] = spent_s
            span.end()

    def encode(self, frames: Iterable[VideoFrame]) -> JobOutput:
        """`frames` are those of `render`, which may run on another thread."""
        reporter, job, made, waited_s = self._reporter, self._job, Size(0, 0, 0), 0.0

        def counted() -> Iterator[VideoFrame]:
            nonlocal made, waited_s
            since_s = time.perf_counter()
            for frame in frames:
                waited_s += time.perf_counter() - since_s
                reporter.progress(made.frames / self._expected_frames)
                made = Size(*(made[:2] if made.frames else video_sides(frame)), made.frames + 1)
                yield frame
                since_s = time.perf_counter()

        with reporter.stage("encode"):
            video = write_video(counted(), self._clip.fps, ENCODINGS[job.format])
        reporter.timings["encode_s"] -= waited_s
        reporter.timings["work_s"] = time.perf_counter() - self._start_s
        fps = float(self._clip.fps)
        warnings = reporter.warnings + self._geometry.departures(
            self._photo, self._asked, made, fps
        )
        return JobOutput(video, warnings, reporter.timings, *made, fps)


def run_job(model: Model, job: JobInput, reporter: Reporter) -> JobOutput:
    """Rendering and encoding take turns, so that the clip is never held whole."""
    run = Run(model, job, reporter)
    return run.encode(run.render())


def geometry_of(model: Model) -> Geometry:
    """What the model can make, narrowed to the shapes that its worker declares."""
    shapes = model.setup.shapes
    return msgspec.structs.replace(model.geometry, shapes=shapes) if shapes else model.geometry


def decode(model: Model, job: JobInput, reporter: Reporter) -> Decoded:
    geometry, photo = geometry_of(model), (1, 1)

    def shapes() -> tuple[Size, Size]:
        best = geometry.choose(photo, job.asked)
        return best, geometry.reduce(best, quick_limits(model)) if job.quick else best

    def sides_for(width: int, height: int) -> Sides:
        nonlocal photo
        photo = (width, height)
        return shapes()[1][:2]

    with reporter.stage("decode"):
        picture = read_picture(job.image, sides_for)
        best, shape = shapes()
        params = read_params(model, job.params, shape[:2], job.quick)
        state = job.checkpoint.state if job.checkpoint else None
        task = Task(_cropped(picture, shape), job.prompt, job.seed, *shape, params, state)
    asked = job.asked
    if shape[:2] != best[:2]:
        asked = msgspec.structs.replace(asked, size=max(shape[:2]))
    if shape.frames != best.frames:
        asked = msgspec.structs.replace(asked, frames=shape.frames, seconds=None)
    return Decoded(task, photo, asked)


def _cropped(picture: Image.Image, shape: Size) -> Image.Image:
    """To the video's proportions, unless it is within the rounding of its sides to even numbers."""
    scale = min(picture.width / shape.width, picture.height / shape.height)
    width, height = (max(round(side * scale), 1) for side in shape[:2])
    rounding = scale * max(shape[:2]) / min(shape[:2])
    if max(picture.width - width, picture.height - height) <= rounding:
        return picture
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))


def model_failure(error: BaseException) -> JobError:
    """What the caller is told when a model raises."""
    if isinstance(error, JobError) and error.code in get_args(ErrorCode):
        error.message = sendable(error.message)
        return error
    return JobError("failed", sendable(f"The model failed: {type(error).__name__}: {error}"))
