"""Names the motion in a clip from its pixels alone, by optical flow."""

from collections.abc import Iterable

import cv2
import numpy as np
import torch
from av import VideoFrame
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, normalize

from mutoscope.models.builtin.field import KEY_FRAMES
from mutoscope.models.builtin.training.motions import MOTIONS, SPEEDS, generate

CELLS = 12
DRAWS = 4  # of each motion at each speed, as some have a random phase
USUAL_CROP = 0.9
MIN_LIKENESS = 0.7  # a cosine
MIN_TRAVEL = 0.002  # in halves of the picture: less is a still
NO_MOTION = "none"


class Watched:
    """The flow from each of a clip's KEY_FRAMES frames back to its first, on a coarse grid."""

    def __init__(self, frames: Iterable[VideoFrame]) -> None:
        first, *others = (frame.to_ndarray(format="gray").copy() for frame in frames)
        matcher = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        flow, flows = np.zeros((*first.shape, 2), np.float32), []
        for frame in others:
            flow = np.asarray(matcher.calc(frame, first, flow.copy()))
            flows.append(_coarse(flow) * 2 / torch.tensor(first.shape[::-1]))
        self.flow = torch.stack(flows).movedim(-1, 1)  # [KEY_FRAMES - 1, 2, CELLS, CELLS]
        # Flow means little where the picture is flat.
        detail = _coarse(np.hypot(*np.gradient(first.astype(np.float32))))
        self._trust = (detail / detail.mean()).clamp(max=1)

    @property
    def travel(self) -> float:
        """How far a point moves over the whole clip, back and forth included, on average."""
        steps = self.flow.diff(dim=0, prepend=torch.zeros_like(self.flow[:1]))
        return float((steps.norm(dim=1).sum(0) * self._trust).mean())

    def motion(self, layout: Tensor) -> str:
        """The known motion that the flow is most like, for a picture with this layout."""
        kinds = torch.cartesian_prod(*map(torch.arange, (len(MOTIONS), len(SPEEDS), DRAWS)))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            normal = torch.ones(len(kinds), dtype=torch.long)
            fields = generate(
                kinds[:, 0], kinds[:, 1], normal, layout.expand(len(kinds), -1, -1, -1)
            )
        moves = (fields[:, 1:] - fields[:, :1]).flatten(0, 2)[None]
        cells = affine_grid(USUAL_CROP * torch.eye(2, 3)[None], [1, 1, CELLS, CELLS], False)
        known = grid_sample(moves, cells, align_corners=True)
        known = known.view(len(kinds), KEY_FRAMES - 1, 2, CELLS, CELLS) * self._trust
        seen = normalize((self.flow * self._trust).flatten(), dim=0)
        likeness, best = (normalize(known.flatten(1)) @ seen).max(0)
        if likeness < MIN_LIKENESS or self.travel < MIN_TRAVEL:
            return NO_MOTION
        return list(MOTIONS)[int(kinds[best, 0])]


def _coarse(values: cv2.typing.MatLike) -> Tensor:
    return torch.from_numpy(cv2.resize(values, (CELLS, CELLS), interpolation=cv2.INTER_AREA))
