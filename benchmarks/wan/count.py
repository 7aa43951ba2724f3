"""FLOPs and peak bytes of each stage at full size, counted on meta tensors. It needs no GPU.

Both sides run eagerly, in 16 bits, and attention is taken to need no memory beside its result.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.wan.models import ARCHITECTURES, empty_pipeline
from mutoscope.cli.output import print_table
from mutoscope.diffusion.offloader import blocks_of, size_bytes
from mutoscope.models.diffusers.loader import denoisers
from mutoscope.models.diffusers.runner import MARGIN, MARGIN_BYTES
from mutoscope.models.wan.pipeline import WanPipeline
from mutoscope.models.wan.vae import Video

META = torch.device("meta")
PROMPT_TOKENS, STEPS = 50, 4


class Peak(TorchDispatchMode):
    """The most bytes that tensors made within it hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.most_bytes = self._held_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = {id(each.untyped_storage()) for each in _tensors((args, kwargs))}
        result = function(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in _tensors(result)):
            if id(storage) not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, more_bytes: int) -> None:
        self._held_bytes += more_bytes
        self.most_bytes = max(self.most_bytes, self._held_bytes)


class FusedAttention(TorchFunctionMode):
    """On meta tensors torch would spell it out, with its whole matrix of scores."""

    flops = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        q, k = args[:2] or (kwargs["query"], kwargs["key"])
        self.flops += 4 * q.numel() * k.shape[-2]
        return torch.empty_like(q)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def count(stage: Callable[[], object]) -> tuple[int, int]:
    with FusedAttention() as attention, FlopCounterMode(display=False) as products, Peak() as peak:
        stage()
    return products.get_total_flops() + attention.flops, peak.most_bytes


def stages(name: str, stock: Any, ours: WanPipeline) -> dict[str, list[Callable[[], object]]]:
    """Stock's form of each, and ours."""
    (width, height, frames), vae = ARCHITECTURES[name].native, stock.vae.bfloat16()
    holds_first, scale = stock.config.expand_timesteps, stock.vae_scale_factor_spatial
    grid = ((frames + 3) // 4, height // scale, width // scale)
    shown = 1 if holds_first else frames

    def new(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=META)

    def read(tokens: int) -> Callable[[], object]:
        return lambda: stock.text_encoder(new(1, tokens).long())

    def stock_steps() -> None:
        timesteps = new(1, grid[0] * grid[1] * grid[2] // 4) if holds_first else new(1)
        for _ in range(STEPS):
            stock.transformer(latents[None], timesteps, new(1, 512, 4096))

    def our_steps() -> None:
        for transformer in ours.transformers.values():
            context = transformer.context(new(PROMPT_TOKENS, 4096), None)
            for _ in range(STEPS // len(ours.transformers)):
                transformer(latents, new(grid[0]), context)

    latents, z = new(stock.transformer.config.in_channels, *grid), new(vae.config.z_dim, *grid)
    photo = Video(new(min(shown, 2), height, width, 3), [0] + [1] * (shown - 1))
    return {
        "text": [read(512), read(PROMPT_TOKENS)],
        "photo": [
            lambda: vae._encode(new(1, 3, shown, height, width)),
            lambda: ours.encoder(photo),
        ],
        f"{STEPS} passes": [stock_steps, our_steps],
        "decode": [lambda: vae.decode(z[None]), lambda: [len(each) for each in ours.decoder(z)]],
    }


def main() -> None:
    for name, architecture in ARCHITECTURES.items():
        WanPipeline.prepare(shared := empty_pipeline(name))
        ours = WanPipeline(shared, META)
        counts = {
            stage: [count(form) for form in forms]
            for stage, forms in stages(name, empty_pipeline(name), ours).items()
        }
        rows = [
            [stage, *(f"{f / 1e12:,.1f}" for f, _ in both), *(f"{b / 1e9:.1f}" for _, b in both)]
            for stage, both in counts.items()
        ]
        print(f"Wan 2.2 {name}, {architecture.native}.")
        print_table(["stage", "stock TFLOP", "ours", "stock GB", "ours"], rows)

        networks = [shared.text_encoder, *denoisers(shared).values()]
        blocks = [size_bytes(block) for network in networks for block in blocks_of(network)]
        # In the warm-up the float32 VAE is there too, for the self-check, beside our 16-bit copy.
        fixed = sum(map(size_bytes, networks)) - sum(blocks) + 1.5 * size_bytes(shared.vae)
        working = max(own[1] for _, own in counts.values()) + 2 * max(blocks)
        print(
            f"Blocks that can be offloaded: {sum(blocks) / 1e9:.1f} GB. With all of them on the "
            f"host, ours needs {(fixed + working * MARGIN + MARGIN_BYTES) / 1e9:.1f} GB, with its "
            "margin.\n"
        )


if __name__ == "__main__":
    main()
