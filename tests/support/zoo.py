"""Tiny, seeded, unmodified transformers architectures that people ship on Apple devices.

Needs only torch and transformers, and downloads nothing::

    model, inputs = ZOO["bert"].build()
    outputs = tensors(model(**inputs))

Weights are redrawn after construction (see `randomize`), because the stock initialisation
leaves biases at zero, norms at one and whole branches near zero, which hides compiler bugs.
Sliding windows are shorter than the sequence and encoder masks hold padding for the same reason.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
import transformers as tf
from torch import nn

VOCAB = 128
SEQ = 16

Inputs = dict[str, Any]
Built = tuple[nn.Module, Inputs]


class Entry(NamedTuple):
    kind: Literal["causal-lm", "text-encoder", "vision", "audio", "seq2seq", "multimodal"]
    build: Callable[[], Built]
    """Returns the model in eval mode and the keyword arguments of one example call."""


def register(zoo: dict[str, Entry], kind: str, seed: int = 0):
    """Add the decorated function to `zoo`, seeded and with its weights redrawn."""

    def decorate(define: Callable[[], Built]) -> Callable[[], Built]:
        def build() -> Built:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                model, inputs = define()
                randomize(model.eval(), inputs)
            return model, inputs

        zoo[define.__name__.replace("_", "-")] = Entry(kind, build)
        return build

    return decorate


@torch.no_grad()
def randomize(model: nn.Module, inputs: Inputs) -> None:
    """Redraw the weights so that every one matters and activations stay near unit scale."""
    for name, p in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.Embedding):
            if p.requires_grad:  # frozen tables are sinusoids
                p.normal_(std=0.3)
        elif "layer_scale" in name or name.endswith(("lambda1", "lambda_1", "lambda_2")):
            p.uniform_(0.5, 1.0)
        elif p.ndim <= 1 or name.endswith("original0"):  # biases, gains, scalars
            p.add_(0.1 * torch.randn_like(p))
        elif type(owner).__name__ == "Conv1D":  # a linear layer stored as (in, out)
            p.normal_(std=p.shape[0] ** -0.5)
        elif isinstance(owner, (nn.Linear, nn.modules.conv._ConvNd)):
            p.normal_(std=p[0].numel() ** -0.5)
        else:  # class tokens, position tables, stacked experts
            p.normal_(std=p.shape[-1] ** -0.5)

    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    key = next((key for key in ("pixel_values", "x") if key in inputs), None)
    if not norms or key is None:
        return

    def calibrate(norm: nn.Module, args: tuple[torch.Tensor]) -> None:
        x = args[0].transpose(0, 1).flatten(1)
        norm.weight.uniform_(0.8, 1.2)
        norm.running_mean.copy_(0.5 * x.mean(1))
        # The floor keeps a nearly constant channel from amplifying rounding error.
        norm.running_var.copy_(x.square().mean(1) + 0.25 * x.square().mean())

    # Statistics of one image would let deep stacks explode on any other, so use a varied batch.
    example = inputs[key]
    others = [image(example.shape[-1])["pixel_values"] for _ in range(12)]
    batch = torch.cat([example, *others, *(torch.randn_like(example) for _ in range(8))])
    hooks = [m.register_forward_pre_hook(calibrate) for m in norms]
    model(**{**inputs, key: batch})
    for hook in hooks:
        hook.remove()


def tensors(output: Any) -> list[torch.Tensor]:
    """The tensors in a model output, in order."""
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return [t for item in output for t in tensors(item)]
    return []


# Example inputs


def token_ids(length: int = SEQ, batch: int = 1) -> torch.Tensor:
    return torch.randint(4, VOCAB - 1, (batch, length))


def text(batch: int = 1, pad_id: int = 0, eos_id: int | None = None) -> Inputs:
    """Right-padded text: the last three positions are masked out."""
    ids, mask = token_ids(batch=batch), torch.ones(batch, SEQ, dtype=torch.long)
    ids[:, -3:], mask[:, -3:] = pad_id, 0
    if eos_id is not None:
        ids[:, -4] = eos_id
    return {"input_ids": ids, "attention_mask": mask}


def prompt() -> Inputs:
    mask = torch.ones(1, SEQ, dtype=torch.long)
    return {"input_ids": token_ids(), "attention_mask": mask, "use_cache": False}


def text_pair(pad_id: int = 0) -> Inputs:
    return {**text(pad_id=pad_id), "decoder_input_ids": token_ids(8), "use_cache": False}


def image(size: int = 32) -> Inputs:
    """Noise over a coarse pattern, so that pooled features differ from image to image."""
    coarse = nn.functional.interpolate(torch.randn(1, 3, 2, 2), size=size, mode="bilinear")
    return {"pixel_values": coarse + 0.5 * torch.randn(1, 3, size, size)}


def waveform() -> Inputs:
    return {"input_values": torch.randn(1, 800)}


# Config fragments

BLOCKS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
TEXT = dict(BLOCKS, vocab_size=VOCAB, max_position_embeddings=64)
VISION = dict(BLOCKS, image_size=32, patch_size=8)
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = dict(TEXT, **TOKENS, num_key_value_heads=2, use_cache=False)
ENCODER_DECODER = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
SPEECH = dict(
    BLOCKS,
    vocab_size=32,
    conv_dim=(16, 16, 16),
    conv_stride=(5, 2, 2),
    conv_kernel=(10, 3, 3),
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=4,
)
LOCAL_GLOBAL = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
CLIP_EOS = VOCAB - 1
CLIP_TEXT = dict(TEXT, pad_token_id=0, bos_token_id=1, eos_token_id=CLIP_EOS, projection_dim=16)
CLIP_VISION = dict(VISION, projection_dim=16)

ZOO: dict[str, Entry] = {}


# Text encoders


@register(ZOO, "text-encoder")
def bert():
    segments = (torch.arange(SEQ) >= SEQ // 2).long()[None]
    return tf.BertModel(tf.BertConfig(**TEXT)), {**text(), "token_type_ids": segments}


@register(ZOO, "text-encoder")
def distilbert():
    config = tf.DistilBertConfig(
        vocab_size=VOCAB, dim=32, n_layers=2, n_heads=4, hidden_dim=64, max_position_embeddings=64
    )
    return tf.DistilBertModel(config), text()


@register(ZOO, "text-encoder")
def roberta():
    return tf.RobertaModel(tf.RobertaConfig(**TEXT)), text(pad_id=1)


@register(ZOO, "text-encoder")
def mpnet():
    return tf.MPNetModel(tf.MPNetConfig(**TEXT)), text(pad_id=1)


@register(ZOO, "text-encoder")
def modernbert():
    config = tf.ModernBertConfig(
        **TEXT, **TOKENS, cls_token_id=1, sep_token_id=2, local_attention=8
    )
    return tf.ModernBertModel(config), text()


@register(ZOO, "text-encoder")
def deberta_v2():
    config = tf.DebertaV2Config(
        **TEXT,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
    )
    return tf.DebertaV2Model(config), text()


@register(ZOO, "text-encoder")
def clip_text():
    return tf.CLIPTextModelWithProjection(tf.CLIPTextConfig(**CLIP_TEXT)), text(eos_id=CLIP_EOS)


# Image and text


@register(ZOO, "multimodal")
def clip():
    config = tf.CLIPConfig(text_config=CLIP_TEXT, vision_config=CLIP_VISION, projection_dim=16)
    return tf.CLIPModel(config), {**text(batch=2, eos_id=CLIP_EOS), **image()}


@register(ZOO, "multimodal")
def siglip():
    config = tf.SiglipConfig(text_config=dict(TEXT, **TOKENS), vision_config=dict(VISION))
    return tf.SiglipModel(config), {"input_ids": token_ids(batch=2), **image()}


# Vision


@register(ZOO, "vision")
def clip_vision():
    return tf.CLIPVisionModelWithProjection(tf.CLIPVisionConfig(**CLIP_VISION)), image()


@register(ZOO, "vision")
def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**VISION, num_labels=10)), image()


DINOV2 = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 8}


@register(ZOO, "vision")
def dinov2():
    # Released checkpoints are configured for 518 pixels and run at 224, which resizes the
    # position table bicubically. The sizes differ here too.
    return tf.Dinov2Model(tf.Dinov2Config(**DINOV2, image_size=48)), image(32)


@register(ZOO, "vision")
def depth_anything():
    backbone = tf.Dinov2Config(
        **DINOV2, image_size=32, out_indices=[1, 2], reshape_hidden_states=False
    )
    config = tf.DepthAnythingConfig(
        backbone_config=backbone,
        patch_size=8,
        reassemble_hidden_size=32,
        reassemble_factors=[2, 0.5],
        neck_hidden_sizes=[8, 16],
        fusion_hidden_size=16,
        head_hidden_size=8,
        depth_estimation_type="metric",
        max_depth=20,
    )
    return tf.DepthAnythingForDepthEstimation(config), image()


RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]}


@register(ZOO, "vision")
def resnet():
    return tf.ResNetForImageClassification(tf.ResNetConfig(**RESNET, num_labels=10)), image()


@register(ZOO, "vision")
def convnext():
    config = tf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
    return tf.ConvNextForImageClassification(config), image()


@register(ZOO, "vision")
def mobilenet_v2():
    config = tf.MobileNetV2Config(
        image_size=64, depth_multiplier=0.25, finegrained_output=False, num_labels=10
    )
    return tf.MobileNetV2ForImageClassification(config), image(64)


@register(ZOO, "vision")
def mobilevit():
    config = tf.MobileViTConfig(
        image_size=64,
        hidden_sizes=[16, 16, 16],
        neck_hidden_sizes=[8, 8, 16, 16, 24, 24, 32],
        num_attention_heads=2,
        expand_ratio=2.0,
        num_labels=10,
    )
    return tf.MobileViTForImageClassification(config), image(64)


@register(ZOO, "vision")
def swin():
    # Two blocks in the first stage, so that one of them uses shifted windows.
    config = tf.SwinConfig(
        image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 4], window_size=4, num_labels=10
    )
    return tf.SwinForImageClassification(config), image()


@register(ZOO, "vision")
def segformer():
    config = tf.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=32,
        num_labels=5,
    )
    return tf.SegformerForSemanticSegmentation(config), image()


@register(ZOO, "vision")
def detr():
    backbone = tf.ResNetConfig(**RESNET, out_features=["stage2"])
    config = tf.DetrConfig(**ENCODER_DECODER, backbone_config=backbone, num_queries=6, num_labels=5)
    return tf.DetrForObjectDetection(config), image()


# Audio


@register(ZOO, "audio")
def whisper():
    config = tf.WhisperConfig(
        **ENCODER_DECODER,
        **TOKENS,
        vocab_size=VOCAB,
        num_mel_bins=16,
        max_source_positions=20,
        max_target_positions=32,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        use_cache=False,
    )
    inputs = {"input_features": torch.randn(1, 16, 40), "decoder_input_ids": token_ids(8)}
    return tf.WhisperForConditionalGeneration(config), {**inputs, "use_cache": False}


@register(ZOO, "audio")
def wav2vec2():
    return tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**SPEECH)), waveform()


# Sequence to sequence


@register(ZOO, "seq2seq")
def t5():
    config = tf.T5Config(
        vocab_size=VOCAB, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, use_cache=False
    )
    return tf.T5ForConditionalGeneration(config), text_pair()


@register(ZOO, "seq2seq")
def bart():
    config = tf.BartConfig(
        **ENCODER_DECODER, vocab_size=VOCAB, max_position_embeddings=64, use_cache=False
    )
    return tf.BartForConditionalGeneration(config), text_pair(pad_id=1)


# Causal language models


@register(ZOO, "causal-lm")
def gpt2():
    config = tf.GPT2Config(
        **TOKENS, vocab_size=VOCAB, n_positions=64, n_embd=32, n_layer=2, n_head=4, use_cache=False
    )
    return tf.GPT2LMHeadModel(config), prompt()


@register(ZOO, "causal-lm")
def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)), prompt()


@register(ZOO, "causal-lm")
def mistral():
    return tf.MistralForCausalLM(tf.MistralConfig(**DECODER, sliding_window=8)), prompt()


@register(ZOO, "causal-lm")
def qwen2():
    return tf.Qwen2ForCausalLM(tf.Qwen2Config(**DECODER, tie_word_embeddings=True)), prompt()


@register(ZOO, "causal-lm")
def qwen3():
    return tf.Qwen3ForCausalLM(tf.Qwen3Config(**DECODER, head_dim=16)), prompt()


@register(ZOO, "causal-lm")
def gemma2():
    config = tf.Gemma2Config(**DECODER, **LOCAL_GLOBAL, head_dim=16, query_pre_attn_scalar=12)
    return tf.Gemma2ForCausalLM(config), prompt()


@register(ZOO, "causal-lm")
def gemma3_text():
    config = tf.Gemma3TextConfig(**DECODER, **LOCAL_GLOBAL, head_dim=16, query_pre_attn_scalar=12)
    return tf.Gemma3ForCausalLM(config), prompt()


@register(ZOO, "causal-lm")
def phi3():
    config = tf.Phi3Config(**DECODER, original_max_position_embeddings=64)
    return tf.Phi3ForCausalLM(config), prompt()
