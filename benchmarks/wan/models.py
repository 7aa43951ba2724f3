"""The published architectures of Wan 2.2, with random weights."""

from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from tests import pipelines

from mutoscope.protocol.geometry import Size

TEXT_LAYERS, VOCABULARY = 24, 256_384


class Architecture(NamedTuple):
    transformer: dict[str, Any]
    vae: dict[str, Any]
    pipeline: dict[str, Any]
    native: Size
    small: Size


ARCHITECTURES = {
    "5B": Architecture(
        {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30}
        | {"in_channels": 48, "out_channels": 48},
        {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
        | {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
        | {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},
        {"expand_timesteps": True},
        Size(1280, 704, 121),
        Size(256, 160, 17),
    ),
    "A14B": Architecture(
        {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 40, "in_channels": 36},
        {},
        {"boundary_ratio": 0.9},
        Size(832, 480, 81),
        Size(256, 144, 33),
    ),
}


def empty_pipeline(name: str, layers: int | None = None, vocabulary: int = VOCABULARY) -> Any:
    """On the meta device, in the precision of its model card: bfloat16, and a float32 VAE."""
    architecture = ARCHITECTURES[name]
    text = transformers.UMT5Config(
        vocab_size=vocabulary, d_model=4096, d_ff=10240, num_heads=64,
        num_layers=layers or TEXT_LAYERS,
    )  # fmt: skip
    config = architecture.transformer | ({"num_layers": layers} if layers else {})
    names = ["transformer", "transformer_2"][: 1 + ("boundary_ratio" in architecture.pipeline)]
    with torch.device("meta"):
        parts = {each: _in_bfloat16(diffusers.WanTransformer3DModel(**config)) for each in names}
        parts["text_encoder"] = transformers.UMT5EncoderModel(text).bfloat16()
        parts["vae"] = diffusers.AutoencoderKLWan(**architecture.vae)
    pipeline = diffusers.WanImageToVideoPipeline(
        **{each: part.eval().requires_grad_(False) for each, part in parts.items()},
        tokenizer=pipelines.text_parts()["tokenizer"],
        scheduler=pipelines.unipc(5.0),
        **architecture.pipeline,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def random_pipeline(name: str, layers: int | None) -> Any:
    """On the host. Matrices are cut from one pool, as drawing 28 billion numbers takes minutes."""
    torch.manual_seed(0)
    pipeline, pool = empty_pipeline(name, layers, vocabulary=16), torch.randn(2**27).bfloat16()
    pipeline.vae = diffusers.AutoencoderKLWan(**ARCHITECTURES[name].vae).eval()
    pipeline.vae.requires_grad_(False)
    for part in filter(None, (pipeline.text_encoder, pipeline.transformer, pipeline.transformer_2)):
        part.to_empty(device="cpu")
        for key, weight in part.named_parameters():
            if weight.ndim == 1:
                weight.fill_(key.endswith("weight"))
                continue
            start = int(torch.randint(len(pool) - weight[:4096].numel(), ()))
            for rows in weight.split(4096):
                spread = (3 * weight[0].numel()) ** -0.5  # that of torch's own initialisation
                rows.copy_(pool[start : start + rows.numel()].view(rows.shape)).mul_(spread)
                start //= 2
        if rope := getattr(part, "rope", None):
            part.rope = type(rope)(rope.attention_head_dim, rope.patch_size, rope.max_seq_len)
    return pipeline


def _in_bfloat16(model: Any) -> Any:
    """But for the parts that `from_pretrained` keeps in float32."""
    for key, weight in model.named_parameters():
        if not set(key.split(".")) & set(model._keep_in_fp32_modules):
            weight.data = weight.data.bfloat16()
    return model
