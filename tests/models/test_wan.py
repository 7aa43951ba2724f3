"""Our own Wan path, against diffusers' on the same small, random weights."""

import base64
import json
import logging
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import pipelines
from mutoscope import JobError, MutoscopeError
from mutoscope.diffusion.offloader import Offloader
from mutoscope.media.video import ENCODINGS, write_video
from mutoscope.models import Reporter
from mutoscope.models.diffusers.families import WAN_NEGATIVE_PROMPT
from mutoscope.models.diffusers.runner import Runner
from mutoscope.models.wan import transformer, vae
from mutoscope.protocol.geometry import Size
from mutoscope.protocol.setup import Lora
from pipeline_jobs import DEVICES, direct, loaded, ours, picture, task_for
from samples import PHOTO, difference, frames_of, noise, saved
from stacks import JOBS, Stack

SHAPE = Size(96, 64, 13)
# What each one's makers sample with: the guidance, and the shift.
MAKERS = {"wan": (5, 3), "wan_first_and_last": (5, 16), "wan_a14b": (3.5, 5), "wan_5b": (5, 5)}
LAST = noise(*SHAPE[:2])
LAST_FRAME = base64.b64encode(saved(LAST)).decode()


def stock(folder, shift, device="cpu"):
    pipeline = diffusers.WanImageToVideoPipeline.from_pretrained(folder).to(device)
    pipeline.scheduler = pipelines.unipc(shift)
    return pipeline


def own(folder, device="cpu", **setup):
    model = loaded(folder, device, project_once=True, **setup)
    assert model.runner.wan
    return model


def are_equal(frames, others):
    """Up to a rounding that falls the other way."""
    return np.abs(frames.astype(int) - others).max() <= 1 and difference(frames, others) < 0.01


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MAKERS)
def test_a_job_equals_diffusers_with_the_makers_settings(folders, name, device):
    (guidance, shift), has_last = MAKERS[name], name in ("wan_first_and_last", "wan_a14b")
    model, pipeline = own(folders[name], device), stock(folders[name], shift, device)
    frames = ours(model, SHAPE, steps=5, last_frame=LAST_FRAME if has_last else None)
    arguments = {"prompt": "a cat runs", "guidance_scale": guidance, "num_inference_steps": 5}
    arguments["last_image"] = LAST if has_last else None
    assert are_equal(
        frames, direct(pipeline, SHAPE, negative_prompt=WAN_NEGATIVE_PROMPT, **arguments)
    )
    assert not are_equal(frames, direct(pipeline, SHAPE, **arguments)) and frames.std() > 5


def test_every_parameter_reaches_our_path_as_it_would_stocks(folders):
    model, pipeline = own(folders["wan_a14b"]), stock(folders["wan_a14b"], 8)
    frames = ours(
        model, SHAPE, steps=4, guidance=2, guidance_2=9, shift=8, negative_prompt="blurry"
    )
    wanted = direct(
        pipeline, SHAPE, prompt="a cat runs", negative_prompt="blurry", num_inference_steps=4,
        guidance_scale=2, guidance_scale_2=9,
    )  # fmt: skip
    assert are_equal(frames, wanted)


def test_a_checkpoint_with_eulers_scheduler_keeps_it_unless_a_job_names_another(folders, tmp_path):
    pipeline = stock(folders["wan"], 7)
    arguments = {"prompt": "a cat runs", "guidance_scale": 1, "num_inference_steps": 4}
    with_unipc = direct(pipeline, SHAPE, **arguments)
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=7)
    pipeline.save_pretrained(tmp_path)
    model = own(tmp_path)
    assert are_equal(ours(model, SHAPE, steps=4, guidance=1), direct(pipeline, SHAPE, **arguments))
    assert are_equal(ours(model, SHAPE, steps=4, guidance=1, solver="unipc"), with_unipc)


def test_a_parameter_that_is_null_has_its_default(folders):
    model = own(folders["wan_a14b"])
    assert np.array_equal(
        ours(model, SHAPE, guidance=None, negative_prompt=None), ours(model, SHAPE)
    )


def test_four_steps_of_euler_are_those_that_the_public_loras_were_trained_on(folders):
    params = {"steps": 4, "guidance": 1, "shift": 5, "solver": "euler"}
    plain, seen = loaded(folders["wan_a14b"]), []
    for name in ("transformer", "transformer_2"):
        getattr(plain.pipeline, name).register_forward_pre_hook(
            lambda _, __, named, name=name: seen.append((name, round(named["timestep"].item(), 1))),
            with_kwargs=True,
        )
    assert are_equal(ours(own(folders["wan_a14b"]), SHAPE, **params), ours(plain, SHAPE, **params))
    names, timesteps = zip(*seen, strict=True)
    assert timesteps == (1000, 937.5, 833.3, 625)
    assert names == ("transformer",) * 2 + ("transformer_2",) * 2


@pytest.mark.parametrize("name", ["wan", "wan_5b"])
def test_a_last_frame_that_a_model_cannot_use_is_warned_of(folders, name):
    model, reporter = own(folders[name]), Reporter()
    frames = ours(model, SHAPE, reporter, last_frame=LAST_FRAME, guidance_2=3)
    assert np.array_equal(frames, ours(model, SHAPE))
    assert sorted(each.split("`")[1] for each in reporter.warnings) == ["guidance_2", "last_frame"]


def test_a_first_and_last_frame_model_with_no_last_frame_ends_on_the_photo(folders):
    model, reporter = own(folders["wan_first_and_last"]), Reporter()
    photo = base64.b64encode(saved(picture(SHAPE))).decode()
    assert np.array_equal(ours(model, SHAPE, reporter), ours(model, SHAPE, last_frame=photo))
    assert "ends on the photo" in reporter.warnings[0]


@pytest.mark.parametrize("has_last", [False, True])
@torch.no_grad()
def test_the_encoder_skips_blank_frames_that_repeat_and_changes_nothing(has_last, monkeypatch):
    torch.manual_seed(0)
    stock, frames = (
        pipelines.roughened(diffusers.AutoencoderKLWan(base_dim=4)),
        torch.randn(3, 16, 24, 3),
    )
    frames[2], at = 0, [0, *[2] * 79, 2 - has_last]
    convolved, conv3d = [], vae.conv3d
    monkeypatch.setattr(vae, "conv3d", lambda *a, **k: convolved.append(y := conv3d(*a, **k)) or y)
    encoder = vae.Encoder(stock, vae.Kernels(torch.device("cpu"), torch.float32, lambda f: f))
    wanted = stock.encode(frames[at].permute(3, 0, 1, 2)[None]).latent_dist.mode()[0]
    torch.testing.assert_close(encoder(vae.Video(frames, at)), wanted, atol=1e-4, rtol=1e-4)
    assert sum(y.shape[2] for y in convolved if y.shape[3] == 16) < 5 * 81 / 6


def test_frames_are_decoded_only_as_they_are_drawn(folders):
    model, decoded = own(folders["wan_5b"]), []
    decoder = model.runner.wan.decoder
    model.runner.wan.decoder = lambda z: (decoded.append(len(x)) or x for x in decoder(z))
    frames = model.animate(task_for(model, SHAPE), Reporter()).frames
    assert [(next(frames).shape, sum(decoded)) for _ in range(6)] == [
        ((64, 96, 3), count) for count in (1, 5, 5, 5, 5, 9)
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["wan", "wan_5b"])
def test_one_compiling_serves_every_size_and_length(folders, name, device, compiler):
    model, plain = own(folders[name], device, compile=True), own(folders[name], device)
    model.runner._compiler._stance = "fail_on_recompile"  # where it would run eagerly
    for shape, guidance in ((Size(64, 64, 5), 1), (Size(96, 160, 21), 4)):
        frames = ours(model, shape, guidance=guidance)
        assert are_equal(frames, ours(plain, shape, guidance=guidance))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["wan", "wan_a14b"])
def test_with_every_block_offloaded_the_frames_are_the_same(folders, name, device, monkeypatch):
    wanted = ours(own(folders[name], device), SHAPE, steps=4)

    def place(self):
        parts = [part for part in self._pipeline.components.values() if hasattr(part, "forward")]
        return Offloader([part for part in parts if part is not self._pipeline.vae], self._device)

    if device == "cpu":
        monkeypatch.setattr(Runner, "_place", place)
    model = own(folders[name], device)
    model.runner.offloader.fit(0)
    assert np.array_equal(ours(model, SHAPE, steps=4), wanted)
    assert model.runner.offloader.resident_bytes == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["wan_a14b", "wan_5b"])
def test_in_bfloat16_we_are_no_further_from_float32_than_stock_is(folders, name, device):
    exact = ours(own(folders[name], device), SHAPE)
    theirs = loaded(folders[name], device, precision="bfloat16")
    model = own(folders[name], device, precision="bfloat16")
    theirs.pipeline.vae.to(model.runner.wan.vae_dtype)
    assert 0 < difference(ours(model, SHAPE), exact) < 1.1 * difference(ours(theirs, SHAPE), exact)


@pytest.mark.parametrize(
    ("where", "name", "broken", "said"),
    [
        (transformer, "gelu", lambda x, **_: x.relu(), "step 1 differs"),
        (
            vae,
            "conv_transpose2d",
            lambda x, *a, **k: torch.conv_transpose2d(0.8 * x, *a, **k),
            "dB",
        ),
        (vae, "conv2d", lambda *_, **__: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_if_our_path_differs_the_worker_says_so_and_serves_with_stock(
    folders, monkeypatch, caplog, where, name, broken, said
):
    monkeypatch.setattr(where, name, broken)
    with caplog.at_level(logging.WARNING):
        model = loaded(folders["wan_a14b"], project_once=True)
    assert "stock diffusers serves" in caplog.text and said in caplog.text
    assert are_equal(ours(model, SHAPE), ours(loaded(folders["wan_a14b"]), SHAPE))


def test_a_scheduler_that_we_do_not_have_is_left_to_stock(folders, tmp_path):
    shutil.copytree(folders["wan_5b"], folder := tmp_path / "model")
    config = json.loads((path := folder / "scheduler/scheduler_config.json").read_text())
    path.write_text(json.dumps(config | {"solver_type": "bh1"}))
    assert loaded(folder, project_once=True).runner.wan is None


@pytest.mark.parametrize("part", ["transformer", "decoder"])
def test_numbers_that_are_not_finite_fail_the_job(folders, part):
    model = own(folders["wan_5b"])
    if part == "transformer":
        model.pipeline.transformer.proj_out.bias.data[0] = float("nan")
    else:
        model.pipeline.vae.decoder.conv_out.bias.data[0] = float("inf")
    with pytest.raises(JobError, match="not finite"):
        ours(model, SHAPE)


def test_each_transformer_gets_the_lora_that_is_meant_for_it(folders, tmp_path, caplog):
    def weights(*loras):
        pipeline = loaded(folders["wan_a14b"], loras=loras).pipeline
        parts = (pipeline.transformer, pipeline.transformer_2)
        return torch.stack([part.blocks[0].attn1.to_v.weight for part in parts])

    plain, (down, up) = weights(), torch.randn(2, 4, 36)
    change, name = up.T @ down, "blocks.0.self_attn.v"  # as Wan's makers name it
    tensors = {
        "lora_down.weight": down,
        "lora_up.weight": up.T.contiguous(),
        "alpha": torch.tensor(2),
    }
    save_file(
        {f"{name}.{k}": v for k, v in tensors.items()}, path := str(tmp_path / "a.safetensors")
    )
    merged = weights(Lora(path, 1, "transformer"), Lora(path, -3, "transformer_2"))
    torch.testing.assert_close(merged - plain, torch.stack([0.5 * change, -1.5 * change]))

    merged = weights(Lora(path, 1, "transformer_2"))
    assert torch.equal(merged[0], plain[0]) and "No LoRA goes into transformer." in caplog.text
    with pytest.raises(MutoscopeError, match="two transformers"):
        weights(Lora(path, 1))
    with pytest.raises(MutoscopeError, match="has only transformer"):
        loaded(folders["wan_5b"], loras=(Lora(path, 1, "transformer_2"),))


def test_a_model_file_serves_a_photo_over_http_on_compiled_ranks(folders, tmp_path):
    (file := tmp_path / "wan.toml").write_text(
        f'model = "{folders["wan_5b"]}"\n[defaults]\nsteps = 2\nshift = 4.0\n'
    )
    flags = ["--ranks", "2", "--precision", "float32", "--device", "cpu"]
    stack = Stack(tmp_path / "data", *flags)
    stack.model, shape = file, Size(96, 96, 13)  # nine places and three heads, for two ranks
    with stack:
        (listed,) = stack.call("GET", "/v1/models").json()["models"]
        photo = saved(Image.open(PHOTO).resize(shape[:2]))
        reply = stack.post(image=photo, prompt="a cat runs", seed=5, size=96, seconds=0.5).json()
        record = stack.until(reply["job_id"], "succeeded")
        form = {"data": {"prompt": "", "size": 64, "frames": 5, "aspect_ratio": "1:2"}}
        tall = stack.call("POST", JOBS, files={"image": photo}, **form).json()
        assert stack.post(size=32, frames=5).json()["width"] == 32  # one place, for two ranks
        assert "runs eagerly" not in stack.log and stack.log.count("The self-check passed") == 2
    made = {"model": "wan", "width": 96, "height": 96, "frames": 13, "fps": 24, "warnings": []}
    assert reply.items() >= made.items() <= record.items() and "condition_s" in reply["timings"]
    assert (tall["width"], tall["height"]) == (32, 64)
    assert [listed[k] for k in ("name", "width", "height", "frames")] == ["wan", 1280, 704, 121]
    assert listed["params"]["shift"]["default"] == 4
    alone = write_video(ours(own(folders["wan_5b"]), shape, shift=4), 24, ENCODINGS["mp4"])
    assert difference(frames_of(base64.b64decode(reply["video"])), frames_of(alone)) < 1
