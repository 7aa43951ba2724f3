"""Generates the motions that the model learns from, and the subjects that they move.

Offsets say where a node *reads* the photo, so they run against the way that the scene moves: a
pan to the left reads ever further left, and the scene slides right.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mutoscope.models.builtin.field import GRID, KEY_FRAMES, UNIT, feather, layout, nodes
from mutoscope.models.builtin.prompt.words import MOTIONS

SPEEDS = ("slow", "normal", "fast")
STRENGTHS = ("subtle", "normal", "strong")

X, Y = nodes()
TIME = torch.linspace(0, 1, KEY_FRAMES)[:, None, None]


def _uniform(low: float, high: float, count: int) -> Tensor:
    return torch.empty(count, 1, 1, 1).uniform_(low, high)


@dataclass(frozen=True)
class MotionSettings:
    """A batch of settings for a motion. All broadcast to [batch, KEY_FRAMES, GRID, GRID]."""

    mask: Tensor
    aspect: Tensor
    size: Tensor  # how far a repeating motion swings
    travel: Tensor  # how far a one-way motion gets: further when faster
    phase: Tensor  # of a repeating motion, in radians, from 0 at the first frame

    def mean_over_subject(self, values: Tensor) -> Tensor:
        total = self.mask.sum((-1, -2), keepdim=True).clamp(min=1e-3)
        return (self.mask * values).sum((-1, -2), keepdim=True) / total

    def turn(self, angle: Tensor, x: Tensor = X, y: Tensor = Y) -> tuple[Tensor, Tensor]:
        """Turns the scene anticlockwise, less in a long picture, whose ends would swing out."""
        angle = angle / torch.maximum(self.aspect, 1 / self.aspect)
        shrink = angle.cos() - 1
        return (
            shrink * x - angle.sin() * y / self.aspect,
            shrink * y + angle.sin() * x * self.aspect,
        )


Offsets = tuple[Tensor, Tensor]
STILL = torch.zeros(())


def _zoom(t: MotionSettings, progress: Tensor) -> Offsets:
    closer = -0.14 * t.travel * progress
    aim_x, aim_y = (0.6 * t.mean_over_subject(axis) for axis in (X, Y))
    return closer * (X - aim_x), closer * (Y - aim_y)


def _slide(t: MotionSettings) -> Tensor:
    # Centred in time, which halves the margin that the crop must hide.
    return 0.17 * t.travel * (TIME - 0.5)


def _dolly_zoom(t: MotionSettings) -> Offsets:
    closer = -0.11 * t.travel * TIME * (1 - t.mask)
    return closer * (X - t.mean_over_subject(X)), closer * (Y - t.mean_over_subject(Y))


def _shake(t: MotionSettings) -> Offsets:
    def jitter(rates: tuple[float, float]) -> Tensor:
        first, second = (_uniform(0.5, 1.3, len(t.size)) for _ in rates)
        waves = first * (rates[0] * t.phase).sin() - second * (rates[1] * t.phase + 1).sin()
        return 0.017 * t.size * waves

    return jitter((1.6, 0.7)), jitter((1.1, 1.75))


def _breathe(t: MotionSettings) -> Offsets:
    swell = -0.075 * t.size * (1 - t.phase.cos()) / 2 * t.mask
    return swell * (X - t.mean_over_subject(X)), swell * (Y - t.mean_over_subject(Y))


def _sway(t: MotionSettings) -> Offsets:
    base = t.mean_over_subject(Y) + 0.6
    lean = 0.05 * t.size * t.phase.sin() * t.mask
    x, y = t.turn(lean, X - t.mean_over_subject(X), Y - base)
    wide = t.aspect.clamp(min=1).sqrt()
    return x * wide, y / wide


def _ripple(t: MotionSettings) -> Offsets:
    start = _uniform(-0.7, 0.7, len(t.size))
    height = 0.02 * t.size * (1 - 0.5 * t.mask)
    return (
        height * (7.5 * Y + 1.5 * X - t.phase + start).sin(),
        0.7 * height * (6 * X + 3 * Y - t.phase + start).cos(),
    )


def _swirl(t: MotionSettings) -> Offsets:
    return t.turn(0.42 * t.travel * TIME * (1 - X**2 - Y**2).clamp(min=0) ** 2)


OFFSETS: dict[str, Callable[[MotionSettings], Offsets]] = {
    "zoom_in": lambda t: _zoom(t, TIME),
    "zoom_out": lambda t: _zoom(t, 1 - TIME),
    "pan_left": lambda t: (-_slide(t), STILL),
    "pan_right": lambda t: (_slide(t), STILL),
    "tilt_up": lambda t: (STILL, -_slide(t)),
    "tilt_down": lambda t: (STILL, _slide(t)),
    "roll_clockwise": lambda t: t.turn(_slide(t)),
    "roll_anticlockwise": lambda t: t.turn(-_slide(t)),
    "parallax": lambda t: (_slide(t) * (0.8 * t.mask - 0.45), STILL),
    "dolly_zoom": _dolly_zoom,
    "shake": _shake,
    "breathe": _breathe,
    "sway": _sway,
    "bounce": lambda t: (STILL, 0.05 * t.size * (1 - t.phase.cos()) / 2 * t.mask),
    "ripple": _ripple,
    "drift_left": lambda t: (0.7 * _slide(t) * (1 - t.mask), STILL),
    "drift_right": lambda t: (-0.7 * _slide(t) * (1 - t.mask), STILL),
    "swirl": _swirl,
}


def generate(motion: Tensor, speed: Tensor, strength: Tensor, layouts: Tensor) -> Tensor:
    """A field for each layout. The labels index MOTIONS, SPEEDS and STRENGTHS."""
    count = len(motion)
    size = torch.tensor([0.55, 1.0, 1.5])[strength].view(-1, 1, 1, 1) * _uniform(0.8, 1.2, count)
    pace = torch.tensor([0.7, 1.0, 1.45])[speed].view(-1, 1, 1, 1)
    cycles = torch.tensor([0.9, 1.5, 2.3])[speed].view(-1, 1, 1, 1) * _uniform(0.96, 1.04, count)
    settings = (
        layouts[:, :1],
        layouts[:, 1:, :1, :1].exp(),
        size,
        (size * pace).clamp(max=2),
        2 * math.pi * cycles * TIME,
    )
    fields = torch.empty(count, KEY_FRAMES, 2, GRID, GRID)
    for index, move in enumerate(OFFSETS[name] for name in MOTIONS):
        chosen = motion == index
        if chosen.any():
            offsets = move(MotionSettings(*(setting[chosen] for setting in settings)))
            for axis, offset in enumerate(offsets):
                fields[chosen, :, axis] = offset.expand(int(chosen.sum()), KEY_FRAMES, GRID, GRID)
    return fields / UNIT


def random_layouts(count: int) -> Tensor:
    """Half are one to three ellipses, and half ragged shapes, as skylines and crowds give."""
    centre = torch.randn(count, 1, 2, 1, 1) * 0.25 + torch.randn(count, 3, 2, 1, 1) * 0.3
    radius = torch.empty(count, 1, 1, 1, 1).uniform_(0.2, 0.8)
    radius = radius * torch.empty(count, 3, 2, 1, 1).uniform_(0.55, 1.45)
    inside = ((nodes() - centre) / radius).square().sum(2) < 1
    inside[:, 1:] &= torch.rand(count, 2, 1, 1) < 0.6
    hills = interpolate(torch.randn(count, 1, 4, 4), size=GRID, mode="bicubic")[:, 0]
    hills += torch.rand(count, 1, 1) * 2 * (Y - X**2)
    ragged = hills > hills.mean((1, 2), keepdim=True) + 0.3
    subject = torch.where(torch.rand(count, 1, 1) < 0.5, inside.any(1), ragged)
    aspect = (torch.randn(count) * 0.5 + 0.1).exp()
    return layout(feather(subject.float()), aspect)
