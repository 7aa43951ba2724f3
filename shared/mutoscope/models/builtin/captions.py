"""`captions.safetensors`: the motions that were learned from clips, and the words for each."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mutoscope.models.builtin.reader import Tokens
from mutoscope.models.builtin.weights import read_tensors, weights_path, write_tensors

PART = "captions"


class Captions(NamedTuple):
    texts: list[str]
    meanings: Tensor  # [captions, width]
    contexts: Tensor  # [captions, tokens, width]: what the denoiser gets in place of the reader's

    @classmethod
    def read(cls, folder: Path) -> "Captions | None":
        if not (path := weights_path(folder, PART)).exists():
            return None
        tensors, facts = read_tensors(path)
        return cls(msgspec.json.decode(facts["texts"]), tensors["meanings"], tensors["contexts"])

    def write(self, folder: Path) -> None:
        tensors = {"meanings": self.meanings, "contexts": self.contexts}
        write_tensors(
            weights_path(folder, PART), tensors, texts=msgspec.json.encode(self.texts).decode()
        )

    def nearest(self, tokens: Tokens) -> list[tuple[float, int]]:
        """For each prompt, its likeness to the nearest caption, and which that is."""
        likeness, index = (self.meanings @ meanings(tokens).cpu().T).max(0)
        return list(zip(likeness.tolist(), index.tolist(), strict=True))


def meanings(tokens: Tokens) -> Tensor:
    """The text encoder's own sentence embeddings."""
    return normalize(
        torch.einsum("blw,bl->bw", tokens.features[:, :, 1].float(), tokens.present.float())
    )
