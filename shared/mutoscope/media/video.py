"""Encodes frames as they arrive, so that no clip is ever held uncompressed."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import av
import numpy as np
from av import VideoFrame, VideoStream
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from mutoscope.protocol.public import VideoFormat

Frame = NDArray[np.uint8] | Image.Image | VideoFrame
"""An RGB array [height, width, 3], a Pillow picture, or a PyAV frame."""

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
EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class Encoding:
    container: str
    codec: str
    pixels: str
    options: dict[str, str]


ENCODINGS: dict[VideoFormat, Encoding] = {
    "mp4": Encoding("mp4", "libx264", "yuv420p", H264),
    "webm": Encoding(
        "webm",
        "libvpx-vp9",
        "yuv420p",
        {"deadline": "realtime", "cpu-used": "8", "crf": "28", "b": "0"},
    ),
    "webp": Encoding("webp", "libwebp", "bgra", {"quality": "80", "compression_level": "1"}),
    "gif": Encoding("gif", "gif", "pal8", {}),
}


def yuv_frame(planes: NDArray[np.uint8]) -> VideoFrame:
    """Wraps 4:2:0 planes that were made with RGB_TO_YUV."""
    frame = VideoFrame.from_numpy_buffer(planes, format="yuv420p")
    frame.colorspace, frame.color_range = BT709, ColorRange.MPEG
    return frame


def write_video(frames: Iterable[Frame], fps: float, encoding: Encoding) -> bytes:
    wrapped = map(_wrap, frames)
    first = next(wrapped, None)
    if first is None:
        raise ValueError("the model made no frames")
    convert = _Converter(first, encoding.pixels)
    # A player can start an MP4 before all of it has come only if its index is at the front, and
    # FFmpeg can move the index only within a real file. It is a new one: ext4 writes a file to disk
    # on closing if it was truncated, which takes milliseconds.
    with TemporaryDirectory() as folder:
        file = Path(folder, "video")
        muxing = {"mp4": {"movflags": "+faststart"}, "webp": {"loop": "0"}}.get(
            encoding.container, {}
        )
        with av.open(file, "w", encoding.container, {"fflags": "+bitexact", **muxing}) as out:
            rate = Fraction(fps).limit_denominator(1001)
            stream = cast(VideoStream, out.add_stream(encoding.codec, rate, encoding.options))
            codec = stream.codec_context
            codec.width, codec.height = convert.size
            codec.pix_fmt = encoding.pixels
            codec.thread_type, codec.thread_count = "FRAME", THREADS
            if encoding.pixels == "yuv420p":
                codec.colorspace, codec.color_range = BT709, ColorRange.MPEG
                codec.color_primaries, codec.color_trc = BT709, SRGB_TRANSFER
            for index, frame in enumerate(map(convert, chain([first], wrapped))):
                frame.pts, frame.time_base = index, 1 / rate
                out.mux(stream.encode(frame))
            out.mux(stream.encode())
        return file.read_bytes()


def _wrap(frame: Frame) -> VideoFrame:
    if isinstance(frame, VideoFrame):
        return frame
    return VideoFrame.from_ndarray(
        np.asarray(frame.convert("RGB")) if isinstance(frame, Image.Image) else frame,
        format="rgb24",
    )


class _Converter:
    """Brings every frame to the first one's size, and to the encoder's kind of pixels."""

    def __init__(self, first: VideoFrame, pixels: str) -> None:
        self.size = (first.width + first.width % 2, first.height + first.height % 2)
        self._pixels = pixels
        self._reformatter = VideoReformatter()
        if pixels == "pal8":
            # One palette for the whole clip: choosing one for each frame is slow, and flickers.
            self._palette = self._picture(first).quantize(256, Image.Quantize.FASTOCTREE, kmeans=2)
            self._argb = np.full((256, 4), 255, dtype=np.uint8)
            colours = np.reshape(self._palette.getpalette() or [], (-1, 3))
            self._argb[: len(colours), 1:] = colours

    def __call__(self, frame: VideoFrame) -> VideoFrame:
        if self._pixels == "pal8":
            indexed = self._picture(frame).quantize(palette=self._palette)
            return VideoFrame.from_ndarray((np.asarray(indexed), self._argb), format="pal8")  # type: ignore[arg-type]
        return self._reformat(frame, self._pixels)

    def _picture(self, frame: VideoFrame) -> Image.Image:
        return Image.fromarray(self._reformat(frame, "rgb24").to_ndarray())

    def _reformat(self, frame: VideoFrame, pixels: str) -> VideoFrame:
        if pixels != "yuv420p":
            return self._reformatter.reformat(frame, *self.size, pixels, interpolation=EXACT)
        return self._reformatter.reformat(
            frame,
            *self.size,
            pixels,
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
