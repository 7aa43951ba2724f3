"""Loads a pipeline from safetensors alone, with its LoRA weights merged in."""

import inspect
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mutoscope.errors import MutoscopeError
from mutoscope.models.diffusers.families import Family
from mutoscope.protocol.setup import Lora

NEEDED = {"image", "num_frames", "callback_on_step_end"}
LORA_DOWN = re.compile(r"(?:unet\.)?(.+)\.(?:lora_A|lora[._]down)\.weight")


def load_pipeline(source: str, family: Family, dtype: torch.dtype) -> Any:
    kind = getattr(diffusers, family.pipeline, None)
    if not isinstance(kind, type) or NEEDED - inspect.signature(kind.__call__).parameters.keys():
        raise MutoscopeError(f"{source} is a {family.pipeline}, which is not image-to-video.")
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    names = [path.name for path in Path(source).glob("*/*.safetensors")]
    try:
        pipeline = kind.from_pretrained(  # type: ignore[attr-defined]
            source,
            dtype={"default": dtype} | dict.fromkeys(family.float32, torch.float32),
            variant="fp16" if names and all(".fp16" in name for name in names) else None,
            use_safetensors=True,
            trust_remote_code=False,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise MutoscopeError(
            f"Cannot load {source}, whose weights must be safetensors: {error}"
        ) from error
    if family.pipeline.startswith("Wan") and not _takes_a_picture(pipeline):
        raise MutoscopeError(f"{source} is a text-to-video model, and takes no picture.")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _takes_a_picture(wan: Any) -> bool:
    channels = (wan.transformer or wan.transformer_2).config.in_channels
    return bool(wan.config.expand_timesteps or channels > wan.vae.config.z_dim)


@torch.no_grad()
def merge_lora(pipeline: Any, lora: Lora) -> None:
    """Into the weights themselves, so that it costs a job nothing."""
    try:
        tensors = load_file(lora.path)
    except (OSError, SafetensorError) as error:
        raise MutoscopeError(f"{lora.path} is no safetensors file: {error}") from error
    try:
        if hasattr(pipeline, "load_lora_weights"):
            pipeline.load_lora_weights(tensors, adapter_name="merged")
            if not pipeline.get_list_adapters():
                raise ValueError("none of its names is one of the model's")
            pipeline.fuse_lora(lora_scale=lora.scale)
            pipeline.unload_lora_weights()
        else:
            _merge_by_name(pipeline.unet, tensors, lora.scale)
    except (ValueError, RuntimeError, KeyError, AttributeError) as error:
        raise MutoscopeError(f"The LoRA {lora.path} does not fit: {error}"[:600]) from error


def _merge_by_name(unet: torch.nn.Module, tensors: dict[str, Tensor], scale: float) -> None:
    """Diffusers has no loader for Stable Video Diffusion's."""
    downs = [found for name in tensors if (found := LORA_DOWN.fullmatch(name))]
    if not downs:
        raise ValueError("it has no lora_A or lora_down weights")
    for found in downs:
        name, layer = found[0], found[1]
        down = tensors[name].float()
        up = tensors[
            re.sub(r"(A|down)\.weight$", lambda m: {"A": "B"}.get(m[1], "up") + ".weight", name)
        ]
        alpha = float(tensors.get(name[: found.end(1)] + ".alpha", len(down)))
        weight = unet.get_parameter(f"{layer}.weight")
        change = (up.float().flatten(1) @ down.flatten(1)).view_as(weight)
        weight.add_(change.to(weight), alpha=scale * alpha / len(down))
