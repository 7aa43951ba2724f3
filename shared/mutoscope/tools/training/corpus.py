"""Training prompts, passed once through the frozen text encoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from mutoscope.models.builtin.encoders import TEXT_ENCODER, load_encoder, load_tokenizer
from mutoscope.models.builtin.prompt.words import MOTIONS
from mutoscope.models.builtin.reader import Reader, Tokens, encode_prompts
from mutoscope.tools.training.loop import Run
from mutoscope.tools.training.motions import SPEEDS, STRENGTHS
from mutoscope.tools.training.prompts import LABELS, PromptWriter

BATCH = 32


class Batch(NamedTuple):
    tokens: Tokens
    labels: Tensor  # [batch, 3]: motion, speed, strength


def encode_corpus(run: Run, count: int, seed: int) -> list[Batch]:
    """Batches of prompts of like length, so that little of the work is padding."""
    tokenizer, encoder = load_tokenizer(), load_encoder(TEXT_ENCODER).to(run.device)
    prompts = sorted(PromptWriter(seed).write(count), key=lambda p: len(tokenizer.tokenize(p.text)))
    batches = []
    for start in range(0, count, BATCH):
        chosen = prompts[start : start + BATCH]
        tokens = encode_prompts(tokenizer, encoder, [prompt.text for prompt in chosen])
        labels = [
            (LABELS.index(p.motion), SPEEDS.index(p.speed), STRENGTHS.index(p.strength))
            for p in chosen
        ]
        compact = tokens._replace(features=tokens.features.bfloat16())
        batches.append(Batch(compact, torch.tensor(labels, device=run.device)))
        run.report("prompts", start + len(chosen), count, "")
    return batches


@torch.no_grad()
def read_corpus(run: Run, reader: Reader, count: int) -> tuple[Tensor, Tensor]:
    """Contexts and labels of performable prompts, other than those that the reader learned from."""
    batches = encode_corpus(run, count, run.seed + 1)
    contexts = torch.cat([reader(batch.tokens) for batch in batches])
    labels = torch.cat([batch.labels for batch in batches])
    performable = labels[:, 0] < len(MOTIONS)
    return contexts[performable], labels[performable].cpu()
