"""Loads a pipeline from safetensors alone, with its LoRA weights merged in."""

import inspect
import json
import logging
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mutoscope.errors import MutoscopeError
from mutoscope.models.diffusers.families import Family
from mutoscope.models.diffusers.model_index import download, is_on_hub
from mutoscope.protocol.setup import HUB, Lora

log = logging.getLogger(__name__)

DENOISERS = ("unet", "transformer", "transformer_2")
NEEDED = {"image", "num_frames", "callback_on_step_end"}
LORA_DOWN = re.compile(r"(?:unet\.)?(.+)\.(?:lora_A|lora[._]down)\.weight")


def load_pipeline(source: str, family: Family, dtype: torch.dtype) -> Any:
    kind = getattr(diffusers, family.pipeline, None)
    if not isinstance(kind, type) or NEEDED - inspect.signature(kind.__call__).parameters.keys():
        raise MutoscopeError(f"{source} is a {family.pipeline}, which is not image-to-video.")
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    if is_on_hub(source):
        log.info("Fetching %s from Hugging Face, unless it is cached: tens of GB, once.", source)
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
    if family.pipeline == "LTXImageToVideoPipeline" and _is_later_ltx(pipeline):
        pipeline = diffusers.LTXConditionPipeline(**pipeline.components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _is_later_ltx(ltx: Any) -> bool:
    """From 0.9.5 on, whichever class its folder names."""
    has_later_vae = "LTXVideo095DownBlock3D" in ltx.vae.config.down_block_types
    return has_later_vae and not ltx.scheduler.config.get("use_dynamic_shifting")


def _takes_a_picture(wan: Any) -> bool:
    channels = (wan.transformer or wan.transformer_2).config.in_channels
    return bool(wan.config.expand_timesteps or channels > wan.vae.config.z_dim)


def denoisers(pipeline: Any) -> dict[str, Any]:
    return {name: part for name in DENOISERS if (part := getattr(pipeline, name, None)) is not None}


@torch.no_grad()
def merge_loras(pipeline: Any, loras: tuple[Lora, ...]) -> list[str]:
    """Into the weights themselves, so that they cost a job nothing. Returns their files."""
    parts, merged = denoisers(pipeline), set()
    paths = [_fetched(lora.path) for lora in loras]
    for lora, path in zip(loras, paths, strict=True):
        try:
            with safe_open(path, "pt") as file:
                tensors, metadata = file.get_tensors(), file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise MutoscopeError(f"{lora.path} is no safetensors file: {error}") from error
        for name, own in _by_denoiser(lora, tensors, list(parts)).items():
            try:
                if hasattr(pipeline, "load_lora_into_transformer"):
                    _merge(pipeline, parts[name], own, metadata, lora.scale)
                else:
                    _merge_by_name(parts[name], own, lora.scale)
            except (ValueError, RuntimeError, KeyError, AttributeError) as error:
                raise MutoscopeError(f"The LoRA {lora.path} does not fit: {error}"[:600]) from error
            merged.add(name)
    if merged and (bare := parts.keys() - merged):
        log.warning("No LoRA goes into %s. In a model file, `into` names its place.", min(bare))
    return paths


def _fetched(path: str) -> str:
    found = re.fullmatch(rf"{HUB}([^/]+/[^/]+)/(.+)", path)
    return str(download(found[1], found[2])) if found else path


def _by_denoiser(
    lora: Lora, tensors: dict[str, Tensor], names: list[str]
) -> dict[str, dict[str, Tensor]]:
    """A file's names may say which transformer each of its weights is for. Most files' do not."""
    second = {
        key.replace("transformer_2.", "transformer.", 1): tensors.pop(key)
        for key in list(tensors)
        if key.startswith("transformer_2.")
    }
    if lora.into is None and len(names) > 1 and not second:
        raise MutoscopeError(
            f"This model has two transformers, and the LoRA {lora.path} could be for either. List "
            'it in a model file, with `into = "transformer"` or `into = "transformer_2"`.'
        )
    first = lora.into if lora.into == "transformer_2" else names[0]
    found = {first: tensors, "transformer_2": second} if second else {first: tensors}
    if unknown := [name for name in found if name not in names]:
        raise MutoscopeError(
            f"The LoRA {lora.path} is for {unknown[0]}, and this model has only {names[0]}."
        )
    return {name: own for name, own in found.items() if own or not second}


def _merge(
    pipeline: Any, part: Any, tensors: dict[str, Tensor], metadata: dict[str, str], scale: float
) -> None:
    if all(key.startswith("blocks.") for key in tensors):  # as Wan's makers name them
        tensors = {f"diffusion_model.{key}": tensor for key, tensor in tensors.items()}
    config = metadata.get("lora_adapter_metadata")  # diffusers keeps the alphas here
    pipeline.load_lora_into_transformer(
        pipeline.lora_state_dict(tensors),
        part,
        adapter_name="merged",
        metadata=config and json.loads(config.replace('"transformer_2.', '"transformer.')),
    )
    if not getattr(part, "peft_config", None):
        raise ValueError("none of its names is one of the model's")
    part.fuse_lora(scale)
    part.unload_lora()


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
