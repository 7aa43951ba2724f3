"""The speed-ups for a loaded pipeline: precision, one projection of the context, compilation."""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from mutoscope.diffusion.acceleration import Compiler, faster_dtype
from mutoscope.diffusion.attention import attend
from mutoscope.diffusion.offloader import blocks_of
from mutoscope.errors import MutoscopeError
from mutoscope.models.diffusers import ltx
from mutoscope.models.diffusers.loader import denoisers
from mutoscope.protocol.setup import Precision


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """It must be known before loading, as float32 may not fit. So one large product is timed."""

    def product(dtype: torch.dtype) -> Callable[[], object]:
        matrix = torch.ones(1280, 1280, dtype=dtype, device=device)
        return lambda: matrix @ matrix

    return (
        faster_dtype("large", device, product) if precision == "auto" else getattr(torch, precision)
    )


class ProjectOnce:
    """Cross-attention for a U-Net that repeats each video's context over frames and places.

    The queries of one video are put in one row, so its context is projected once and never
    expanded. A context of one token gets all the attention whatever the queries are, so they need
    no projecting either.
    """

    videos = 1

    def __call__(
        self, attention: Any, x: Tensor, encoder_hidden_states: Tensor, attention_mask: None = None
    ) -> Tensor:
        context = encoder_hidden_states[:: len(x) // self.videos]  # [videos, tokens, width]
        mixed = attention.to_v(context)
        if context.shape[1] > 1:
            queries = attention.to_q(x.reshape(self.videos, -1, x.shape[-1]))
            mixed = attend(queries, attention.to_k(context), mixed, attention.heads)
        out: Tensor = attention.to_out[0](mixed)
        return out.expand(-1, x.shape[:2].numel() // self.videos, -1).reshape(x.shape)


def project_once(pipeline: Any) -> None:
    """Transformers attend to one copy of their context already, so only SVD's U-Net changes."""
    unet = getattr(pipeline, "unet", None)
    if unet is None or type(unet).__name__ != "UNetSpatioTemporalConditionModel":
        return
    processor = ProjectOnce()
    for name, module in unet.named_modules():
        if name.endswith(".attn2"):
            module.set_processor(processor)
    unet.register_forward_pre_hook(lambda _, inputs: setattr(processor, "videos", len(inputs[0])))


def compile_blocks(pipeline: Any, kinds: tuple[str, ...], compiler: Compiler) -> None:
    """Blocks of one class and width share a graph, so it takes a fraction of the whole's time.

    Without `kinds`, they are the members of the denoisers' lists of layers.
    """
    parts = list(denoisers(pipeline).values())
    if kinds:
        modules = (module for part in (*parts, pipeline.vae) for module in part.modules())
        blocks = [module for module in modules if type(module).__name__ in kinds]
    else:
        blocks = [block for part in parts for block in blocks_of(part)]
    forwards = {kind: compiler(kind.forward) for kind in {type(block) for block in blocks}}
    for block in blocks:
        block.forward = MethodType(forwards[type(block)], block)


def enable_context_parallel(pipeline: Any, ranks: int) -> None:
    """Diffusers' own context parallelism, in the form that takes any length of sequence."""
    from diffusers import ContextParallelConfig

    for part in denoisers(pipeline).values():
        if not getattr(part, "_cp_plan", None):
            raise MutoscopeError(
                f"Diffusers cannot split a {type(part).__name__} over several ranks. Use --ranks 1."
            )
        is_ltx = type(part).__name__ == "LTXVideoTransformer3DModel"
        # It divides by the count of accelerators, which on a CPU is 0.
        with patch("torch.accelerator.device_count", return_value=torch.cuda.device_count() or 1):
            part.enable_parallelism(
                config=ContextParallelConfig(ulysses_degree=ranks, ulysses_anything=True),
                cp_plan=ltx.parallel_plan(part) if is_ltx else None,
            )
        if is_ltx:
            ltx.keep_text_whole(part)
        for name, attention in part.named_modules():
            if name.endswith(".attn1"):
                attention.processor.__class__ = _uncompiled(attention.processor.__class__)


@cache
def _uncompiled(processor: Any) -> type:
    """Its exchanges of uneven sizes cannot be traced. The rest of its block is still compiled."""
    call = torch.compiler.disable(processor.__call__)
    return type(processor.__name__, (processor,), {"__call__": call})
