"""Diffusers' own pipeline classes, small and with random weights, saved to folders."""

import base64
import json
import shutil

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import mutoscope
import pipelines
from mutoscope import JobError, MutoscopeError
from mutoscope.cli import app
from mutoscope.media.video import ENCODINGS, write_video
from mutoscope.models import Reporter, Task
from mutoscope.models.diffusers import speed
from mutoscope.models.params import read_params
from mutoscope.models.spec import find_model
from mutoscope.protocol.setup import Lora, Setup, Size
from samples import PHOTO, difference, frames_of, noise, saved

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PLAIN = {"compile": False, "precision": "float32", "project_once": False}
PROMPTED = {"guidance": 2.5, "negative_prompt": "blurry"}
DIRECT = {"prompt": "a cat runs", "guidance_scale": 2.5, "negative_prompt": "blurry"}
# For 70 x 40 and 8 frames: the shape, the rate, our parameters, and the same for a direct call.
CASES = {
    "svd": (Size(64, 32, 6), 7, {"guidance": 2.5}, {"max_guidance_scale": 2.5}),
    "wan": (Size(64, 32, 9), 16, PROMPTED, DIRECT),
    "ltx": (Size(64, 32, 9), 25, PROMPTED, DIRECT),
    "cogvideox": (Size(48, 32, 9), 8, PROMPTED, DIRECT),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    return {name: pipelines.saved(getattr(pipelines, name), root / name) for name in CASES}


def loaded(folder, device="cpu", **setup):
    model = find_model(f"diffusers:{folder}", Setup(**PLAIN | setup))
    model.load(device)
    model.warm_up()
    return model


def picture(shape):
    return Image.open(PHOTO).resize(shape[:2])


def ours(model, shape=(64, 32, 9), reporter=None, asked=(70, 40, 8), **params):
    task = Task(picture(shape), "a cat runs", 5, *asked, read_params(model, {"steps": 2} | params))
    clip = model.animate(task, reporter or Reporter())
    return np.stack(clip.frames), clip.fps


def direct(pipeline, shape, **arguments):
    pipeline.set_progress_bar_config(disable=True)
    output = pipeline(
        image=picture(shape), width=shape.width, height=shape.height, num_frames=shape.frames,
        num_inference_steps=2, generator=torch.manual_seed(5), output_type="pil", **arguments,
    )  # fmt: skip
    return np.stack(output.frames[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_with_speed_ups_off_our_frames_equal_those_of_a_direct_call(folders, name, device):
    shape, fps, params, arguments = CASES[name]
    model, reporter = loaded(folders[name], device), Reporter()
    frames, rate = ours(model, shape, reporter, **params)
    stock = diffusers.DiffusionPipeline.from_pretrained(folders[name]).to(device)
    assert rate == fps and np.array_equal(frames, direct(stock, shape, **arguments))
    assert frames.std() > 1 and not np.array_equal(frames, ours(model, shape)[0])
    assert any("no prompt" in each for each in reporter.warnings) == (name == "svd")
    assert "x".join(map(str, shape)) in reporter.warnings[0]

    half = loaded(folders[name], device, precision="bfloat16", project_once=True)
    assert speed.denoisers(half.pipeline)[0].dtype == torch.bfloat16
    assert ours(half, shape, **params)[0].shape == frames.shape


@pytest.mark.parametrize("name", CASES)
def test_progress_comes_by_step_and_a_cancellation_ends_the_next(folders, name, monkeypatch):
    monkeypatch.setattr("mutoscope.models.reporter.PROGRESS_EVERY_S", 0)
    fractions = []

    def on_progress(_, fraction):
        fractions.append(fraction)
        if fraction == 0.5:
            reporter.cancelled.set()

    with pytest.raises(JobError, match="cancelled"):
        ours(loaded(folders[name]), reporter=(reporter := Reporter(on_progress)), steps=4)
    assert fractions == [0, 0.25, 0.5]


@pytest.mark.gpu
def test_a_step_is_reported_only_once_the_gpu_has_done_it(folders, monkeypatch):
    monkeypatch.setattr("mutoscope.models.reporter.PROGRESS_EVERY_S", 0)
    model, idle = loaded(folders["svd"], "cuda"), []
    model.pipeline.unet.register_forward_hook(lambda *_: torch.cuda._sleep(10**8))
    ours(model, reporter=Reporter(lambda *_: idle.append(torch.cuda.current_stream().query())))
    assert idle == [True] * 3


def test_a_last_frame_reaches_wan(folders):
    last, shape = noise(64, 32), CASES["wan"][0]
    frames, _ = ours(loaded(folders["wan"]), last_frame=base64.b64encode(saved(last)).decode())
    stock = diffusers.DiffusionPipeline.from_pretrained(folders["wan"])
    assert np.array_equal(frames, direct(stock, shape, prompt="a cat runs", last_image=last))
    assert not np.array_equal(frames, direct(stock, shape, prompt="a cat runs"))


@pytest.mark.parametrize("tokens", [1, 3])
def test_projecting_the_context_once_changes_nothing(folders, tokens):
    pipeline = loaded(folders["svd"]).pipeline
    torch.manual_seed(0)
    inputs = torch.randn(2, 3, 8, 4, 6), 1.0, torch.randn(2, tokens, 32), torch.randn(2, 3)
    rows = []
    for name, module in pipeline.unet.named_modules():
        if name.endswith("attn2.to_v"):
            module.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    with torch.no_grad():
        plain, plain_rows = pipeline.unet(*inputs).sample, set(rows)
        speed.project_once(pipeline)
        rows.clear()
        torch.testing.assert_close(pipeline.unet(*inputs).sample, plain, rtol=1e-4, atol=1e-5)
    assert set(rows) == {2} and min(plain_rows) > 2


@pytest.mark.parametrize("device", DEVICES)
def test_declared_shapes_are_compiled_before_any_job_and_nothing_after(folders, device, compiler):
    graphs, shape = torch._dynamo.utils.counters["stats"], Size(64, 32, 9)
    before = graphs["unique_graphs"]
    model = loaded(folders["ltx"], device, compile=True, shapes=(shape,))
    warm = graphs["unique_graphs"]
    frames, _ = ours(model, asked=(300, 300, 48))
    ours(model, guidance=1)  # which halves the batch
    assert before < warm == graphs["unique_graphs"]
    assert difference(frames, ours(loaded(folders["ltx"], device))[0]) < 0.05
    with pytest.raises(MutoscopeError, match="nearest is 64x32x9"):
        loaded(folders["ltx"], shapes=(Size(70, 40, 8),))


@pytest.mark.parametrize("name", CASES)
def test_merged_lora_weights_give_what_peft_does(folders, name, tmp_path):
    shape, _, params, arguments = CASES[name]
    stock = diffusers.DiffusionPipeline.from_pretrained(folders[name])
    plain, (part,) = direct(stock, shape, **arguments), speed.denoisers(stock)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["to_v"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, part)
    prefix = "unet" if name == "svd" else "transformer"
    weights = {f"{prefix}.{k}": v for k, v in peft.get_peft_model_state_dict(part).items()}
    for value in weights.values():
        value *= 4  # in place, so in the stock pipeline too
    save_file(weights, path := tmp_path / "few steps.safetensors")
    frames, _ = ours(loaded(folders[name], loras=(Lora(str(path), 0.5),)), shape, **params)
    assert difference(frames, direct(stock, shape, **arguments)) < difference(frames, plain) / 20

    save_file({"other.lora_A.weight": torch.ones(2, 2)}, path)
    with pytest.raises(MutoscopeError, match="does not fit"):
        loaded(folders[name], loras=(Lora(str(path), 1),))


def test_pickles_remote_code_and_other_pipelines_are_refused(folders, tmp_path):
    shutil.copytree(folders["ltx"], folder := tmp_path / "model")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "vae/own.py").write_text("raise SystemExit")
    for change, cause in (
        ({"vae": ["own", "Vae"]}, "code of its own"),
        ({"_class_name": ["own", "Pipeline"]}, "code of its own"),
        ({"_class_name": "DDPMPipeline"}, "not image-to-video"),
    ):
        (folder / "model_index.json").write_text(json.dumps(index | change))
        with pytest.raises(MutoscopeError, match=cause):
            loaded(folder)
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": "LTXPipeline"}))
    model = loaded(folder)
    for part, pickled in (("text_encoder", "pytorch_model"), ("vae", "diffusion_pytorch_model")):
        (weights,) = (folder / part).glob("*.safetensors")
        torch.save(getattr(model.pipeline, part).state_dict(), folder / part / f"{pickled}.bin")
        weights.rename(aside := tmp_path / "aside")
        with pytest.raises(MutoscopeError, match="safetensors"):
            loaded(folder)
        aside.rename(weights)
    with pytest.raises(MutoscopeError, match="model_index"):
        loaded(tmp_path / "missing")


def test_two_ranks_serve_wan_with_the_frames_of_one(folders, fleet):
    flags = "--ranks 2 --precision float32 --default steps=2 --device cpu"
    fleet.start("gateway", "router", f"worker --model wan=diffusers:{folders['wan']} {flags}")
    image = saved(picture((64, 32)))
    with mutoscope.connect_blocking(fleet.url) as client:
        shared = client.animate(image, "a cat runs", model="wan", seed=5, size=64, frames=9)
        with pytest.raises(JobError, match="negative_prompt"):
            client.animate(image, "", params={"step": 2})
    frames, _ = ours(loaded(folders["wan"]))
    alone = write_video(frames, 16, ENCODINGS["mp4"])
    assert difference(frames_of(shared.video), frames_of(alone)) < 1 < frames.std()
    with pytest.raises(MutoscopeError, match="cannot split"):
        loaded(folders["svd"], ranks=2)


def test_the_ladder_times_each_rung(folders, capsys):
    flags = ["--size", "64", "--frames", "9", "--param", "steps=2", "--rounds", "2", "--no-compile"]
    app(
        ["model", "bench", "--model", f"diffusers:{folders['svd']}", *flags, "--json"],
        standalone_mode=False,
    )
    plain, half, once = json.loads(capsys.readouterr().out)["rungs"]
    assert (plain["speed_up"], plain["difference"]) == (1, 0) and half["difference"] > 0
    assert once["speed_up"] == pytest.approx(plain["job_s"] / once["job_s"])
