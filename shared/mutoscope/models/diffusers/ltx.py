"""What LTX-Video needs beyond diffusers' own code: exact chunks, and a plan for several ranks."""

from typing import Any

import torch
from torch import Tensor, nn

CHUNK_FRAMES = 32


def decode_in_chunks(vae: Any) -> None:
    """Each costly layer takes some frames at a time, so its temporaries are a chunk's.

    The whole decoder sees far both ways in time. Cut into tiles, as diffusers can, it has seams.
    """
    decoder = vae.decoder
    reach = 2 if vae.config.decoder_causal else 1  # of one convolution
    for module in decoder.modules():
        if type(module).__name__ == "LTXVideoResnetBlock3d":
            _chunk(module, 2 * reach, dim=2)
    _chunk(decoder.norm_out, 0, dim=1)
    _chunk(decoder.conv_out, reach, dim=2)


def _chunk(layer: nn.Module, reach: int, dim: int) -> None:
    """A frame of its output depends on `reach` frames to each side, along `dim`."""
    forward = layer.forward

    def in_chunks(x: Tensor, *more: Any, **named: Any) -> Tensor:
        count, out = x.shape[dim], None
        for start in range(0, count, CHUNK_FRAMES):
            end, first = min(start + CHUNK_FRAMES, count), max(start - reach, 0)
            # Some versions add a grain of noise, which must be the same in every frame.
            with torch.random.fork_rng([x.device] if x.is_cuda else [], enabled=end < count):
                y = forward(x.narrow(dim, first, min(end + reach, count) - first), *more, **named)
            if out is None:
                out = y.new_empty(*y.shape[:dim], count, *y.shape[dim + 1 :])
            out.narrow(dim, start, end - start).copy_(y.narrow(dim, start - first, end - start))
        assert out is not None
        return out

    layer.forward = in_chunks


def parallel_plan(transformer: Any) -> dict[str, Any]:
    """Diffusers' is for text-to-video. With a photo, each token has a timestep to be shared out."""
    plan = transformer._cp_plan
    inputs = {
        "hidden_states": plan[""]["hidden_states"],
        "timestep": plan[""]["encoder_attention_mask"],
    }
    return plan | {"": inputs}


def keep_text_whole(transformer: Any) -> None:
    """Every rank has all of the prompt, so attending to it needs no exchange."""
    for block in transformer.transformer_blocks:
        block.attn2.processor._parallel_config = None
