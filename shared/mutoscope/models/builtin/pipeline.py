"""The networks of the built-in model on one device: read the prompt, see the picture, sample."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from PIL import Image
from torch import Tensor

from mutoscope.diffusion.acceleration import autocast, choose_device, compiled, faster_dtype
from mutoscope.diffusion.guidance import Network
from mutoscope.diffusion.solver import trajectory
from mutoscope.media.flow import Floats
from mutoscope.models.builtin import pretrained, subject
from mutoscope.models.builtin.field import GRID, UNIT, layout
from mutoscope.models.builtin.reader import CHOICES, Reader, encode_prompts
from mutoscope.models.builtin.sampling import STUDENT, TEACHER, Recipe, seeded_noise
from mutoscope.models.builtin.speller import Speller
from mutoscope.models.builtin.unet import CONTEXT_WIDTH, MotionUNet
from mutoscope.models.builtin.weights import load_weights, read_tensors, weights_path

MIN_CONFIDENCE = 0.7  # chosen on the validation prompts


class Pipeline:
    """With `dtype` None, each stage takes whichever precision measures faster on the device."""

    def __init__(
        self,
        folder: Path,
        device: str | None = None,
        dtype: torch.dtype | None = None,
        compile: bool = False,
    ) -> None:
        self.device = choose_device(device)
        self.reader = load_weights(Reader(), folder, "reader").to(self.device)
        self.teacher: Network = load_weights(MotionUNet(), folder, "teacher").to(self.device)
        self.student: Network = self.teacher
        self.is_distilled = weights_path(folder, "student").exists()
        if self.is_distilled:
            self.student = load_weights(MotionUNet(), folder, "student").to(self.device)
        self.tokenizer = pretrained.load_tokenizer()
        vocabulary = read_tensors(weights_path(folder, "reader"))[1]["vocabulary"]
        self._speller = Speller(vocabulary.split(), self.tokenizer.get_vocab())
        self.text_encoder = pretrained.load_encoder(pretrained.TEXT_ENCODER).to(self.device)
        self.picture_encoder = pretrained.load_encoder(pretrained.PICTURE_ENCODER).to(self.device)
        subject.fix_resolution(self.picture_encoder)

        self.dtypes = {
            stage: dtype or faster_dtype(stage, self.device, trial)
            for stage, trial in self._trials().items()
        }
        self.text_encoder.to(self.dtypes["text"])
        self.picture_encoder.to(self.dtypes["picture"])
        self._features: Callable[..., Tensor] = partial(
            subject.patch_features, self.picture_encoder
        )
        if compile:
            self.compile()

    def compile(self) -> None:
        """Every input has one fixed shape, so each component compiles once, on its first call."""
        if self.device.type == "cuda":  # on a CPU it is all matrix products, and gains nothing
            self._features = compiled(self._features, self.device)
        if self.is_distilled:
            self.student = compiled(self.student, self.device)
        else:
            self.teacher = compiled(self.teacher, self.device)

    @torch.inference_mode()
    def read(self, prompt: str) -> tuple[Tensor, bool]:
        """The prompt's context, and whether it asks for a motion that the model knows."""
        prompt = self._speller.mend(prompt)
        text = self.reader(encode_prompts(self.tokenizer, self.text_encoder, [prompt]))
        return text, bool(prompt.strip() and self.reader.confidence(text) >= MIN_CONFIDENCE)

    @torch.inference_mode()
    def see(self, picture: Image.Image) -> Tensor:
        pixels = subject.to_pixels(picture)
        mask = subject.subject_mask(self._features(pixels.to(self.device)).cpu(), pixels)
        return layout(mask, torch.tensor([picture.width / picture.height])).to(self.device)

    def recipe(self, params: msgspec.Struct) -> Recipe:
        given = {k: v for k, v in msgspec.structs.asdict(params).items() if v is not None}
        return STUDENT if self.is_distilled and not given else dataclasses.replace(TEACHER, **given)

    @torch.inference_mode()
    def sample(
        self,
        layout: Tensor,
        text: Tensor,
        seed: int,
        recipe: Recipe,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> Floats:
        """The key frames of displacement, in halves of the picture's sides."""
        network = self.student if recipe.distilled else self.teacher
        denoise = recipe.denoiser(network, layout, text)
        field, logsnrs = seeded_noise(seed).to(self.device), recipe.logsnrs(self.device)
        with autocast(self.device, self.dtypes["sample"]):
            for done, state in enumerate(trajectory(denoise, field, logsnrs, recipe.order), 1):
                field = state
                progress(done / recipe.steps)
        return (field[0] * UNIT).cpu().numpy()

    def _trials(self) -> dict[str, Callable[[torch.dtype], Callable[[], object]]]:
        """For each stage, what `faster_dtype` should time."""

        def cast(encoder: Any, dtype: torch.dtype) -> Any:
            return copy.deepcopy(encoder).to(dtype)

        def text(dtype: torch.dtype) -> Callable[[], object]:
            encoder = cast(self.text_encoder, dtype)
            return lambda: encode_prompts(self.tokenizer, encoder, ["a slow zoom in on the cat"])

        def picture(dtype: torch.dtype) -> Callable[[], object]:
            encoder = cast(self.picture_encoder, dtype)
            blank = subject.to_pixels(Image.new("RGB", (64, 64))).to(self.device)
            return lambda: subject.patch_features(encoder, blank)

        def sample(dtype: torch.dtype) -> Callable[[], object]:
            inputs = [seeded_noise(0), torch.zeros(1), torch.zeros(1, 2, GRID, GRID)]
            inputs = [
                x.to(self.device) for x in (*inputs, torch.zeros(1, len(CHOICES), CONTEXT_WIDTH))
            ]
            call: Callable[..., Tensor] = autocast(self.device, dtype)(self.teacher)
            return lambda: call(*inputs)

        return {"text": text, "picture": picture, "sample": sample}
