"""The small interface between a worker and a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct
from PIL import Image

from mutoscope.media.video import Frame
from mutoscope.models.reporter import Reporter
from mutoscope.protocol.geometry import Geometry
from mutoscope.protocol.setup import Setup


class Params(Struct, forbid_unknown_fields=True, kw_only=True):
    """The base of a model's parameters. A request's `params` must fit the subclass's fields.

    A field of the type `PIL.Image.Image` is a picture.
    """


@dataclass(frozen=True)
class Task:
    """One job, as a model sees it. `picture` is upright sRGB, in the video's proportions."""

    picture: Image.Image
    prompt: str
    seed: int
    width: int
    height: int
    frames: int
    params: Any
    checkpoint: bytes | None = None
    """What an earlier attempt at this job last gave `reporter.checkpoint`."""


@dataclass(frozen=True)
class Clip:
    """Frames are encoded as they are drawn from `frames`, so a generator saves memory."""

    frames: Iterable[Frame]
    fps: float = 24


class Model:
    """A worker calls every method from one thread, and runs one job at a time."""

    params: type[Params] = Params
    geometry: Geometry = Geometry()
    """The videos that it makes, from which each task gets its shape. `load` may set it."""
    setup: Setup = Setup()
    """The worker's flags, set before `load`. A model follows those that mean something to it."""
    splits: bool = False
    """Whether it shares a job among the ranks of torch.distributed, when there are several."""
    expected_s: float = 1.0
    """About how long a job takes. Routers go by it until they have measured one."""

    version: str | None = None
    """Unless the model sets it, a digest of `weight_files`, `version_facts` and its settings."""
    weight_files: Sequence[str | Path] = ()
    """Files or folders. `load` may set it."""
    version_facts: Any = None
    """Whatever else decides its videos, in JSON's types."""

    def load(self, device: str | None) -> None:
        """`device` is a torch device's name, or None for the best at hand."""

    def warm_up(self) -> None:
        """Does whatever would otherwise slow the first job."""

    def animate(self, task: Task, reporter: Reporter) -> Clip:
        raise NotImplementedError
