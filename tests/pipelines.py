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


def wan():
    transformer = d.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=36, out_channels=16, text_dim=32,
        ffn_dim=32, num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    return d.WanImageToVideoPipeline(
        **text_parts(t.UMT5EncoderModel),
        vae=d.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=7.0),
        transformer=transformer,
    )


def ltx():
    transformer = d.LTXVideoTransformer3DModel(
        in_channels=8, out_channels=8, num_attention_heads=4, attention_head_dim=8,
        cross_attention_dim=32, num_layers=1, caption_channels=32,
    )  # fmt: skip
    widths, layers = (8,) * 4, (1,) * 5
    vae = d.AutoencoderKLLTXVideo(
        latent_channels=8, block_out_channels=widths, decoder_block_out_channels=widths,
        layers_per_block=layers, decoder_layers_per_block=layers,
    )  # fmt: skip
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    return d.LTXImageToVideoPipeline(scheduler, vae, transformer=transformer, **text_parts())


def cogvideox():
    transformer = d.CogVideoXTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=8, out_channels=4,
        time_embed_dim=4, text_embed_dim=32, num_layers=1, sample_width=6, sample_height=4,
        sample_frames=9, use_rotary_positional_embeddings=True,
        use_learned_positional_embeddings=True,
    )  # fmt: skip
    vae = d.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    scheduler = d.CogVideoXDDIMScheduler()
    return d.CogVideoXImageToVideoPipeline(
        vae=vae, transformer=transformer, scheduler=scheduler, **text_parts()
    )


def saved(make, folder):
    torch.manual_seed(0)
    make().save_pretrained(folder)
    return folder
