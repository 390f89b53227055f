"""A tiny model of each encoder-decoder in transformers, and how its package is compared."""

import numpy as np
import torch
import transformers as tf
from transformers.models.auto import modeling_auto

from tests.support.causal_types import _shrunk
from tests.support.language import byte_tokenizer, random_tokens, token_errors
from tests.support.zoo import randomize

MAPPINGS = {
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
JOINED = {
    "encoder-decoder": ("bert", "gpt2"),
    "speech-encoder-decoder": ("wav2vec2", "bart"),
    "vision-encoder-decoder": ("vit", "trocr"),
}
T5 = {"d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0}
# What shrinking does not get right, or the defaults leave out.
SETTINGS = {
    **dict.fromkeys(["t5", "mt5", "umt5", "longt5", "switch_transformers", "pop2piano"], T5),
    "cohere_asr_v2": {
        "alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 1}
    },
    "florence2": {
        "vision_config": {
            "embed_dim": [8] * 4,
            "num_heads": [2] * 4,
            "num_groups": [2] * 4,
            "projection_dim": 32,
        }
    },
    "moonshine": dict.fromkeys(["encoder_num_key_value_heads", "decoder_num_key_value_heads"], 4),
    "moonshine_streaming": {"num_key_value_heads": 4},
    "pix2struct": {"text_config": T5, "vision_config": {"d_kv": 8, "patch_embed_hidden_size": 768}},
    "pp_formulanet": {"vision_config": {"image_size": 64, "post_conv_out_channels": 32}},
    "speecht5": {"conv_dim": [8] * 7, "vocab_size": 128},
    "wav2vec2": {"conv_dim": [8] * 7},
    "vit": {"image_size": 64, "patch_size": 16},
    "whisper": {"max_source_positions": 50, "suppress_tokens": None, "begin_suppress_tokens": None},
}


def _config(model_type, vocabulary=None, **changes):
    if model_type in JOINED:
        encoder, decoder = JOINED[model_type]
        parts = _config(encoder, is_decoder=False), _config(decoder, vocabulary)
        return tf.CONFIG_MAPPING[model_type].from_encoder_decoder_configs(
            *parts, decoder_start_token_id=1, pad_token_id=0
        )
    defaults = tf.AutoConfig.for_model(model_type).to_dict()
    settings = _shrunk(defaults)
    if defaults.get("is_encoder_decoder"):
        settings.pop("is_decoder", None)
    for name, value in (SETTINGS.get(model_type, {}) | changes).items():
        is_nested = isinstance(value, dict) and isinstance(defaults.get(name), dict)
        settings[name] = settings.get(name, defaults[name]) | value if is_nested else value
    if vocabulary:
        settings.get("text_config", settings)["vocab_size"] = vocabulary
    return tf.AutoConfig.for_model(model_type, **settings)


def tiny_seq2seq(model_type, mapping="seq2seq", **changes):
    return randomized(getattr(tf, MAPPINGS[mapping][model_type]), _config(model_type, **changes))


def randomized(kind, config):
    with torch.device("meta"):
        assert kind(config).num_parameters() < 3e7, "not tiny"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32)
        randomize(model.eval(), {})
        for name, weight in model.named_parameters():
            if name.endswith(".q.weight"):  # T5 does not scale its scores.
                weight *= 0.3
    return model


def text_source(length, seed=2):
    return {"input_ids": torch.tensor([random_tokens(length, 100, seed)]) + 4}


def decoding_errors(package, model, source, reference_source=None):
    """Each token's error in a prompt, single steps, and a second text that shares a prefix."""
    tokens = [token + 4 for token in random_tokens(40, 100)]
    first, second = tokens[:30], tokens[:17] + tokens[-10:]
    session = package.session(source=source)
    rows = [session.feed(first[:11]), *(session.feed([token]) for token in first[11:])]
    kept = session.keep_prefix(second)
    rows.append(session.feed(second[kept:]))

    def one_pass(text):
        with torch.no_grad():
            inputs = reference_source or source
            output = model(**inputs, decoder_input_ids=torch.tensor([text]), use_cache=False)
        return output.logits[0].numpy()

    expected = np.concatenate([one_pass(first), one_pass(second)[kept:]])
    return token_errors(np.concatenate(rows), expected)


def picture_pair(model_type):
    """An encoder-decoder that reads pictures, and its processor."""
    tokenizer, changes = byte_tokenizer(None), {}
    size = {"size": {"height": 64, "width": 64}}
    if model_type == "florence2":
        backend, named = tokenizer.backend_tokenizer, tokenizer.special_tokens_map
        tokenizer = type(tokenizer)(tokenizer_object=backend, **named, image_token="<image>")
        images = tf.CLIPImageProcessor(**size, do_center_crop=False, image_seq_length=5)
        processor = tf.Florence2Processor(images, tokenizer)
        changes = {"image_token_id": tokenizer.image_token_id}
    elif model_type == "pix2struct":
        images = tf.Pix2StructImageProcessor(max_patches=48)
        processor = tf.Pix2StructProcessor(images, tokenizer)
    else:
        processor = tf.TrOCRProcessor(tf.ViTImageProcessor(**size), tokenizer)
    return tiny_seq2seq(model_type, "image", vocabulary=264, **changes), processor
