"""Learning a motion from a user's videos."""

import pytest
import torch
from benchmarks.encoders import use_random_encoders_if_offline
from PIL import Image

from mutoscope import MutoscopeError
from mutoscope.media.video import ENCODINGS, write_video
from mutoscope.models.builtin.field import UNIT
from mutoscope.models.builtin.model import SHIPPED
from mutoscope.models.spec import find_model
from mutoscope.protocol.setup import Setup
from mutoscope.tools.training.clips import find_clips, windows
from mutoscope.tools.training.fine_tune import learn_clips
from mutoscope.tools.training.loop import Run
from samples import PHOTO
from watching import film, scene_move

CAPTION = "a kite climbs away"


def save_slide(path, count=80):
    """The scene slides up and to the right, by one pixel of 200 each frame."""
    picture = Image.open(PHOTO).resize((300, 300))
    frames = (picture.crop((90 - n, n, 290 - n, 200 + n)) for n in range(count))
    path.write_bytes(write_video(frames, 24, ENCODINGS["mp4"]))
    return path


def test_a_clip_becomes_the_field_that_moved_it_and_its_end_is_held_out(tmp_path):
    found = list(windows(save_slide(tmp_path / "a.mp4"), CAPTION))
    assert [window.is_held_out for window in found] == [False] * 16 + [True] * 4
    for window in found:  # 16 frames each, and offsets say where a frame reads the first
        across, down = (window.field[-1] * UNIT * 100).flatten(1).median(1).values
        assert (across, down) == (pytest.approx(-15, abs=0.5), pytest.approx(15, abs=0.5))


def test_captions_are_found_however_they_were_saved_and_faults_are_named(tmp_path):
    with pytest.raises(MutoscopeError, match="no video"):
        find_clips(tmp_path)
    for name in ("a.MP4", "b.mov", "Sea_at-night.webm", "._a.mp4"):
        (tmp_path / name).write_text("no video")
    (tmp_path / "A.TXT").write_bytes("\ufeffcafé\r\n lights\r\n".encode())
    (tmp_path / "b.mov.txt").write_text("rain")
    assert list(find_clips(tmp_path).values()) == ["Sea at night", "café lights", "rain"]
    (tmp_path / "A.TXT").write_bytes("rain".encode("utf-16"))
    with pytest.raises(MutoscopeError, match="UTF-8"):
        find_clips(tmp_path)
    for path, cause in (
        (tmp_path / "b.mov", "as a video"),
        (save_slide(tmp_path / "c.mp4", 5), "5 frames"),
    ):
        with pytest.raises(MutoscopeError, match=cause):
            list(windows(path, ""))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_held_out_loss_falls_and_the_caption_then_gives_its_motion(
    tmp_path, monkeypatch, device
):
    if device == "cuda" and use_random_encoders_if_offline():
        pytest.skip("needs the real encoders")
    monkeypatch.setattr("mutoscope.tools.training.stages.BATCH", 8)
    monkeypatch.setattr("mutoscope.tools.training.stages.MAX_CONTEXTS", 128)
    monkeypatch.setattr("mutoscope.tools.training.clips.MOST_WINDOWS", 4)
    save_slide(tmp_path / "kite.mp4")
    (tmp_path / "kite.txt").write_text(CAPTION)
    (out := tmp_path / "weights").mkdir()
    run = Run(out, torch.device(device), lambda *_: None, 0, torch.float32, compile=False)
    losses = learn_clips(run, tmp_path, SHIPPED, steps=120)
    assert losses.after < min(losses.before, losses.still) / 2
    (model := find_model(str(out), Setup(compile=False))).load(device)
    outputs = [film(model, "The kite climbs away!", seed=seed) for seed in range(3)]
    moves = [scene_move(output.video) for output in outputs]
    assert sum(move["right"] for move in moves) > 15 and sum(move["down"] for move in moves) < -15
    assert outputs[0].warnings == []
    assert scene_move(film(model, "zoom in").video)["larger"] > 5
