"""Names the motion in a clip from its pixels alone, by optical flow."""

from collections.abc import Iterable

import cv2
import numpy as np
import torch
from av import VideoFrame
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, normalize

from mutoscope.media.optical_flow import flows_back
from mutoscope.models.builtin.field import KEY_FRAMES
from mutoscope.models.builtin.prompt.words import MOTIONS
from mutoscope.tools.training.motions import SPEEDS, generate

CELLS = 12
DRAWS = 4  # of each motion at each speed, as some have a random phase
USUAL_CROP = 0.9
MIN_LIKENESS = 0.7  # a cosine
MIN_TRAVEL = 0.002  # in halves of the picture: less is a still
NO_MOTION = "none"
SUBJECT_MOTIONS = ("breathe", "sway", "bounce")


class ClipFlow:
    """The flow from each of a clip's KEY_FRAMES frames back to its first, on a coarse grid."""

    def __init__(self, frames: Iterable[VideoFrame]) -> None:
        first, *others = (frame.to_ndarray(format="gray").copy() for frame in frames)
        flows = np.stack(list(flows_back([first, *others], CELLS)))
        self.flow = torch.from_numpy(flows).movedim(-1, 1)  # [KEY_FRAMES - 1, 2, CELLS, CELLS]
        # Flow means little where the picture is flat.
        detail = _coarse(np.hypot(*np.gradient(first.astype(np.float32))))
        self._trust = (detail / detail.mean()).clamp(max=1)

    @property
    def travel(self) -> float:
        """How far a point moves over the whole clip, back and forth included, on average."""
        steps = self.flow.diff(dim=0, prepend=torch.zeros_like(self.flow[:1]))
        return float((steps.norm(dim=1).sum(0) * self._trust).mean())

    def motion(self, layout: Tensor, moved: Tensor | None = None) -> str:
        """The known motion that the flow is most like, for a picture with this layout.

        `moved` is the mask of what was rendered as the subject, where that is another.
        """
        kinds = torch.cartesian_prod(*map(torch.arange, (len(MOTIONS), len(SPEEDS), DRAWS)))
        layouts = layout.repeat(len(kinds), 1, 1, 1)
        if moved is not None:
            # Where the subject is the whole frame, only its own motions differ from a camera's.
            names = SUBJECT_MOTIONS if moved.min() == 1 else MOTIONS
            wanted = torch.tensor([name in names for name in MOTIONS])
            layouts[wanted[kinds[:, 0]], 0] = moved
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            normal = torch.ones(len(kinds), dtype=torch.long)
            fields = generate(kinds[:, 0], kinds[:, 1], normal, layouts)
        moves = (fields[:, 1:] - fields[:, :1]).flatten(0, 2)[None]
        cells = affine_grid(USUAL_CROP * torch.eye(2, 3)[None], [1, 1, CELLS, CELLS], False)
        known = grid_sample(moves, cells, align_corners=True)
        known = known.view(len(kinds), KEY_FRAMES - 1, 2, CELLS, CELLS) * self._trust
        seen = normalize((self.flow * self._trust).flatten(), dim=0)
        likeness, best = (normalize(known.flatten(1)) @ seen).max(0)
        if likeness < MIN_LIKENESS or self.travel < MIN_TRAVEL:
            return NO_MOTION
        return MOTIONS[int(kinds[best, 0])]


def _coarse(values: cv2.typing.MatLike) -> Tensor:
    return torch.from_numpy(cv2.resize(values, (CELLS, CELLS), interpolation=cv2.INTER_AREA))
