"""What a model is given, and what becomes of what it hands back."""

import base64
import itertools

import numpy as np
import pytest
from PIL import Image

from mutoscope import JobError
from mutoscope.models import Clip, Geometry, Model, Params, Reporter
from mutoscope.models.job import run_job
from mutoscope.protocol.geometry import Framing
from mutoscope.protocol.internal import JobInput
from samples import TINY, frames_of, saved


class Given(Model):
    class params(Params):
        last: Image.Image | None = None

    def __init__(self, make=None, geometry=None):
        self._make = make or (
            lambda task: [task.picture.resize((task.width, task.height))] * task.frames
        )
        self.geometry = geometry or Geometry()

    def animate(self, task, reporter):
        self.task = task
        return Clip(self._make(task), self.geometry.fps)


def run(model, image=TINY, params=None, **framing):
    job = JobInput("", image, "", 0, 0, 0, "mp4", params or {}, framing=Framing(**framing))
    return run_job(model, job, Reporter())


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("sides", [(4032, 2268), (4032, 1400), (2268, 4032), (1500, 1500)])
def test_every_picture_reaches_the_model_at_no_less_than_the_videos_resolution(kind, sides):
    model = Given(geometry=Geometry(width=1280, height=720, frames=2, keeps="only these"))
    photo = saved(Image.new("RGB", sides), kind)
    run(model, photo, {"last": base64.b64encode(photo).decode()})
    picture, last = model.task.picture, model.task.params.last
    assert picture.width / picture.height == pytest.approx(16 / 9, rel=0.005)
    assert 1280 <= picture.width <= 3 * 1280 and last.width >= 1280 and last.height >= 720


def test_an_aspect_ratio_crops_the_middle_of_the_photo_and_stretches_nothing():
    photo = Image.new("RGB", (300, 100), "blue")
    photo.paste("red", (100, 0, 200, 100))
    output = run(
        Given(geometry=Geometry(fps=10)), saved(photo), aspect_ratio="1:1", size=64, seconds=1.5
    )
    assert (frames := frames_of(output.video)).shape == (15, 64, 64, 3) and not output.warnings
    assert (output.width, output.height, output.frames, output.fps) == (64, 64, 15, 10)
    assert frames[..., 0].min() > 240 and frames[..., 2].max() < 15


def test_the_reply_has_what_was_made_and_warns_if_that_is_not_what_was_named():
    model = Given(lambda task: [task.picture.resize((45, 30))] * 3)
    output = run(model, size=64, frames=9)
    assert (output.width, output.height, output.frames) == (46, 30, 3)
    assert frames_of(output.video).shape == (3, 30, 46, 3)
    assert "a `size` of 64 and 9 `frames`" in output.warnings[0] and not run(model).warnings


def test_a_clip_that_never_ends_fails():
    with pytest.raises(ValueError, match="over 7,680 frames"):
        run(Given(lambda _: itertools.repeat(np.zeros((16, 16, 3), np.uint8))))


def test_frames_that_a_stop_iteration_cuts_short_are_warned_of():
    def frame(number):
        return next(np.zeros((16, 16, 3), np.uint8) for _ in range(number, 5))

    output = run(Given(lambda task: map(frame, range(task.frames))))
    assert output.frames == 5 and "after 5 of 48" in output.warnings[0]


def test_a_cancelled_job_lets_go_of_what_its_frames_hold():
    reporter, closed = Reporter(), []

    def frames():
        try:
            reporter.cancelled.set()
            yield np.zeros((16, 16, 3), np.uint8)
        finally:
            closed.append(True)

    held = frames()
    with pytest.raises(JobError, match="cancelled"):
        run_job(Given(lambda _: held), JobInput("", TINY, "", 0, 32, 2, "mp4", {}), reporter)
    assert closed
