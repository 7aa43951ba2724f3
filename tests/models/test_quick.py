"""A model file's [quick] table."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mutoscope import JobError
from mutoscope.models import Clip, Geometry, Model, Params, Reporter
from mutoscope.models.job import decode, run_job
from mutoscope.models.spec import find_model
from mutoscope.protocol.geometry import Framing, Size
from mutoscope.protocol.internal import JobInput
from mutoscope.protocol.setup import Setup
from pipeline_jobs import PLAIN
from samples import saved

WIDE = saved(Image.new("RGB", (320, 180)))


def job(quick=True, params=None, image=WIDE, **framing):
    framing = Framing(**framing)
    return JobInput("", image, "", 0, 0, 0, "mp4", params or {}, framing=framing, quick=quick)


@pytest.fixture
def from_file(tmp_path):
    def read(text):
        (path := tmp_path / "model.toml").write_text(text)
        return find_model(str(path), Setup(**PLAIN))

    return read


class Still(Model):
    class params(Params):
        steps: int = 1

    geometry = Geometry(width=192, height=96, frames=17, fps=8, keeps="both", multiple=16, stride=4)

    def __init__(self, shapes=(), **quick):
        self.setup = Setup(quick=quick, shapes=tuple(map(Size.parse, shapes)))

    def animate(self, task, reporter):
        return Clip([task.picture.resize((task.width, task.height))] * task.frames, 8)


def made(model, job):
    output = run_job(model, job, Reporter())
    return f"{output.width}x{output.height}x{output.frames}", *output.warnings


def test_it_overrides_the_defaults_key_by_key_and_a_request_overrides_it(from_file):
    model = from_file('model = "builtin"\n[defaults]\nsteps = 20\nloop = true\n[quick]\nsteps = 4')
    jobs = [job(False), job(), job(params={"steps": 9})]
    params = [decode(model, each, Reporter()).task.params for each in jobs]
    assert [(each.steps, each.loop) for each in params] == [(20, True), (4, True), (9, True)]


def test_a_parameter_keeps_its_name_where_that_is_also_a_shapes(from_file):
    task = decode(from_file('model = "sleep:4"\n[quick]\nseconds = 1'), job(), Reporter()).task
    assert (task.params.seconds, task.frames) == (1, 48)


def test_a_quick_video_is_smaller_with_no_warning_and_never_larger():
    model = Still(size=96, seconds=1.1)
    assert made(model, job(False)) == ("192x96x17",)
    assert made(model, job()) == ("96x48x9",)
    assert made(model, job(size=320, seconds=3)) == ("96x48x9",)
    assert made(model, job(size=64, frames=5, aspect_ratio="1:2")) == ("32x64x5",)
    assert made(Still(steps=2), job()) == ("192x96x17",)


def test_a_warning_that_is_still_true_stays():
    _, warning = made(Still(size=96), job(image=saved(Image.new("RGB", (200, 200)))))
    assert warning == "50% of the photo was cropped, to fit 96 x 48."


def test_it_takes_the_nearest_declared_shape_that_is_no_larger():
    model = Still(["192x96x17", "96x192x17", "112x64x17", "96x48x33"], size=96)
    assert made(model, job()) == ("112x64x17",)
    assert made(model, job(aspect_ratio="1:2")) == ("96x192x17",)


@given(
    st.sampled_from(["longer", "area", "both", "only these"]),
    st.tuples(st.integers(10, 4000), st.integers(10, 4000)),
    *[st.builds(Framing, st.none() | st.integers(32, 1024), st.none() | st.integers(2, 200))] * 2,
)
def test_a_reduced_shape_is_on_the_grid_and_fits_in_the_full_one(keeps, photo, asked, limits):
    geometry = Geometry(width=832, height=480, frames=81, keeps=keeps, multiple=16, stride=4)
    reduced = geometry.reduce(full := geometry.choose(photo, asked), limits)
    assert reduced.fits_in(full) and geometry.snap(*reduced) == reduced
    assert geometry.reduce(full, Framing()) == full


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[quick]\nstep = 2", "`step` is unknown. It may have: loop, steps, .*size, frames"),
        ('[quick]\nsteps = "few"', r"\[quick\] `steps` .*Expected `int"),
        ("[quick]\nsteps = 1", ">= 2"),
        ('[quick]\nsize = "832x480"', r"\[quick\] `size` .*Expected `int"),
        ("[quick]\nseconds = nan", "`seconds`"),
        ("[quick]\nframes = 9\nseconds = 1", "not both"),
        ('shapes = ["64x32x9", "32x64x9"]\n[quick]\nsize = 32', "Add the smaller shape"),
        ("quick = true", "Expected `object`"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(from_file, text, cause):
    with pytest.raises(JobError, match=cause) as refused:
        from_file(f'model = "builtin"\n{text}')
    assert "model.toml" in refused.value.message


def test_a_pipeline_runs_its_quick_tier_and_blames_no_job_for_it(folders, from_file):
    text = f'model = "{folders["ltx"]}"\n[defaults]\nsteps = 3\n[quick]\nsize = 64\nframes = 9\n'
    with pytest.raises(JobError, match="must fall"):
        from_file(text + "timesteps = [500, 1000]")
    model, states = from_file(text + "steps = 2\nguidance = 0.5"), []
    model.load("cpu")
    output = run_job(model, job(), Reporter(on_checkpoint=states.append))
    assert (output.width, output.height, output.frames, len(states)) == (64, 32, 9, 2)
    assert not [each for each in output.warnings if "cropped" not in each]
