"""Checks what a model hands back, and brings it to the size and pixels that an encoder takes."""

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from mutoscope.media.bit_depth import on_white, split_alpha, to_eight_bits

Frame = NDArray[np.uint8] | Image.Image | VideoFrame
"""An RGB array [height, width, 3], a Pillow picture, or a PyAV frame."""

MAX_SIDE = 16_382  # the largest even side that WebP can hold
MAX_STRETCH = 0.01  # what rounding a side can do to a frame's proportions
EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def as_video_frame(frame: Frame) -> VideoFrame:
    """Raises ValueError for what is no frame. An array or a picture is copied, so that the model
    may draw its next frame over it.
    """
    if isinstance(frame, VideoFrame):
        _check_sides(frame.width, frame.height)
        return frame
    if isinstance(frame, Image.Image):
        return VideoFrame.from_ndarray(_picture_as_rgb(frame), format="rgb24")
    if isinstance(frame, np.ndarray):
        return VideoFrame.from_ndarray(_array_as_rgb(frame), format="rgb24")
    kind = "None" if frame is None else f"of type {type(frame).__name__}"
    advice = " For a tensor, call .cpu().numpy()." if hasattr(frame, "numpy") else ""
    raise ValueError(
        f"A frame is {kind}. Give a uint8 NumPy array [height, width, 3], a Pillow picture or a "
        f"PyAV frame.{advice}"
    )


def video_sides(frame: VideoFrame) -> tuple[int, int]:
    """The width and height of a video that begins with this frame: even, as H.264 needs."""
    return frame.width + frame.width % 2, frame.height + frame.height % 2


def _check_sides(width: int, height: int) -> None:
    if min(width, height) < 1:
        raise ValueError(f"A frame is empty: {width} x {height} pixels.")
    if max(width, height) > MAX_SIDE:
        raise ValueError(f"A frame is {width} x {height} pixels, and a side's limit is {MAX_SIDE}.")


def _picture_as_rgb(picture: Image.Image) -> NDArray[np.uint8]:
    _check_sides(*picture.size)
    if picture.mode in ("F", "I"):  # a guess from each frame's levels would undo a fade
        raise ValueError(
            f"A frame is a Pillow picture of mode {picture.mode}, which does not say what level "
            "is white. Give mode RGB or L, or a uint8 array."
        )
    return np.asarray(on_white(*split_alpha(to_eight_bits(picture))))


def _array_as_rgb(array: NDArray[np.uint8]) -> NDArray[np.uint8]:
    if array.dtype != np.uint8:
        has_nan = array.dtype.kind == "f" and not np.isfinite(array).all()
        raise ValueError(
            f"A frame is an array of {array.dtype}{', with NaN or infinite values' * has_nan}. "
            "Give uint8, from 0 for black to 255 for white."
        )
    # [width, 3] is no grey frame but a row: what one frame yields when it is taken for a clip.
    is_grey = array.ndim == 2 and array.shape[1] not in (3, 4)
    if not is_grey and not (array.ndim == 3 and array.shape[2] in (1, 3, 4)):
        is_channels_first = array.ndim == 3 and len(array) in (1, 3, 4)
        raise ValueError(
            f"A frame is an {'empty ' * (array.size == 0)}array of shape {list(array.shape)}. Give "
            "each frame as [height, width, 3]."
            + " If its channels come first, call .transpose(1, 2, 0)."
            * is_channels_first
        )
    height, width = array.shape[:2]
    _check_sides(width, height)
    if is_grey or array.shape[2] == 1:
        return np.broadcast_to(np.asarray(array).reshape(height, width, 1), (height, width, 3))
    return _picture_as_rgb(Image.fromarray(array)) if array.shape[2] == 4 else array


class Converter:
    """Brings every frame of a clip to the sides of its video."""

    def __init__(self, first: VideoFrame) -> None:
        self.sides = video_sides(first)
        self._first_sides = first.width, first.height
        self._reformatter = VideoReformatter()

    def to_yuv(self, frame: VideoFrame) -> VideoFrame:
        return self._reformatter.reformat(
            self._fitted(frame),
            *self.sides,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )

    def to_picture(self, frame: VideoFrame) -> Image.Image:
        return Image.fromarray(self._pixels(self._fitted(frame), self.sides, "rgb24"))

    def _fitted(self, frame: VideoFrame) -> VideoFrame:
        """Opaque, and in the video's proportions."""
        width, height = self._first_sides
        if abs(frame.width * height / (frame.height * width) - 1) > MAX_STRETCH:
            raise ValueError(
                f"A frame is {frame.width} x {frame.height} pixels, but the first was {width} x "
                f"{height}. Give every frame the same size."
            )
        if frame.format.has_palette or any(each.is_alpha for each in frame.format.components):
            frame = as_video_frame(self._pixels(frame, self._first_sides, "rgba"))
        if self.sides == self._first_sides:
            return frame
        # An odd side gets its edge repeated. Stretching it by a pixel would blur the whole frame.
        pixels = self._pixels(frame, self._first_sides, "rgb24")
        padded = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        return VideoFrame.from_ndarray(padded, format="rgb24")

    def _pixels(self, frame: VideoFrame, sides: tuple[int, int], kind: str) -> NDArray[np.uint8]:
        converted = self._reformatter.reformat(frame, *sides, kind, interpolation=EXACT)
        return np.asarray(converted.to_ndarray(), np.uint8)
