"""Turns a few coarse key frames of displacement into where each pixel reads the picture.

The picture runs from -1 to 1 on both axes. Displacements sit on a grid from edge to edge.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

MIN_AREA = 0.2  # how far a patch may shrink as it is read; at 0 the picture would fold
CHECK_POINTS = np.linspace(-1, 1, 46, dtype=np.float32)
EDGE = 0.998  # what lies between the check points must stay inside too


@lru_cache
def _bends(knots: int) -> NDArray[np.float64]:
    """Maps values at evenly spaced knots to a natural cubic spline's second derivatives."""
    inner = knots - 2
    system = 4 * np.eye(inner) + np.eye(inner, k=1) + np.eye(inner, k=-1)
    solved = np.linalg.solve(system, 6 * np.diff(np.eye(knots), 2, axis=0))
    return np.pad(solved, ((1, 1), (0, 0)))


def spline(points: NDArray[np.floating], knots: int) -> Floats:
    """The matrix that interpolates knots at `points`. It keeps straight lines straight."""
    position = (points.astype(np.float64) + 1) / 2 * (knots - 1)
    left = position.astype(int).clip(0, knots - 2)
    after = (position - left)[:, None]
    weights = np.zeros((len(points), knots))
    for knot, share in ((left, 1 - after), (left + 1, after)):
        weights += share * np.eye(knots)[knot] + (share**3 - share) / 6 * _bends(knots)[knot]
    return weights.astype(np.float32)


def pixel_centres(count: int) -> Floats:
    return ((np.arange(count) + 0.5) / count * 2 - 1).astype(np.float32)


class Flow:
    """A clip's motion, made safe: nothing folds, and no frame reads beyond the picture.

    `positions` is [frames, 2, grid, grid]: the (x, y) that each node reads. `crop` is the share of
    the picture's width and height that the clip shows, fixed and centred. `damping` is 1 unless
    the motion had to be weakened.
    """

    def __init__(self, displacement: Floats, frames: int) -> None:
        keys, _, self.grid, _ = displacement.shape
        moves = displacement
        if keys != frames:
            moves = np.tensordot(spline(np.linspace(-1, 1, frames), keys), displacement, 1)
        line = np.linspace(-1, 1, self.grid, dtype=np.float32)
        for self.damping in 0.8 ** np.arange(40):
            self.positions = np.stack(np.meshgrid(line, line)) + np.float32(self.damping) * moves
            if self.least_area() >= MIN_AREA and self._fits(0.5):
                break
        else:
            raise ValueError("the displacement is not a usable motion")
        self.crop, too_wide = 0.5, 1.0
        for _ in range(10):
            middle = (self.crop + too_wide) / 2
            self.crop, too_wide = (middle, too_wide) if self._fits(middle) else (self.crop, middle)

    def axis(self, points: Floats) -> Floats:
        """The matrix from nodes to points of the cropped video, along one axis."""
        return spline(points * self.crop, self.grid)

    def least_area(self, points: Floats = CHECK_POINTS) -> float:
        """The smallest determinant of the map's Jacobian."""
        weights = spline(points, self.grid)
        slopes = np.diff(weights, axis=0) / (points[1] - points[0])
        by_x = weights[:-1] @ self.positions @ slopes.T
        by_y = slopes @ self.positions @ weights[:-1].T
        return float((by_x[:, 0] * by_y[:, 1] - by_x[:, 1] * by_y[:, 0]).min())

    def _fits(self, crop: float) -> bool:
        # Nothing folds, so the edges of a frame read further out than any of its inside.
        weights = spline(CHECK_POINTS * crop, self.grid)
        edges = weights[[0, -1]]
        sides = (edges @ self.positions @ weights.T, weights @ (self.positions @ edges.T))
        return all(np.abs(side).max() <= EDGE for side in sides)
