"""Diffusers' real pipeline classes, small and with random weights."""

import diffusers as d
import torch
import transformers as t

WORDS = ["<pad>", "</s>", "<unk>", *["a", "cat", "dog", "runs", "sleeps", "blurry"]]
SMALL_UNET = {
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
    "up_block_types": ("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
    "cross_attention_dim": 32,
    "num_attention_heads": 4,
    "projection_class_embeddings_input_dim": 96,
    "addition_time_embed_dim": 32,
    "num_frames": 6,
}


def text_parts(kind=t.T5EncoderModel):
    sizes = {
        "vocab_size": 16,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
    }
    vocabulary = [(word if "<" in word else f"▁{word}", 0.0) for word in WORDS]
    tokenizer = t.T5Tokenizer(vocab=vocabulary, extra_ids=0)
    return {"tokenizer": tokenizer, "text_encoder": kind(kind.config_class(**sizes))}


def clip(kind, side, width=32):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = t.CLIPVisionConfig(
        image_size=side, patch_size=side // 2, num_attention_heads=2, projection_dim=width, **sizes
    )
    return kind(config), t.CLIPImageProcessor(crop_size=side, size=side)


def svd(unet=None):
    unet = unet or d.UNetSpatioTemporalConditionModel(**SMALL_UNET)
    vae = d.AutoencoderKLTemporalDecoder(
        block_out_channels=(32,) * 4, down_block_types=("DownEncoderBlock2D",) * 4
    )
    scheduler = d.EulerDiscreteScheduler(
        prediction_type="v_prediction", sigma_max=700.0, sigma_min=0.002,
        timestep_spacing="leading", timestep_type="continuous", use_karras_sigmas=True,
    )  # fmt: skip
    encoder, extractor = clip(t.CLIPVisionModelWithProjection, 224, unet.config.cross_attention_dim)
    return d.StableVideoDiffusionPipeline(vae, encoder, unet, scheduler, extractor)


def unipc(shift=3.0):
    return d.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    )


def wan_transformer(**changes):
    sizes = {"num_attention_heads": 3, "attention_head_dim": 12, "text_dim": 32, "ffn_dim": 40}
    model = d.WanTransformer3DModel(**sizes | {"num_layers": 2, "in_channels": 36} | changes)
    return roughened(model)


def roughened(model):
    """Norms start as ones and zeros, with which a path that left them out would pass."""
    for name, parameter in model.named_parameters():
        if "norm" in name or "pos_embed" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def wan_parts(**changes):
    vae = roughened(d.AutoencoderKLWan(base_dim=4, num_res_blocks=1))
    return {"vae": vae, "scheduler": unipc(), **text_parts(t.UMT5EncoderModel)} | changes


def wan(**changes):
    """Wan 2.1, which also looks at the photo through CLIP."""
    encoder, processor = clip(t.CLIPVisionModel, 32)
    transformer = wan_transformer(image_dim=32, added_kv_proj_dim=36, **changes)
    return d.WanImageToVideoPipeline(
        **wan_parts(transformer=transformer, image_encoder=encoder, image_processor=processor)
    )


def wan_first_and_last():
    pipeline = wan(pos_embed_seq_len=10)
    pipeline.scheduler = unipc(16.0)
    return pipeline


def wan_a14b():
    pair = {"transformer": wan_transformer(), "transformer_2": wan_transformer()}
    return d.WanImageToVideoPipeline(**wan_parts(**pair, boundary_ratio=0.9))


def wan_5b():
    vae = d.AutoencoderKLWan(
        base_dim=4, decoder_base_dim=8, is_residual=True, in_channels=12, out_channels=12,
        patch_size=2, scale_factor_spatial=16, num_res_blocks=1,
    )  # fmt: skip
    parts = wan_parts(vae=roughened(vae), transformer=wan_transformer(in_channels=16))
    return d.WanPipeline(**parts | {"scheduler": unipc(5.0)}, expand_timesteps=True)


def ltx(kind=d.LTXImageToVideoPipeline, **vae_changes):
    transformer = d.LTXVideoTransformer3DModel(
        in_channels=8, out_channels=8, num_attention_heads=4, attention_head_dim=8,
        cross_attention_dim=32, num_layers=2, caption_channels=32,
    )  # fmt: skip
    widths, layers = (8,) * 4, (1,) * 5
    vae = d.AutoencoderKLLTXVideo(
        latent_channels=8, block_out_channels=widths, decoder_block_out_channels=widths,
        layers_per_block=layers, decoder_layers_per_block=layers, **vae_changes,
    )  # fmt: skip
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    return kind(scheduler, vae, transformer=transformer, **text_parts())


def later_ltx():
    return ltx(d.LTXConditionPipeline, timestep_conditioning=True)


def cogvideox(**changes):
    sizes = {
        "sample_width": 6, "sample_height": 4, "sample_frames": 9,
        "use_learned_positional_embeddings": True,
    }  # fmt: skip
    transformer = d.CogVideoXTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=8, out_channels=4,
        time_embed_dim=4, text_embed_dim=32, num_layers=1, use_rotary_positional_embeddings=True,
        **changes or sizes,
    )  # fmt: skip
    vae = d.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    scheduler = d.CogVideoXDDIMScheduler()
    return d.CogVideoXImageToVideoPipeline(
        vae=vae, transformer=transformer, scheduler=scheduler, **text_parts()
    )


def cogvideox_15():
    return cogvideox(
        sample_width=300, sample_height=300, sample_frames=81, patch_size_t=2, ofs_embed_dim=4,
        patch_bias=False,
    )  # fmt: skip


def saved(make, folder):
    torch.manual_seed(0)
    make().save_pretrained(folder)
    return folder
