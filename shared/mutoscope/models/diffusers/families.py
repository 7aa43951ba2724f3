"""What differs between pipelines: their parameters, and their rules for sizes and frames."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import lcm, log
from typing import Annotated, Any

from msgspec import Meta
from PIL import Image

from mutoscope.models.interface import Params
from mutoscope.protocol.limits import MAX_PROMPT_CHARACTERS
from mutoscope.protocol.setup import Size


class Sampling(Params):
    """A parameter that is left out keeps the pipeline's own default."""

    steps: Annotated[int, Meta(ge=1, le=200)] | None = None
    guidance: Annotated[float, Meta(ge=0, le=50)] | None = None


class SvdParams(Sampling):
    motion_bucket_id: Annotated[int, Meta(ge=0, le=255)] | None = None
    noise_aug_strength: Annotated[float, Meta(ge=0, le=1)] | None = None


class Prompted(Sampling):
    negative_prompt: Annotated[str, Meta(max_length=MAX_PROMPT_CHARACTERS)] | None = None


class WanParams(Prompted):
    last_frame: Image.Image | None = None


@dataclass(frozen=True)
class Rules:
    """Sides are multiples of `side`, and frames one more than a multiple of `stride`."""

    side: int
    stride: int
    fps: float
    most_frames: int | None = None
    only_sides: tuple[int, int] | None = None

    def fit(self, wanted: Size) -> Size:
        width, height = self.only_sides or (
            max(round(length / self.side), 1) * self.side for length in wanted[:2]
        )
        strides = max(round((wanted.frames - 1) / self.stride), 1)
        if self.most_frames:
            strides = min(strides, (self.most_frames - 1) // self.stride)
        return Size(width, height, strides * self.stride + 1)


def nearest(shapes: tuple[Size, ...], wanted: Size) -> Size:
    """Proportions count most, as what does not fit is cropped."""

    def distance(shape: Size) -> float:
        wider, taller, longer = (log(a / b) for a, b in zip(shape, wanted, strict=True))
        return 4 * abs(wider - taller) + abs(wider + taller) + abs(longer)

    return min(shapes, key=distance)


def _svd(pipeline: Any) -> Rules:
    side = pipeline.vae_scale_factor * 2**pipeline.unet.num_upsamplers
    return Rules(lcm(side, 8), 1, 7, most_frames=pipeline.unet.config.num_frames)


def _wan(pipeline: Any) -> Rules:
    patch = (pipeline.transformer or pipeline.transformer_2).config.patch_size[1]
    fps = 24 if pipeline.config.expand_timesteps else 16  # only the 5B model expands them
    side = lcm(pipeline.vae_scale_factor_spatial * patch, 16)
    return Rules(side, pipeline.vae_scale_factor_temporal, fps)


def _ltx(pipeline: Any) -> Rules:
    side = pipeline.vae_spatial_compression_ratio * pipeline.transformer_spatial_patch_size
    return Rules(lcm(side, 32), pipeline.vae_temporal_compression_ratio, 25)


def _cogvideox(pipeline: Any) -> Rules:
    config, scale = pipeline.transformer.config, pipeline.vae_scale_factor_spatial
    side, stride = lcm(scale * config.patch_size, 8), pipeline.vae_scale_factor_temporal
    if not config.use_learned_positional_embeddings:
        return Rules(side, stride, 16 if config.patch_size_t else 8)
    sides = (config.sample_width * scale, config.sample_height * scale)
    return Rules(side, stride, 8, config.sample_frames, sides)


@dataclass(frozen=True)
class Family:
    """`renamed` maps our parameters to the pipeline's. `float32` are the parts that need it."""

    pipeline: str
    params: type[Params]
    rules: Callable[[Any], Rules]
    renamed: dict[str, str] = field(default_factory=dict)
    float32: tuple[str, ...] = ()

    def argument(self, name: str) -> str:
        usual = {"steps": "num_inference_steps", "guidance": "guidance_scale"}
        return (usual | self.renamed).get(name, name)


SVD = Family("StableVideoDiffusionPipeline", SvdParams, _svd, {"guidance": "max_guidance_scale"})
WAN = Family("WanImageToVideoPipeline", WanParams, _wan, {"last_frame": "last_image"}, ("vae",))
LTX = Family("LTXImageToVideoPipeline", Prompted, _ltx)
COGVIDEOX = Family("CogVideoXImageToVideoPipeline", Prompted, _cogvideox)


def family_of(class_name: str) -> Family:
    """LTX-Video and Wan's 5B model are published under their text-to-video classes."""
    known = {family.pipeline: family for family in (SVD, WAN, LTX, COGVIDEOX)}
    known |= {"LTXPipeline": LTX, "WanPipeline": WAN}
    return known.get(class_name) or Family(class_name, Prompted, lambda _: Rules(32, 8, 24))
