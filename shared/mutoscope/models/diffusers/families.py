"""What differs between pipelines: their parameters, and what their makers meant them for.

Shapes and settings are those of each model's own repository, where diffusers' defaults differ.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import lcm
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace
from PIL import Image

from mutoscope.models.interface import Params
from mutoscope.protocol.geometry import Geometry
from mutoscope.protocol.limits import MAX_PROMPT_CHARACTERS, MAX_SIZE

MAX_STEPS = 200
WAN_NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，"
    "低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，"
    "毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
LTX_NEGATIVE_PROMPT = "worst quality, inconsistent motion, blurry, jittery, distorted"
LTX_DISTILLED_TIMESTEPS = [1000.0, 993.7, 987.5, 981.2, 975.0, 909.4, 725.0, 421.9]

Guidance = Annotated[float, Meta(ge=0, le=50)]
Share = Annotated[float, Meta(ge=0, le=1)]


class SamplingParams(Params):
    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)] | None = None
    guidance: Guidance | None = None


class SvdParams(SamplingParams):
    motion_bucket_id: Annotated[int, Meta(ge=0, le=255)] | None = None
    noise_aug_strength: Share | None = None


class PromptParams(SamplingParams):
    negative_prompt: Annotated[str, Meta(max_length=MAX_PROMPT_CHARACTERS)] | None = None


class FlowParams(PromptParams):
    shift: Annotated[float, Meta(ge=0.1, le=100)] | None = None


class WanParams(FlowParams):
    guidance_2: Guidance | None = None
    solver: Literal["unipc", "euler"] | None = None
    last_frame: Image.Image | None = None


class LtxParams(FlowParams):
    timesteps: (
        Annotated[
            list[Annotated[float, Meta(gt=0, le=1000)]], Meta(min_length=1, max_length=MAX_STEPS)
        ]
        | None
    ) = None
    guidance_rescale: Share | None = None
    decode_timestep: Share | None = None
    decode_noise_scale: Share | None = None
    image_cond_noise_scale: Share | None = None

    def __post_init__(self) -> None:
        if self.timesteps and self.timesteps != sorted(set(self.timesteps), reverse=True):
            raise ValueError("`timesteps` must fall, as in [1000, 750, 500]")


class CogVideoXParams(PromptParams):
    solver: Literal["dpm", "ddim"] | None = None


@dataclass(frozen=True)
class Traits:
    """One checkpoint's. `arguments` go to each call of its pipeline.

    `lacks` says why each of its family's parameters that it cannot use has no effect.
    """

    geometry: Geometry
    defaults: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    lacks: dict[str, str] = field(default_factory=dict)
    needs_last_frame: bool = False


def _svd(pipeline: Any, name: str) -> Traits:
    multiple = lcm(pipeline.vae_scale_factor * 2**pipeline.unet.num_upsamplers, 8)
    frames = pipeline.unet.config.num_frames
    geometry = Geometry(
        width=1024, height=576, frames=frames, fps=7, keeps="both", multiple=multiple,
        max_frames=frames,
    )  # fmt: skip
    steps, least, most = (30, 1.5, 3.0) if frames >= 25 else (25, 1.0, 2.5)
    defaults = {"steps": steps, "guidance": most, "motion_bucket_id": 127}
    arguments = {"min_guidance_scale": least, "decode_chunk_size": 8}
    return Traits(geometry, defaults | {"noise_aug_strength": 0.02}, arguments)


def _wan(pipeline: Any, name: str) -> Traits:
    config = (pipeline.transformer or pipeline.transformer_2).config
    multiple = lcm(pipeline.vae_scale_factor_spatial * config.patch_size[1], 16)
    most = min(config.rope_max_seq_len * pipeline.vae_scale_factor_spatial * 2, MAX_SIZE)
    geometry = Geometry(
        width=832, height=480, frames=81, fps=16, keeps="area", multiple=multiple,
        stride=pipeline.vae_scale_factor_temporal, max_width=most, max_height=most,
    )  # fmt: skip
    defaults = {"steps": 40, "guidance": 5.0, "negative_prompt": WAN_NEGATIVE_PROMPT}
    arguments = {"max_sequence_length": 512}
    lacks = {"guidance_2": "this model has one transformer"}
    no_last_frame = {"last_frame": "this model was not trained to end on a picture"}
    if pipeline.config.expand_timesteps:  # 2.2's 5B
        geometry = replace(geometry, width=1280, height=704, frames=121, fps=24, keeps="both")
        return Traits(geometry, defaults | {"steps": 50}, arguments, lacks | no_last_frame)
    if pipeline.config.boundary_ratio is not None:  # 2.2's A14B
        return Traits(geometry, defaults | {"guidance": 3.5}, arguments)
    large = replace(geometry, width=1280, height=720)
    if config.pos_embed_seq_len:  # 2.1's first-and-last-frame
        return Traits(large, defaults | {"steps": 50}, arguments, lacks, needs_last_frame=True)
    # 2.1's two checkpoints have one configuration, so the name counts most.
    if "720p" in name or ("480p" not in name and pipeline.scheduler.config.get("flow_shift") == 5):
        geometry = large
    return Traits(
        geometry, defaults, arguments, lacks | (no_last_frame if config.image_dim else {})
    )


def _ltx(pipeline: Any, name: str) -> Traits:
    is_later = type(pipeline).__name__ == "LTXConditionPipeline"
    multiple = pipeline.vae_spatial_compression_ratio * pipeline.transformer_spatial_patch_size
    width, height, fps = (1216, 704, 30) if is_later and "0.9.5" not in name else (704, 480, 25)
    geometry = Geometry(
        width=width, height=height, frames=121, fps=fps, keeps="both", multiple=lcm(multiple, 32),
        stride=pipeline.vae_temporal_compression_ratio,
    )  # fmt: skip
    defaults: dict[str, Any] = {"steps": 40, "guidance": 3.0}
    if "distil" in name:
        defaults = {"timesteps": LTX_DISTILLED_TIMESTEPS, "guidance": 1.0}
    elif pipeline.transformer.config.num_layers >= 48:  # the 13B
        defaults = {"steps": 30, "guidance": 5.0, "guidance_rescale": 0.7}
    defaults["negative_prompt"] = LTX_NEGATIVE_PROMPT
    lacks = {} if is_later else {"image_cond_noise_scale": "it came with LTX-Video 0.9.5"}
    decoding = {"decode_timestep": 0.05, "decode_noise_scale": 0.025}
    if pipeline.vae.config.timestep_conditioning:
        defaults |= decoding
    else:
        lacks |= dict.fromkeys(decoding, "this model's decoder does not denoise")
    return Traits(geometry, defaults, {"max_sequence_length": 256, "frame_rate": fps}, lacks)


def _cogvideox(pipeline: Any, name: str) -> Traits:
    config, scale = pipeline.transformer.config, pipeline.vae_scale_factor_spatial
    width, height = config.sample_width * scale, config.sample_height * scale
    # Its decoder takes latent frames in pairs after the first, and miscounts any other number.
    geometry = Geometry(
        width=width, height=height, frames=config.sample_frames, fps=8, keeps="only these",
        multiple=lcm(scale * config.patch_size, 8), stride=2 * pipeline.vae_scale_factor_temporal,
        max_frames=config.sample_frames,
    )  # fmt: skip
    if config.patch_size_t:  # 1.5, whose configuration has its largest sides
        geometry = replace(
            geometry, width=1360, height=768, frames=81, fps=16, keeps="shorter", stride=16,
            max_width=min(width, MAX_SIZE), max_height=min(height, MAX_SIZE), max_frames=161,
        )  # fmt: skip
    elif not config.use_learned_positional_embeddings:
        geometry = replace(geometry, keeps="both")
    defaults = {"steps": 50, "guidance": 6.0, "solver": "dpm"}
    return Traits(geometry, defaults, {"max_sequence_length": config.max_text_seq_length})


def _unknown(pipeline: Any, name: str) -> Traits:
    return Traits(Geometry(multiple=32, stride=8))


@dataclass(frozen=True)
class Family:
    """`renamed` maps our parameters to the pipeline's. `float32` are the parts that need it.

    `blocks` names the classes to compile, where those are not the denoiser's outermost layers.
    `fixed_blocks` are compiled only for declared shapes: for any size, that takes far too long.
    It `resumes` if its loop is known to keep nothing between steps that a replay would miss.
    """

    pipeline: str
    params: type[Params]
    describe: Callable[[Any, str], Traits]
    renamed: dict[str, str] = field(default_factory=dict)
    float32: tuple[str, ...] = ()
    blocks: tuple[str, ...] = ()
    fixed_blocks: tuple[str, ...] = ()
    resumes: bool = True

    def traits(self, pipeline: Any, source: str) -> Traits:
        """Some checkpoints differ in nothing but their weights and their names."""
        names = []
        for path in (Path(source), Path(source).resolve()):  # it may be a link that a rollout moves
            is_cached = path.parent.name == "snapshots"  # where Hugging Face names it by a hash
            names.append(path.parents[1].name if is_cached else path.name)
        return self.describe(pipeline, " ".join(names).lower())

    def argument(self, name: str) -> str:
        usual = {"steps": "num_inference_steps", "guidance": "guidance_scale"}
        return (usual | self.renamed).get(name, name)


SVD = Family(
    "StableVideoDiffusionPipeline", SvdParams, _svd, {"guidance": "max_guidance_scale"},
    blocks=("BasicTransformerBlock", "TemporalBasicTransformerBlock"),
    fixed_blocks=("SpatioTemporalResBlock",),
)  # fmt: skip
WAN = Family(
    "WanImageToVideoPipeline", WanParams, _wan,
    {"last_frame": "last_image", "guidance_2": "guidance_scale_2"}, ("vae",),
)  # fmt: skip
LTX = Family("LTXImageToVideoPipeline", LtxParams, _ltx)
LATER_LTX = Family("LTXConditionPipeline", LtxParams, _ltx)
COGVIDEOX = Family("CogVideoXImageToVideoPipeline", CogVideoXParams, _cogvideox)


def family_of(class_name: str) -> Family:
    """LTX-Video and Wan's 5B model are published under their text-to-video classes."""
    known = {family.pipeline: family for family in (SVD, WAN, LTX, LATER_LTX, COGVIDEOX)}
    known |= {"LTXPipeline": LTX, "WanPipeline": WAN}
    return known.get(class_name) or Family(class_name, PromptParams, _unknown, resumes=False)
