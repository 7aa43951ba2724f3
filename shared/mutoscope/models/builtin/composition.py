"""From the sampled fields to layers: which part of each motion is the subject's, and when."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from mutoscope.media.flow import Floats, Flow, spline
from mutoscope.media.layers import Layer, outline, separate
from mutoscope.media.warp import fit_source

MOST_UNEXPLAINED = 0.3  # of a field, by two rigid layers
LEAST_DIFFERENCE = 0.4  # between those layers, of the larger one's motion
STILL = 0.25  # a layer that moves less than this share of the other's is noise
LOOP_REACH = 0.6  # out and back in one clip, so all of a motion would be too quick

Kind = Literal["clear", "fills", "none"]


class Subject(NamedTuple):
    """`mask` is what the denoiser saw, and `guess` is positive where the subject seems to be.

    A subject that `fills` the frame has no clear edge. With `none`, the picture is all one thing.
    """

    kind: Kind
    mask: Floats
    guess: Floats


def compose_layers(
    picture: Image.Image,
    subject: Subject,
    acts: list[list[Floats]],
    size: tuple[int, int],
    frames: int,
    loop: bool,
) -> list[Layer]:
    fields = [(number, field) for number, act in enumerate(acts) for field in act]
    splits = [split(field, subject.mask) for _, field in fields]
    shape = outline(picture, subject.guess) if subject.kind == "clear" and any(splits) else None
    clock = np.linspace(0, 1, frames)
    if loop:
        reach = LOOP_REACH if len(acts) == 1 else 1
        clock = reach * (1 - np.cos(2 * np.pi * np.arange(frames) / frames)) / 2
    moves = np.zeros((2, frames, *fields[0][1].shape[1:]), np.float32)
    for (number, field), parts in zip(fields, splits, strict=True):
        if parts and shape is None:
            field, parts = _as_one(field, *parts, subject.kind), None
        times = (clock * len(acts) - number).clip(0, 1)
        for move, keys in zip(moves, parts or (field, field), strict=True):
            move += np.tensordot(spline(2 * times - 1, len(keys)), keys, 1)
    flows = [Flow(move, frames) for move in moves[: 1 if shape is None else 2]]
    flows[0].crop = flows[-1].crop = min(flow.crop for flow in flows)
    source = fit_source(picture, flows[0], *size)
    return [Layer(source, flows[0])] if shape is None else separate(source, shape, *flows)


def split(field: Floats, mask: Floats) -> tuple[Floats, Floats] | None:
    """The background's motion and the subject's, each affine, if the field is a blend of two."""
    line = np.linspace(-1, 1, len(mask), dtype=np.float32)
    planes = np.stack([np.ones_like(mask), *np.meshgrid(line, line)]).reshape(3, -1)
    inside, values = mask.ravel(), field.reshape(-1, mask.size)
    basis = np.concatenate([planes * (1 - inside), planes * inside])
    ridge = 1e-2 * np.eye(6, dtype=np.float32)
    weights = np.linalg.solve(basis @ basis.T + ridge, basis @ values.T).T
    back, front = weights[:, :3] @ planes, weights[:, 3:] @ planes

    def size(moves: Floats, where: Floats) -> float:
        return float(np.sqrt((moves**2 * where).sum() / (where.sum() + 1e-6)))

    back_size, front_size = size(back, 1 - inside), size(front, inside)
    is_blend = np.linalg.norm(values - weights @ basis) < MOST_UNEXPLAINED * np.linalg.norm(values)
    difference = size(front - back, inside * (1 - inside))
    if not is_blend or difference < LEAST_DIFFERENCE * max(back_size, front_size):
        return None
    back, front = back * (back_size > STILL * front_size), front * (front_size > STILL * back_size)
    return back.reshape(field.shape), front.reshape(field.shape)


def _as_one(field: Floats, back: Floats, front: Floats, kind: Kind) -> Floats:
    """With no subject to cut out, the whole picture is the subject, or else the background.

    Where it is a close-up, a motion of its surroundings can only be the model's own soft blend.
    """
    if not back.any():
        return front
    return field if kind == "fills" else back
