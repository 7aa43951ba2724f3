"""The shape of a job's video: from what the job names, its photo, and what its model can make."""

import re
from math import ceil, floor, log, prod, sqrt
from typing import Literal, NamedTuple

from msgspec import Struct

from mutoscope.errors import JobError, MutoscopeError
from mutoscope.protocol.limits import MAX_CLIP_PIXELS, MAX_FRAMES, MAX_SIZE

Sides = tuple[int, int]

USUAL_SIZE, USUAL_FRAMES = 512, 48
NOTICEABLE = 0.15
SAME_PROPORTIONS = 0.05  # 1280 x 704 stands for 16:9


class Size(NamedTuple):
    width: int
    height: int
    frames: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def fits_in(self, other: "Size") -> bool:
        return all(own <= others for own, others in zip(self, other, strict=True))

    @classmethod
    def parse(cls, spelt: str) -> "Size":
        found = re.fullmatch(
            r"(\d{1,4})x(\d{1,4})x(\d{1,3})", re.sub(r"\s*[X\u00d7*x]\s*", "x", spelt.strip())
        )
        shape = cls(*map(int, found.groups())) if found else cls(0, 0, 0)
        is_within = max(shape) <= MAX_SIZE and shape.frames <= MAX_FRAMES
        if min(shape) < 2 or not is_within or prod(shape) > MAX_CLIP_PIXELS:
            raise MutoscopeError(
                f"A shape is WIDTHxHEIGHTxFRAMES, such as 832x480x49, with sides of up to "
                f"{MAX_SIZE}, up to {MAX_FRAMES} frames and {MAX_CLIP_PIXELS:,} pixels, and not "
                f"{spelt!r}."
            )
        return shape


class Framing(Struct, frozen=True):
    """What a job names of its video's shape. The rest is left to the photo and the model."""

    size: int | None = None
    frames: int | None = None
    aspect_ratio: str | None = None
    seconds: float | None = None

    @property
    def aspect(self) -> float | None:
        if self.aspect_ratio is None:
            return None
        across, down = map(float, self.aspect_ratio.split(":"))
        return across / down


class Geometry(Struct, frozen=True, kw_only=True):
    """The videos that a model makes. `width`, `height` and `frames` are its native ones.

    A job that names no size gets the photo's proportions, with what the model `keeps` of its
    native sides: the longer, the shorter, their area, or both, turned as the photo is. A model
    that keeps `only these` makes no other sides, whatever a job names.

    Sides are multiples of `multiple`, and frames one more than a multiple of `stride`. A model
    with `shapes` makes those alone.
    """

    width: int = USUAL_SIZE
    height: int = USUAL_SIZE
    frames: int = USUAL_FRAMES
    fps: float = 24
    keeps: Literal["longer", "shorter", "area", "both", "only these"] = "longer"
    multiple: int = 2
    stride: int = 1
    max_width: int = MAX_SIZE
    max_height: int = MAX_SIZE
    max_frames: int = MAX_FRAMES
    shapes: tuple[tuple[int, int, int], ...] = ()

    def __post_init__(self) -> None:
        numbers = (self.width, self.height, self.frames, self.fps, self.multiple, self.stride)
        if not all(number > 0 for number in numbers):
            raise ValueError("A geometry's sides, frames, fps, multiple and stride must be over 0.")

    @property
    def native(self) -> Size:
        """What a job that names nothing makes of a 16:9 photo."""
        return self.choose((1920, 1080), Framing())

    def choose(self, photo: Sides, asked: Framing) -> Size:
        """Raises JobError if that video is past a limit."""
        aspect, frames = asked.aspect or photo[0] / photo[1], self._frames(asked)
        if asked.size:
            longer = asked.size // 2 * 2
            width, height = longer * min(aspect, 1), longer / max(aspect, 1)
        else:
            width, height = self._native_sides(aspect, is_named=bool(asked.aspect))
        if self.shapes:
            shape = _nearest(self.shapes, aspect, width * height, frames)
        else:
            shape = self.snap(width, height, frames)
        if (pixels := prod(shape)) > MAX_CLIP_PIXELS:
            raise JobError(
                "too_large",
                f"A video of {shape} has {pixels:,} pixels, and the limit is {MAX_CLIP_PIXELS:,}. "
                "Ask for a smaller `size` or fewer `frames`.",
            )
        return shape

    def reduce(self, shape: Size, limits: Framing) -> Size:
        """The nearest that the model makes to `shape` cut down to `limits`. It is never larger."""
        scale = min((limits.size or max(shape[:2])) / max(shape[:2]), 1)
        width, height = shape.width * scale, shape.height * scale
        most = limits.seconds * self.fps if limits.seconds else limits.frames or shape.frames
        frames = min(shape.frames, most)
        if not self.shapes:
            return self.snap(width, height, frames)
        smaller = tuple(each for each in self.shapes if Size(*each).fits_in(shape))
        return _nearest(smaller, width / height, width * height, frames)

    def snap(self, width: float, height: float, frames: float) -> Size:
        """The nearest shape on the model's grid."""
        scale = min(self.max_width / width, self.max_height / height, 1)
        width, height = (
            min(max(round(side * scale / self.multiple), 1), most // self.multiple) * self.multiple
            for side, most in ((width, self.max_width), (height, self.max_height))
        )
        if self.keeps == "only these":
            width, height = self.width, self.height
        strides = max(round((frames - 1) / self.stride), 1)
        strides = min(strides, (self.max_frames - 1) // self.stride)
        return Size(int(width), int(height), strides * self.stride + 1)

    def departures(self, photo: Sides, asked: Framing, made: Size, fps: float) -> list[str]:
        """Warnings for whatever the video does not keep, beyond rounding to the grid."""
        missed, aspect = [], made.width / made.height
        if asked.size and _differ(max(made[:2]), asked.size, self.multiple / 2):
            missed.append(f"a `size` of {asked.size}")
        if asked.frames and _differ(made.frames, asked.frames, min(self.stride // 2, 2)):
            missed.append(f"{asked.frames} `frames`")
        if asked.seconds and _differ(made.frames, asked.seconds * fps, self.stride / 2 + 1):
            missed.append(f"{asked.seconds:g} `seconds`")
        rounding = min(1.5 * self.multiple / min(made[:2]), NOTICEABLE)
        if asked.aspect and _cropped(asked.aspect, aspect) > rounding:
            missed.append(f"an `aspect_ratio` of {asked.aspect_ratio}")
        warnings = []
        if missed:
            warnings.append(
                f"This model made {made}, at {fps:g} frames a second, where the job asked for "
                f"{' and '.join(missed)}."
            )
        width, height, _ = self.choose(photo, asked)
        if (
            not asked.aspect
            and (lost := _cropped(photo[0] / photo[1], width / height)) > NOTICEABLE
        ):
            warnings.append(f"{lost:.0%} of the photo was cropped, to fit {width} x {height}.")
        return warnings

    def _frames(self, asked: Framing) -> float:
        if asked.seconds is None:
            return asked.frames or self.frames
        if (frames := asked.seconds * self.fps) > MAX_FRAMES + 0.5:
            raise JobError(
                "too_large",
                f"{asked.seconds:g} `seconds` at this model's {self.fps:g} a second are "
                f"{ceil(frames):,} frames, and the limit is {MAX_FRAMES}.",
            )
        return frames

    def _native_sides(self, aspect: float, is_named: bool) -> tuple[float, float]:
        shorter, longer = sorted((self.width, self.height))
        stretch = max(aspect, 1 / aspect)
        sides: tuple[float, float]
        if self.keeps == "longer":
            sides = (longer, longer / stretch)
        elif self.keeps == "shorter":
            sides = (min(shorter * stretch, longer), shorter)
        elif self.keeps != "area" and (
            not is_named or _cropped(stretch, longer / shorter) < SAME_PROPORTIONS
        ):
            sides = (longer, shorter)
        else:  # rounded down, so that it is never more than the model was trained on
            sides = (
                self._floor(sqrt(longer * shorter * stretch)),
                self._floor(sqrt(longer * shorter / stretch)),
            )
        return sides if aspect >= 1 else (sides[1], sides[0])

    def _floor(self, side: float) -> int:
        return max(floor(side / self.multiple + 1e-6), 1) * self.multiple


def _nearest(
    shapes: tuple[tuple[int, int, int], ...], aspect: float, area: float, frames: float
) -> Size:
    """Proportions count most, as what does not fit is cropped."""

    def distance(shape: Size) -> float:
        wider, larger = shape.width / shape.height / aspect, shape.width * shape.height / area
        return 4 * abs(log(wider)) + abs(log(larger)) + abs(log(shape.frames / frames))

    return min((Size(*shape) for shape in shapes), key=distance)


def _differ(made: float, asked: float, rounding: float) -> bool:
    return abs(made - asked) > min(rounding, max(NOTICEABLE * asked, 1))


def _cropped(aspect: float, other: float) -> float:
    """The share of a picture that is lost in cropping it from one to the other."""
    return 1 - min(aspect / other, other / aspect)
