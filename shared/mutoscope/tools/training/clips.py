"""Turns a folder of captioned videos into fields, through optical flow."""

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mutoscope.errors import MutoscopeError
from mutoscope.media.inpaint import Pixels
from mutoscope.media.optical_flow import flows_back
from mutoscope.models.builtin.field import GRID, KEY_FRAMES, UNIT

log = logging.getLogger(__name__)

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")
SIDE = 168
MOST_FRAMES, LEAST_FRAMES = 1500, 24
HELD_OUT, WINDOW_S, MOST_WINDOWS = 0.25, 2.0, 16
FARTHEST = 0.25  # in halves of the picture: a wider motion is scaled down, as no crop could hide it


class Window(NamedTuple):
    """A stretch of a clip: its first frame, and the field that leads from it to the others."""

    caption: str
    picture: Image.Image
    field: Tensor
    is_held_out: bool


def find_clips(folder: Path) -> dict[Path, str]:
    """Each video and its caption: the text file of its name, or else that name itself."""
    files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    texts = {path.stem.casefold(): path for path in files if path.suffix.lower() == ".txt"}
    clips = {}
    for path in (path for path in files if path.suffix.lower() in SUFFIXES):
        text = texts.get(path.stem.casefold()) or texts.get(path.name.casefold())
        clips[path] = _read_caption(text) if text else re.sub(r"[\W_]+", " ", path.stem).strip()
        if not text:
            log.warning(
                "%s has no %s.txt, so its caption is %r.", path.name, path.stem, clips[path]
            )
    if not clips:
        raise MutoscopeError(f"{folder} has no video: {', '.join(SUFFIXES)}.")
    return clips


def _read_caption(path: Path) -> str:
    try:
        caption = " ".join(path.read_text("utf-8-sig").split())
    except UnicodeError:
        caption = "\0"
    if not caption or "\0" in caption:
        raise MutoscopeError(f"{path} must hold a caption, as UTF-8 text.")
    return caption


def windows(path: Path, caption: str) -> Iterator[Window]:
    """The last quarter of a clip is held out: no window for training has a frame of it."""
    frames, fps = _decode(path)
    if len(frames) < LEAST_FRAMES:
        raise MutoscopeError(f"{path} has {len(frames)} frames, and a clip needs {LEAST_FRAMES}.")
    cut = round(len(frames) * (1 - HELD_OUT))
    length = max(min(round(WINDOW_S * fps), (len(frames) - cut) * 4 // 5), 2)
    for first, end, count in ((0, cut, MOST_WINDOWS), (cut, len(frames), MOST_WINDOWS // 4)):
        for start in np.unique(np.linspace(first, end - length, count).round()):
            keys = np.linspace(start, start + length - 1, KEY_FRAMES).round().astype(int)
            grey = [np.asarray(frames[key].resize((SIDE, SIDE)).convert("L")) for key in keys]
            yield Window(caption, frames[keys[0]], _field(grey), first > 0)


def _field(frames: list[Pixels]) -> Tensor:
    flows = [np.zeros((GRID, GRID, 2), np.float32), *flows_back(frames, GRID)]
    field = torch.from_numpy(np.stack(flows)).movedim(-1, 1)
    return field * (FARTHEST / field.abs().quantile(0.99)).clamp(max=1) / UNIT


def _decode(path: Path) -> tuple[list[Image.Image], float]:
    """Small, and upright, as a phone stores its turn beside the pixels."""
    try:
        with av.open(str(path.absolute())) as container:
            stream, frames = container.streams.video[0], []
            for frame in islice(container.decode(stream), MOST_FRAMES):
                scale = SIDE / min(frame.width, frame.height)
                small = frame.to_image(
                    width=round(frame.width * scale), height=round(frame.height * scale)
                )
                frames.append(small.rotate(frame.rotation, expand=True))
            return frames, float(stream.average_rate or 24)
    except (av.FFmpegError, IndexError) as error:
        raise MutoscopeError(f"Cannot read {path} as a video: {error}") from error
