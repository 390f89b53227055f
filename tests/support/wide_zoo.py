"""More transformers and timm architectures, chosen for how they differ from those of the zoo."""

import pytest
import torch
import transformers as tf

from tests.support.zoo import (
    BLOCKS,
    CLIP_EOS,
    CLIP_TEXT,
    CLIP_VISION,
    DECODER,
    ENCODER_DECODER,
    RESNET,
    SEQ,
    SPEECH,
    TEXT,
    TOKENS,
    VISION,
    VOCAB,
    Entry,
    image,
    prompt,
    register,
    text,
    text_pair,
    token_ids,
    waveform,
)

WIDE_ZOO: dict[str, Entry] = {}
RESNET_STAGES = dict(RESNET, out_features=["stage1", "stage2"])


def add(kind, model_class, inputs, **config):
    """Registers a model by the name of its class, which is imported only when it is built."""

    def define():
        found = getattr(tf, model_class)
        return found(found.config_class(**config)), inputs()

    define.__name__ = model_class
    register(WIDE_ZOO, kind)(define)


def add_timm(name, side=64, **options):
    """Its tests are skipped where timm is not installed."""

    def define():
        model = pytest.importorskip("timm").create_model(name, num_classes=10, **options)
        return model, {"x": image(side)["pixel_values"]}

    define.__name__ = f"timm_{name}"
    register(WIDE_ZOO, "vision")(define)


def backbone():
    return {"model_type": "resnet", **RESNET_STAGES}


def text_and_image():
    return {**text(eos_id=CLIP_EOS), **image()}


add("text-encoder", "AlbertModel", text, **TEXT, embedding_size=16)
add("text-encoder", "ElectraForPreTraining", text, **TEXT, embedding_size=16)
add("text-encoder", "ConvBertModel", text, **TEXT, embedding_size=32, conv_kernel_size=3)
add("text-encoder", "RoFormerModel", text, **TEXT)
add("text-encoder", "SqueezeBertModel", text, **TEXT, embedding_size=32)
add("text-encoder", "DebertaModel", text, **TEXT, relative_attention=True, pos_att_type="c2p|p2c")
add("text-encoder", "FNetModel", lambda: {"input_ids": token_ids()}, **TEXT)
add(
    "text-encoder",
    "XLNetModel",
    text,
    vocab_size=VOCAB,
    d_model=32,
    n_layer=2,
    n_head=4,
    d_inner=64,
    use_mems_eval=False,
)
add(
    "text-encoder",
    "MobileBertModel",
    text,
    **TEXT,
    embedding_size=16,
    intra_bottleneck_size=16,
    num_feedforward_networks=2,
)
add(
    "text-encoder",
    "FunnelModel",
    text,
    vocab_size=VOCAB,
    block_sizes=[1, 1],
    d_model=32,
    n_head=4,
    d_head=8,
    d_inner=64,
)

add("causal-lm", "BloomForCausalLM", prompt, vocab_size=VOCAB, hidden_size=32, n_layer=2, n_head=4)
add("causal-lm", "FalconForCausalLM", prompt, **TEXT, **TOKENS)
add("causal-lm", "GPTNeoXForCausalLM", prompt, **TEXT)
add("causal-lm", "GPTJForCausalLM", prompt, **TEXT, **TOKENS, rotary_dim=4)
add("causal-lm", "OPTForCausalLM", prompt, **TEXT, ffn_dim=64, word_embed_proj_dim=16)
add("causal-lm", "MixtralForCausalLM", prompt, **DECODER, num_local_experts=4)
add(
    "causal-lm",
    "MambaForCausalLM",
    prompt,
    vocab_size=VOCAB,
    hidden_size=16,
    state_size=4,
    num_hidden_layers=1,
)
add("causal-lm", "CohereForCausalLM", prompt, **DECODER)

add(
    "seq2seq",
    "MarianMTModel",
    text_pair,
    **ENCODER_DECODER,
    **TOKENS,
    vocab_size=VOCAB,
    decoder_start_token_id=1,
)
add("seq2seq", "M2M100Model", text_pair, **ENCODER_DECODER, vocab_size=VOCAB)

add("vision", "BeitModel", image, **VISION, use_relative_position_bias=True)
add("vision", "ConvNextV2Model", image, num_stages=2, hidden_sizes=[16, 32], depths=[1, 1])
add(
    "vision",
    "Swinv2Model",
    image,
    image_size=32,
    embed_dim=16,
    depths=[2, 1],
    num_heads=[2, 4],
    window_size=4,
)
add("vision", "PoolFormerModel", image, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4)
add("vision", "RegNetModel", image, **RESNET, groups_width=8)
add(
    "vision",
    "BitModel",
    image,
    embedding_size=16,
    hidden_sizes=[32, 64],
    depths=[1, 1],
    num_groups=4,
    global_padding="SAME",
)
add(
    "vision",
    "EfficientNetModel",
    lambda: image(64),
    width_coefficient=0.1,
    depth_coefficient=0.1,
    hidden_dim=128,
)
add("vision", "MobileViTV2Model", lambda: image(64), width_multiplier=0.25, n_attn_blocks=[1, 1, 1])
add(
    "vision",
    "FocalNetModel",
    image,
    image_size=32,
    embed_dim=8,
    depths=[1, 1],
    hidden_sizes=[8, 16],
)
add("vision", "HieraModel", lambda: image(64), embed_dim=8, image_size=[64, 64], depths=[1] * 4)
add(
    "vision",
    "YolosForObjectDetection",
    image,
    **BLOCKS,
    image_size=[48, 64],
    patch_size=8,
    num_detection_tokens=4,
)
add(
    "vision",
    "UperNetForSemanticSegmentation",
    image,
    backbone_config=backbone(),
    hidden_size=16,
    use_auxiliary_head=False,
)
add(
    "vision",
    "DeformableDetrForObjectDetection",
    image,
    **ENCODER_DECODER,
    backbone_config=backbone(),
    num_queries=6,
    num_feature_levels=2,
)
add(
    "vision",
    "Swin2SRForImageSuperResolution",
    lambda: image(16),
    image_size=16,
    embed_dim=12,
    depths=[2],
    num_heads=[2],
    window_size=4,
)
add("vision", "DINOv3ViTModel", image, **VISION, num_register_tokens=2)
add(
    "vision",
    "SamVisionModel",
    image,
    **VISION,
    output_channels=8,
    window_size=3,
    global_attn_indexes=[1],
    mlp_dim=64,
)
add(
    "vision",
    "VideoMAEModel",
    lambda: {"pixel_values": torch.randn(1, 4, 3, 32, 32)},
    **VISION,
    num_frames=4,
)

add(
    "multimodal",
    "OwlViTForObjectDetection",
    text_and_image,
    text_config=CLIP_TEXT,
    vision_config=CLIP_VISION,
    projection_dim=32,
)
add(
    "multimodal",
    "CLIPSegForImageSegmentation",
    text_and_image,
    text_config=CLIP_TEXT,
    vision_config=CLIP_VISION,
    projection_dim=16,
    extract_layers=[0, 1],
    reduce_dim=8,
    decoder_intermediate_size=16,
)

add("audio", "WavLMModel", waveform, **SPEECH)
add("audio", "Wav2Vec2ConformerModel", waveform, **SPEECH, conv_depthwise_kernel_size=3)
add(
    "audio",
    "ASTModel",
    lambda: {"input_values": torch.randn(1, 36, 26)},
    **BLOCKS,
    max_length=36,
    num_mel_bins=26,
)
add(
    "audio",
    "SpeechT5HifiGan",
    lambda: {"spectrogram": torch.randn(1, SEQ, 8)},
    model_in_dim=8,
    upsample_initial_channel=16,
    upsample_rates=[2, 2],
    upsample_kernel_sizes=[4, 4],
)

add_timm("resnet10t")
add_timm("resnest14d")
add_timm("res2net50_48w_2s", layers=(1, 1, 1, 1))
add_timm("skresnet18")
add_timm("resnetblur18")
add_timm("densenet121", block_config=(2, 2, 2, 2))
add_timm("tf_efficientnet_lite0")
add_timm("mixnet_s")
add_timm("mobilenetv3_small_050")
add_timm("mobilenetv4_hybrid_medium")
add_timm("ghostnetv2_100")
add_timm("test_nfnet")
add_timm("convnextv2_atto")
add_timm("repvit_m0_9")
add_timm("fastvit_t8")
add_timm("efficientvit_b0")
add_timm("edgenext_xx_small")
add_timm("levit_128s", img_size=64)
add_timm("xcit_nano_12_p16_224", depth=2)
add_timm("cait_xxs24_224", img_size=64, depth=2)
add_timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2)
add_timm("mixer_s32_224", img_size=64)
add_timm("maxvit_pico_rw_256", img_size=64)
add_timm("swin_tiny_patch4_window7_224", img_size=64, depths=(2, 2), num_heads=(3, 6))
add_timm("coat_lite_tiny", img_size=64)
add_timm("pvt_v2_b0")
add_timm("tiny_vit_5m_224")
add_timm("eca_halonext26ts", 256)
