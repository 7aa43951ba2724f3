"""Lets the ladder run on a machine that cannot fetch the encoders."""

import torch
from transformers import BertConfig, BertModel, BertTokenizer, Dinov2Config, Dinov2Model

from mutoscope import MutoscopeError
from mutoscope.models.builtin import pretrained


def use_random_encoders_if_offline() -> str:
    """Returns a note for the reader, if there is cause for one."""
    try:
        for name in pretrained.FILES:
            pretrained.fetch(name)
    except MutoscopeError:
        pretrained.load_encoder, pretrained.load_tokenizer = _random_encoder, _blank_tokenizer
        return "The encoders are not cached, so these times are of random ones of the same shape."
    return ""


def _random_encoder(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    if name == pretrained.TEXT_ENCODER:
        shape = {"num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        encoder = BertModel(BertConfig(hidden_size=384, **shape))
    else:
        encoder = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518))
    return encoder.eval().requires_grad_(False)


def _blank_tokenizer() -> BertTokenizer:
    return BertTokenizer({word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]"])})
