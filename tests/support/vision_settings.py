"""What shrinking a vision-language type's defaults does not get right, or they leave out."""

# ruff: noqa: RUF012

from typing import NamedTuple


class Settings(NamedTuple):
    config: dict = {}
    text: dict = {}
    vision: dict = {}
    image: dict = {}
    """Of the image processor."""
    processor: dict = {}
    kin: str = ""
    """The type whose processor its checkpoints name, if transformers maps none to it."""
    marker: str | None = None
    """What its chat template writes for an image, if not the processor's image token."""


def square(side, **others):
    return {"size": {"height": side, "width": side}, **others}


def cropped(side, **others):
    return {"size": {"shortest_edge": side}, "crop_size": square(side)["size"], **others}


def sections(*sizes):
    return {"rope_parameters": {"mrope_section": [*sizes]}}


FEW_PIXELS = {"size": {"shortest_edge": 32 * 32, "longest_edge": 160 * 160}}
GRID = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
CLIP = {
    "patch_size": 14,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}
SAM = {"image_size": 128, "window_size": 4}
WINDOWED_SAM = {
    "sam_config": {"downsample_channels": [32, 32], "window_size": 16, "global_attn_indexes": []}
}
CODES = {"channel_multiplier": [1, 1, 1], "attn_resolutions": []}
LAST_LAYERS = {"vision_feature_layer": [1, 0]}
OMNI = "<vision_bos_token><image><vision_eos_token>"
WINDOWS = Settings(vision={"window_size": 56})
LLAVA = Settings(vision={"image_size": 56}, image=cropped(56), processor=CLIP)
LLAVA_NEXT = LLAVA._replace(config=GRID, image=cropped(56, **GRID))
INTERNVL = Settings(
    vision={"image_size": [56, 56]}, image=square(56), processor={"image_seq_length": 4}
)
IDEFICS3 = Settings(
    vision={"image_size": 128},
    image={"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}},
    processor={"image_seq_len": 4},
    kin="idefics3",
)
GEMMA3 = Settings(
    {"mm_tokens_per_image": 16},
    vision={"image_size": 64},
    image=square(64),
    processor={"image_seq_length": 16},
    kin="gemma3",
    marker="<boi_token>",
)
GOT = Settings(
    vision={"image_size": 1024, "window_size": 16, "global_attn_indexes": []},
    image=square(1024),
    kin="got_ocr2",
)
MINICPM = Settings(
    {"insert_layer_id": 0},
    vision={"insert_layer_id": 0},
    image={"scale_resolution": 128, "max_slice_nums": 2},
)
MISTRAL3 = Settings(processor={"patch_size": 14, "spatial_merge_size": 2})
MOLMO = Settings({"adapter_config": LAST_LAYERS}, image={"max_crops": 1})
BLIP2 = Settings(
    {"num_query_tokens": 8}, image=square(224), processor={"num_query_tokens": 8}, marker=""
)
SETTINGS = {
    "apertus1p5": Settings(
        {
            "audio_config": {"codebook_dim": 32, "num_filters": 2},
            "image_token_offset": 360,
            "audio_token_offset": 376,
        },
        vision=CODES | {"spatial_scale_factor": 4},
        image={"spatial_factor": 4, "size": {"min_pixels": 256, "max_pixels": 1024}},
    ),
    "aria": Settings(
        {"projector_patch_to_query_dict": {49: 256}},
        vision={"image_size": 980, "patch_size": 140},
    ),
    "aya_vision": Settings(vision={"image_size": 56}, image=square(56), processor={"img_size": 56}),
    "blip-2": BLIP2,
    "chameleon": Settings(
        {
            "vq_config": CODES | {"resolution": 16},
            "vocabulary_map": {"<image>": 398}
            | {f"IMGIMG{'ABCDEFGHIJ'[n // 10]}{'ABCDEFGHIJ'[n % 10]}Z": 360 + n for n in range(16)},
        },
        image=cropped(16),
        processor={"image_seq_length": 16},
    ),
    "cohere2_vision": Settings(vision={"image_size": 64}, image=square(64, patch_size=2)),
    "cohere_compass": Settings(
        text={
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "default",
                    "rope_theta": 1e4,
                    "mrope_section": [2, 1, 1],
                }
            }
        }
    ),
    "cosmos3_edge": Settings(image=FEW_PIXELS),
    "cosmos3_omni": Settings(kin="qwen3_vl"),
    "deepseek_ocr2": Settings(
        text={"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
        vision=WINDOWED_SAM,
        image={"crop_to_patches": False},
    ),
    "deepseek_vl": Settings(
        vision={"image_size": 64}, image=square(64), processor={"num_image_tokens": 16}
    ),
    "deepseek_vl_hybrid": Settings(
        {"high_res_vision_config": SAM},
        vision={"image_size": 64},
        image=square(64, high_res_size=square(128)["size"]),
        processor={"num_image_tokens": 16},
    ),
    "dots3_note": Settings(image={"temporal_patch_size": 1}),
    "emu3": Settings(
        {
            "vq_config": CODES | {"channel_multiplier": [1] * 4},
            "vocabulary_map": {"<image>": 398, "<|extra_200|>": 359}
            | {f"<|visual token {n:06}|>": 360 + n for n in range(16)},
        },
        image={"min_pixels": 256, "max_pixels": 2048},
    ),
    "ernie4_5_vl_moe": Settings(text=sections(1, 1, 2)),
    "exaone4_5": WINDOWS,
    "fast_vlm": Settings(
        vision={
            "architecture": "fastvit_mci3",
            "hidden_size": 64,
            "model_args": {"inference_mode": True, "layers": [1] * 5, "embed_dims": [32] * 5},
        },
        image=cropped(128),
        processor={"patch_size": 64},
        kin="llava",
    ),
    "fuyu": Settings(marker=""),
    "gemma3": GEMMA3,
    "gemma4": Settings(
        text={"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 400},
        image={"max_soft_tokens": 70},
    ),
    "gemma4_unified": Settings(
        text={"sliding_window": 80}, vision={"output_proj_dims": 32}, image={"max_soft_tokens": 70}
    ),
    "glm46v": Settings(text=sections(2, 1, 1)),
    "glm4v_moe": Settings(kin="glm4v"),
    "glm_ocr": Settings(kin="glm46v"),
    "glmga": Settings(text=sections(2, 1, 1), kin="glm46v"),
    "got_ocr2": GOT,
    "granite4_vision": Settings(
        GRID
        | {
            "downsample_rate": "1/2",
            "deepstack_layer_map": [[-1, 0]],
            "spatial_target_layers": [1],
            "qformer_config": {
                "num_attention_heads": 4,
                "hidden_size": 64,
                "encoder_hidden_size": 64,
            },
        },
        vision={"image_size": 56, "patch_size": 14, "hidden_size": 64},
        image=cropped(56, **GRID),
        processor=CLIP | {"downsample_rate": "1/2"},
    ),
    "granite_docling": Settings(
        vision={"image_size": 128}, image=square(128, max_patches=4), processor={"image_seq_len": 4}
    ),
    "hunyuan_vl": Settings(
        text={"head_dim": 8} | sections(1, 1, 1, 1),
        image=FEW_PIXELS,
        marker="<image_start_token><image><image_end_token>",
    ),
    "hy_v4_vl": Settings(image=FEW_PIXELS),
    "hyperclovax_vision_v2": WINDOWS,
    "idefics2": Settings(image={"size": {"shortest_edge": 64, "longest_edge": 224}}),
    "idefics3": IDEFICS3,
    "internvl": INTERNVL,
    "janus": Settings(
        vision={"image_size": 64}, image=square(64), processor={"num_image_tokens": 16}
    ),
    "kosmos-2": Settings(
        text={"vocab_size": 1400}, processor={"processor_class": "Kosmos2Processor"}
    ),
    "kosmos-2.5": Settings(
        {"latent_query_num": 8},
        vision={"patch_embed_hidden_size": 768},
        processor={"processor_class": "Kosmos2_5Processor", "num_image_tokens": 8},
    ),
    "lfm2_vl": Settings(image={"min_image_tokens": 4, "max_image_tokens": 16, "tile_size": 128}),
    "llama4": Settings(
        vision={"image_size": 56, "intermediate_size": 128}, image=square(56, max_patches=4)
    ),
    "llava": LLAVA,
    "llava_next": LLAVA_NEXT,
    "llava_next_video": LLAVA_NEXT,
    "llava_onevision": LLAVA_NEXT._replace(
        image=square(56, **GRID), processor={"num_image_tokens": 16}
    ),
    "llava_onevision1_5": Settings(image={"temporal_patch_size": 1}),
    "minicpm_ocr": MINICPM,
    "minicpmv4_6": MINICPM,
    "minicpmv4_7": MINICPM,
    "minimax_m3_vl": Settings({"merged_hidden_size": 128}),
    "mistral3": MISTRAL3,
    "mistral_large4": MISTRAL3._replace(text={"kv_source_layers": None, "indexer_types": None}),
    "mllama": Settings(
        vision={
            "image_size": 224,
            "intermediate_layers_indices": [0],
            "num_global_layers": 1,
            "vision_output_dim": 64,
        }
    ),
    "molmo2": MOLMO,
    "molmo3": MOLMO,
    # Random weights under its own scale make attention so sharp that the float16 cache shows.
    "muse_glimmer": Settings({"out_hidden_size": 128}, text={"qk_scale_factor": 1.0}),
    "muse_spark": Settings({"out_hidden_size": 128, "audio_config": {"hidden_sizes": [8] * 4}}),
    "nemotron_h_omni": Settings(image={"min_num_patches": 16}),
    "ovis2": Settings(
        {"visual_indicator_token_ids": [390, 391, 392, 393, 394]},
        vision={"image_size": 56},
        image=square(56),
        processor={"image_seq_length": 16},
    ),
    "ovis2_5": Settings(vision={"window_size": 64}, image=FEW_PIXELS),
    "paddleocr_vl": Settings(image=FEW_PIXELS),
    "paligemma": Settings(
        text={"vocab_size": 1500},
        vision={"image_size": 56},
        image=square(56, image_seq_length=16),
        marker="",
    ),
    "perception_lm": Settings(
        vision={
            "architecture": "vit_pe_core_large_patch14_336",
            "model_args": {
                "embed_dim": 64,
                "img_size": [56, 56],
                "depth": 1,
                "global_pool": "",
                "use_post_transformer_norm": False,
                "ref_feat_shape": [4, 4],
            },
        },
        image=square(56, tile_size=56, max_num_tiles=4),
        processor={"patch_size": 14, "pooling_ratio": 1},
    ),
    "pp_chart2table": GOT,
    "qianfan_ocr": INTERNVL._replace(marker="<image>"),
    "qwen2_5_omni_thinker": WINDOWS._replace(
        config={"vision_start_token_id": 0}, marker=OMNI, kin="qwen2_5_omni"
    ),
    "qwen2_5_vl": WINDOWS,
    "qwen3_omni_moe_thinker": Settings(
        {"vision_start_token_id": 0}, marker=OMNI, kin="qwen3_omni_moe"
    ),
    "qwen3_vl_moe": Settings(kin="qwen3_vl"),
    "shieldgemma2": GEMMA3,
    # Its own processor needs num2words, for videos.
    "smolvlm": IDEFICS3,
    "step3p7": Settings(
        text={"sliding_window": 8, "share_expert_dim": 32},
        vision={"patch_size": 14},
        image={"patch_size": 504},
    ),
    "unlimited_ocr": Settings(
        vision=WINDOWED_SAM,
        image={"crop_to_patches": False},
    ),
    "vipllava": LLAVA._replace(
        config={"vision_feature_layer": [-1, -2], "vision_feature_layers": [-1, -2]}
    ),
}
