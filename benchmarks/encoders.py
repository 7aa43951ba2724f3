"""Lets the ladder run on a machine that cannot fetch the encoders."""

import tempfile
from functools import cache
from pathlib import Path

import torch
from transformers import BertConfig, BertModel, BertTokenizer, Dinov2Config, Dinov2Model

from mutoscope import MutoscopeError
from mutoscope.models.builtin import encoders
from mutoscope.models.builtin.model import SHIPPED, BuiltinModel


class OfflineModel(BuiltinModel):
    """For a worker's `--model`."""

    def __init__(self) -> None:
        super().__init__(SHIPPED)

    def load(self, device: str | None) -> None:
        use_random_encoders_if_offline()
        super().load(device)


@cache
def use_random_encoders_if_offline() -> str:
    """Returns a note for the reader, if there is cause for one."""
    try:
        for name in encoders.FILES:
            encoders.fetch(name)
    except MutoscopeError:
        encoders.fetch = lambda name: Path(_saved(name).name)
        return "The encoders are not cached, so these times are of random ones of the same shape."
    return ""


@cache
def _saved(name: str) -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory()
    torch.manual_seed(0)
    if name == encoders.TEXT_ENCODER:
        shape = {"num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        encoder = BertModel(BertConfig(hidden_size=384, **shape))
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
        BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder.name)
    else:
        encoder = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518))
    encoder.save_pretrained(folder.name)
    return folder
