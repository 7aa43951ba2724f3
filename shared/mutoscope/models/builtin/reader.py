"""Reads a prompt into the few context tokens that the denoiser attends to."""

import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, pad

from mutoscope.models.builtin.unet import CONTEXT_WIDTH

MAX_TOKENS = 128
ENCODER_WIDTH = 384
WIDTH = 128
FRAGMENTS, FRAGMENTS_A_WORD = 8192, 24
CHOICES = (19, 3, 3)  # what each context token is trained to tell: motion or none, speed, strength


class Tokens(NamedTuple):
    """A padded batch of prompts, as the frozen text encoder saw them."""

    features: Tensor  # [batch, length, 2, ENCODER_WIDTH]: before its first layer, after its last
    spelling: Tensor  # [batch, length, FRAGMENTS_A_WORD]
    present: Tensor  # [batch, length]


@lru_cache(maxsize=4096)
def spelling(word: str) -> tuple[int, ...]:
    """Hashed runs of letters. A typo shatters a word's tokens, but leaves most of these alone."""
    marked = f"<{word.lower()}>"
    runs = [marked[i : i + n] for n in (3, 2, 4) for i in range(len(marked) - n + 1)]
    hashed = [1 + zlib.crc32(run.encode()) % (FRAGMENTS - 1) for run in runs]
    return (*hashed, *[0] * FRAGMENTS_A_WORD)[:FRAGMENTS_A_WORD]


@torch.no_grad()
def encode_prompts(tokenizer: Any, encoder: Any, prompts: list[str]) -> Tokens:
    batch = tokenizer(
        prompts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
    )
    spelt = [
        [
            spelling("" if word is None else prompt[slice(*batch.word_to_chars(i, word))])
            for word in batch.word_ids(i)
        ]
        for i, prompt in enumerate(prompts)
    ]
    batch = batch.to(encoder.device)
    layers = encoder(**batch, output_hidden_states=True).hidden_states
    return Tokens(
        torch.stack([layers[0], layers[-1]], dim=2),
        torch.tensor(spelt, dtype=torch.int16, device=encoder.device),
        batch["attention_mask"].bool(),
    )


class Reader(nn.Module):
    """A small transformer over the encoder's tokens, with one learned query for each output."""

    def __init__(self) -> None:
        super().__init__()
        self.from_features = nn.Linear(2 * ENCODER_WIDTH, WIDTH)
        self.from_sentence = nn.Linear(ENCODER_WIDTH, WIDTH)
        self.from_spelling = nn.EmbeddingBag(FRAGMENTS, WIDTH, padding_idx=0)
        nn.init.normal_(self.from_spelling.weight, std=0.1)
        self.neighbours = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.queries = nn.Parameter(torch.randn(len(CHOICES), WIDTH) * 0.5)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 2 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.to_context = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CONTEXT_WIDTH), nn.LayerNorm(CONTEXT_WIDTH)
        )
        self.heads = nn.ModuleList(nn.Linear(CONTEXT_WIDTH, choices) for choices in CHOICES)

    def forward(self, tokens: Tokens) -> Tensor:
        """The context, [batch, len(CHOICES), CONTEXT_WIDTH]."""
        features = layer_norm(tokens.features.float(), (ENCODER_WIDTH,))
        if self.training:
            features = features * _kept(features[:, :1], 0.8) / 0.8
            features = features * _kept(features[:, :1, :, :1], 0.85)
        present = tokens.present[..., None]
        sentence = (features[:, :, 1] * present).sum(1) / present.sum(1)
        x = self.from_features(features.flatten(2))
        x = (x + 3 * self.from_spelling(tokens.spelling.flatten(0, 1).int()).view_as(x)) * present
        x = x + gelu(self.neighbours(x.mT).mT)
        x = torch.cat([self.queries + self.from_sentence(sentence)[:, None], x], dim=1)
        padding = pad(~tokens.present, (len(CHOICES), 0))
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        context: Tensor = self.to_context(x[:, : len(CHOICES)])
        return context

    def motion(self, context: Tensor) -> tuple[float, int]:
        """How likely it is that one prompt asks for the motion that it most resembles, and that."""
        confidence, index = self.heads[0](context[0, 0]).softmax(-1)[:-1].max(-1)
        return float(confidence), int(index)


def _kept(like: Tensor, share: float) -> Tensor:
    return torch.rand_like(like) < share
