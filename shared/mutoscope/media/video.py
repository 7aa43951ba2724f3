"""Encodes frames as they arrive, so that no clip is ever held uncompressed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import av
import numpy as np
from av import VideoFrame, VideoStream
from av.video.reformatter import ColorRange
from numpy.typing import NDArray
from PIL import Image

from mutoscope.media.frames import EXACT, Converter, Frame, as_video_frame, video_sides
from mutoscope.media.gif import write_gif
from mutoscope.media.webp import write_webp
from mutoscope.protocol.public import VideoFormat

__all__ = [
    "ENCODINGS",
    "EXACT",
    "RGB_TO_YUV",
    "Encoding",
    "Frame",
    "as_video_frame",
    "video_sides",
    "write_video",
    "yuv_frame",
]

MIN_FPS, MAX_FPS = 0.1, 240
# BT.709 in limited range, which is what players assume of HD video and are told of ours.
RGB_TO_YUV = np.array(
    [
        [0.18259, 0.61423, 0.06201, 16],
        [-0.10064, -0.33857, 0.43922, 128],
        [0.43922, -0.39894, -0.04027, 128],
    ]
)
BT709, SRGB_TRANSFER = 1, 13
# An encoder's output depends on its thread count, so that is fixed and not the machine's.
THREADS = 4
# A clip is one shot with no fades, so x264 need not look for cuts, or weigh frames and areas.
ONE_SHOT = "weightp=0:scenecut=0:b-adapt=0:aq-mode=0"
# With a fixed quantiser it need not search each frame a second time, to measure its complexity.
# Every fourth frame is the others' reference, and colour is cheap, so those get more of the bits.
QUICK = "partitions=none:b-pyramid=0:pbratio=1.5:chroma-qp-offset=-4"
H264 = {"preset": "superfast", "qp": "20", "x264-params": f"{ONE_SHOT}:{QUICK}"}


@dataclass(frozen=True)
class Codec:
    """An FFmpeg encoder of 4:2:0 video, and its container."""

    container: str
    name: str
    options: dict[str, str]


Encoding = Codec | Callable[[Iterable[Image.Image], tuple[int, int], Fraction], bytes]
"""A video's codec, or the writer of an animated picture."""

ENCODINGS: dict[VideoFormat, Encoding] = {
    "mp4": Codec("mp4", "libx264", H264),
    "webm": Codec(
        "webm", "libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "28", "b": "0"}
    ),
    "webp": write_webp,
    "gif": write_gif,
}


def yuv_frame(planes: NDArray[np.uint8]) -> VideoFrame:
    """Wraps 4:2:0 planes that were made with RGB_TO_YUV."""
    frame = VideoFrame.from_numpy_buffer(planes, format="yuv420p")
    frame.colorspace, frame.color_range = BT709, ColorRange.MPEG
    return frame


def write_video(frames: Iterable[Frame], fps: float, encoding: Encoding) -> bytes:
    """Raises ValueError for frames, or an fps, that make no right video."""
    rate = _rate(fps)
    checked = map(as_video_frame, frames)
    first = next(checked, None)
    if first is None:
        raise ValueError("the model made no frames")
    converter, every = Converter(first), chain([first], checked)
    if isinstance(encoding, Codec):
        return _encode(map(converter.to_yuv, every), converter.sides, rate, encoding)
    return encoding(map(converter.to_picture, every), converter.sides, rate)


def _rate(fps: object) -> Fraction:
    is_number = isinstance(fps, Real) and not isinstance(fps, bool)
    if not is_number or not MIN_FPS <= (number := cast(float, fps)) <= MAX_FPS:
        raise ValueError(f"The clip's fps is {fps!r}. Give a number from {MIN_FPS} to {MAX_FPS}.")
    return Fraction(float(number)).limit_denominator(1001)


def _encode(
    frames: Iterable[VideoFrame], sides: tuple[int, int], rate: Fraction, codec: Codec
) -> bytes:
    # A player can start an MP4 before all of it has come only if its index is at the front, and
    # FFmpeg can move the index only within a real file. It is a new one: ext4 writes a file to disk
    # on closing if it was truncated, which takes milliseconds.
    with TemporaryDirectory() as folder:
        file = Path(folder, "video")
        muxing = {"movflags": "+faststart"} if codec.container == "mp4" else {}
        with av.open(file, "w", codec.container, {"fflags": "+bitexact", **muxing}) as out:
            stream = cast(VideoStream, out.add_stream(codec.name, rate, codec.options))
            context = stream.codec_context
            context.width, context.height = sides
            context.pix_fmt = "yuv420p"
            context.thread_type, context.thread_count = "FRAME", THREADS
            context.colorspace, context.color_range = BT709, ColorRange.MPEG
            context.color_primaries, context.color_trc = BT709, SRGB_TRANSFER
            for index, frame in enumerate(frames):
                # A frame that was decoded from another video brings that one's timing.
                frame.pts, frame.duration, frame.time_base = index, 0, 1 / rate
                out.mux(stream.encode(frame))
            out.mux(stream.encode())
        return file.read_bytes()
