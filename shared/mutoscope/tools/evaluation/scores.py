"""What `mutoscope model evaluate` measures."""

import tomllib
from collections import defaultdict
from itertools import groupby, islice
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import cv2
import torch
from msgspec import Struct
from PIL import Image

from mutoscope.diffusion.distillation import relative_l2
from mutoscope.media.layers import Layer
from mutoscope.media.picture import check_header, read_picture
from mutoscope.media.warp import warp
from mutoscope.models.builtin.field import GRID, KEY_FRAMES
from mutoscope.models.builtin.model import EXAMPLE_PHOTOS, BuiltinModel, BuiltinParams
from mutoscope.models.builtin.sampling import REFERENCE, STUDENT, TEACHER, UNDISTILLED
from mutoscope.models.interface import Task
from mutoscope.models.reporter import Reporter
from mutoscope.protocol.geometry import Framing, Geometry, Sides
from mutoscope.tools.evaluation.background_motion import background_px
from mutoscope.tools.evaluation.judge import SUBJECT_MOTIONS, ClipFlow
from mutoscope.tools.training.loop import Report
from mutoscope.tools.training.prompts import UNSUPPORTED, Prompt, fixed_prompts

MIXED, PLAIN = Path(__file__).parent / "mixed", "plain"
SIZE = 192
DISTANCE_STRIDE = 4  # every fourth prompt is also sampled in the three slower ways
PLAIN_PROMPTS = (
    "zoom in", "zoom out", "pan left", "pan right", "tilt up", "tilt down", "roll clockwise",
    "roll anticlockwise", "parallax", "dolly zoom", "shake the camera", "breathe", "sway",
    "bounce", "ripple", "the background drifts left", "the background drifts right", "swirl",
)  # fmt: skip
MANNERS = {"speed": ("slowly", "quickly"), "strength": ("subtly", "strongly")}


class Effect(Struct):
    """What a pair of words does to the distance that the picture travels."""

    median_ratio: float
    ordered: float  # the share of motions where the plain prompt lies between the two


class Scores(Struct):
    """Shares run from 0 to 1. Distances are relative L2 from the teacher at 32 steps of 3."""

    prompts: str
    supported: int
    right: float
    warned: float
    silently_wrong: float
    by_motion: dict[str, float]
    unsupported: int
    unsupported_warned: float
    effects: dict[str, Effect]
    distances: dict[str, float]
    least_area: float
    least_crop: float
    weakened: int
    background_px: float | None
    mixed_warned: dict[str, tuple[int, int]]  # for each kind: how many were warned, of how many

    def summary(self) -> list[tuple[str, str]]:
        lines = [
            (f"right motion, of {self.supported} {self.prompts} prompts", f"{self.right:.1%}"),
            ("  warned, which counts as wrong", f"{self.warned:.1%}"),
            ("  wrong, with no warning", f"{self.silently_wrong:.1%}"),
            (
                f"warned, of {self.unsupported} that it cannot perform",
                f"{self.unsupported_warned:.1%}",
            ),
        ]
        for kind, (warned, count) in self.mixed_warned.items():
            verdict = "falsely warned" if kind == PLAIN else "warned"
            lines.append((f"mixed prompts {verdict}: {kind}", f"{warned} of {count}"))
        for name, effect in self.effects.items():
            result = f"{effect.median_ratio:.2f} x the travel, in order for {effect.ordered:.0%}"
            lines.append((" against ".join(reversed(MANNERS[name])), result))
        for name, distance in self.distances.items():
            lines.append((f"distance from the 32 x 3 teacher: {name}", f"{distance:.3f}"))
        behind = "no layers" if self.background_px is None else f"{self.background_px:.2f} px"
        return [
            *lines,
            ("least area of a patch (0 would be a fold)", f"{self.least_area:.2f}"),
            ("least share of a side that the crop keeps", f"{self.least_crop:.2f}"),
            ("clips weakened to avoid a fold", str(self.weakened)),
            ("most that the background moves behind a moving subject", behind),
        ]


class Sample(NamedTuple):
    warned: bool
    layers: list[Layer]
    clip_flow: ClipFlow
    layout: torch.Tensor
    is_whole: bool

    def motion(self) -> str:
        moved = torch.ones(GRID, GRID) if self.is_whole else None
        if (matte := self.layers[-1].matte) is not None:
            moved = torch.from_numpy(cv2.resize(matte, (GRID, GRID), interpolation=cv2.INTER_AREA))
        return self.clip_flow.motion(self.layout, moved)


def _read(file: bytes, size: int) -> tuple[Image.Image, Sides]:
    sides = Geometry().choose(check_header(file), Framing(size))[:2]
    return read_picture(file, lambda *_: sides), sides


class Evaluator:
    """Renders prompts as the worker would, on the example photos in turn."""

    def __init__(self, model: BuiltinModel) -> None:
        self._model = model
        self._files = [photo.read_bytes() for photo in sorted(EXAMPLE_PHOTOS.glob("*.jpg"))]
        self._photos = [_read(file, SIZE) for file in self._files]
        self._seen = [model.pipeline.encode_picture(picture) for picture, _ in self._photos]

    def render(self, prompt: str, number: int) -> Sample:
        picture, size = self._photos[number % len(self._photos)]
        reporter, seen = Reporter(), self._seen[number % len(self._seen)]
        task = Task(picture, prompt, number, *size, KEY_FRAMES, BuiltinParams())
        layers = self._model.move(task, reporter, seen)
        clip_flow, is_whole = ClipFlow(warp(layers, *size)), seen[1].kind != "clear"
        return Sample(bool(reporter.warnings), layers, clip_flow, seen[0].cpu(), is_whole)

    def warns(self, prompt: str) -> bool:
        """On a photo with a clear subject, as whether a hold is honoured depends on that."""
        (picture, size), reporter = self._photos[0], Reporter()
        task = Task(picture, prompt, 0, *size, KEY_FRAMES, BuiltinParams())
        self._model.move(task, reporter, self._seen[0])
        return bool(reporter.warnings)

    def background_px(self) -> float | None:
        """At 512 px, in each motion of the subject, on the photos whose subject is cut out."""
        moved = []
        for file, seen in zip(self._files, self._seen, strict=True):
            picture, size = _read(file, 512)
            for prompt in SUBJECT_MOTIONS if seen[1].kind == "clear" else ():
                task = Task(picture, prompt, 0, *size, KEY_FRAMES, BuiltinParams())
                if len(layers := self._model.move(task, Reporter(), seen)) == 1:
                    return None
                moved.append(background_px(layers, *size))
        return max(moved, default=None)

    def distances(self, prompt: str, number: int) -> dict[str, float]:
        pipeline = self._model.pipeline
        recipes = {"teacher_15x3": TEACHER, "undistilled_8x1": UNDISTILLED}
        recipes |= {"student_8x1": STUDENT} if pipeline.is_distilled else {}
        text, _ = pipeline.encode_prompt(prompt)
        reference, *fields = (
            torch.from_numpy(pipeline.sample(self._layout(number), text, number, recipe))[None]
            for recipe in (REFERENCE, *recipes.values())
        )
        return {k: float(relative_l2(v, reference)) for k, v in zip(recipes, fields, strict=True)}

    def effect(self, less: str, more: str, every: int) -> Effect:
        travels = [
            [self.render(f"{prompt} {word}", number).clip_flow.travel for word in (less, "", more)]
            for number, prompt in enumerate(PLAIN_PROMPTS[::every])
        ]
        return Effect(
            median(high / low for low, _, high in travels),
            mean(low < plain < high for low, plain, high in travels),
        )

    def _layout(self, number: int) -> torch.Tensor:
        return self._seen[number % len(self._seen)][0]


def score(model: BuiltinModel, prompt_set: str, limit: int | None, report: Report) -> Scores:
    evaluator = Evaluator(model)
    prompts: list[Prompt] = []
    for _, group in groupby(fixed_prompts(prompt_set), lambda prompt: prompt.motion):
        prompts += islice(group, limit)
    supported = [prompt for prompt in prompts if prompt.motion != UNSUPPORTED]

    samples, right = [], defaultdict(list)
    for number, prompt in enumerate(prompts):
        sample = evaluator.render(prompt.text, number)
        samples.append(
            (prompt.motion != UNSUPPORTED, sample.warned, [layer.flow for layer in sample.layers])
        )
        if prompt.motion != UNSUPPORTED:
            right[prompt.motion].append(sample.motion() == prompt.motion and not sample.warned)
        report("prompts", number + 1, len(prompts), "")

    mixed_warned = {}
    mixed = tomllib.loads((MIXED / f"{prompt_set}.toml").read_text(encoding="utf-8"))
    for kind, texts in mixed.items():
        mixed_warned[kind] = sum(map(evaluator.warns, texts[:limit])), len(texts[:limit])
        report("mixed", len(mixed_warned), len(mixed), "")

    distances, sampled = [], supported[::DISTANCE_STRIDE]
    for number, prompt in enumerate(sampled):
        distances.append(evaluator.distances(prompt.text, number))
        report("distances", number + 1, len(sampled), "")

    effects = {}
    for name, words in MANNERS.items():
        effects[name] = evaluator.effect(*words, every=max(9 // limit, 1) if limit else 1)
        report("words", len(effects), len(MANNERS), "")

    right_share = mean(verdict for verdicts in right.values() for verdict in verdicts)
    warned_share = mean(warned for performable, warned, _ in samples if performable)
    flows = [flow for _, _, each in samples for flow in each]
    return Scores(
        prompts=prompt_set,
        supported=len(supported),
        right=right_share,
        warned=warned_share,
        silently_wrong=max(1 - right_share - warned_share, 0.0),
        by_motion={motion: mean(verdicts) for motion, verdicts in right.items()},
        unsupported=len(prompts) - len(supported),
        unsupported_warned=mean(warned for performable, warned, _ in samples if not performable),
        effects=effects,
        distances={name: mean(each[name] for each in distances) for name in distances[0]},
        least_area=min(flow.least_area() for flow in flows),
        least_crop=min(flow.crop for flow in flows),
        weakened=sum(bool(flow.damping < 1) for flow in flows),
        background_px=evaluator.background_px(),
        mixed_warned=mixed_warned,
    )
