"""A tiny model of each type in transformers' causal-LM mapping, made by shrinking its defaults."""

import re

import torch
import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.zoo import randomize

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

# The first pattern that matches the whole name of an integer setting gives its value.
SIZES = {
    r".*vocab_size.*": 128,
    r".*_token_(id|index)|.*_index": None,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_head": 8,
    r"encoder_hash_byte_group_vocab": 128,
    r"hidden_size_global": 32,
    r"(mamba_)?n_groups|mamba_ngroups|n_group|topk_group|num_expert_groups?": 1,
    r".*(d_state|state_size|dt_rank|time_step_rank)": 4,
    r".*chunk_size|(sliding|attention)_window(_size)?|window_size": 8,
    r".*(key_value|kv|linear_num_key)_heads": 2,
    r".*_heads?|num_heads": 4,
    r"qk_(rope|nope)_head_dim": 8,
    r"qk_head_dim": 16,
    r".*(head_dim|d_head|head_size|kv_channels|headdim)|hidden_size_per_layer_input": 8,
    r"rotary_dim": 4,
    r".*_rank": 16,
    r"(num_)?experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|num_selected_experts": 2,
    r".*shared_experts?": 1,
    r".*_experts|.*expert_num": 4,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_inner|n_inner|dff|d_ff).*": 48,
    r"mamba_d_ssm": 64,
    r"attention_hidden_size": 64,
    r".*hidden_size|.*embed_dim|d_model|n_embd|emb_dim|.*embedding_(size|dim)": 32,
    r"word_embed_proj_dim|lru_width|adapter_(in_dim|out_dim|input_size)": 32,
    r"first_k_dense_replace|num_dense_layers|depth": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
LAYERS = r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_blocks"
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
LATENT = {"head_dim": 16}
# What shrinking does not get right, or the defaults leave out.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 1, 1],
            }
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "initializer_range": 1.0,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    },
    "dots3_note": {"text_config": LATENT},
    "dots3_note_text": LATENT,
    "kolibri1_1": {
        "kv_source_layers": None,
        "index_layers": None,
        "index_num_heads": 2,
        "head_dim": 16,
    },
    "zamba2": {"n_mamba_heads": 8},
    "zamba": {
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "num_hidden_layers": 3,
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": HYBRID,
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds_dim": [16, 16]},
    "xlnet": {"d_head": 8},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(settings):
    """The settings that differ in a tiny model, which keeps a layer of each kind."""
    depth = next((v for k, v in settings.items() if re.fullmatch(LAYERS, k) and v), 0)
    by_layer = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth > 2}
    kinds = [
        repr([v[n] for v in by_layer.values() if len(set(map(repr, v))) < 5]) for n in range(depth)
    ]
    kept = sorted({*range(min(depth, 2)), *map(kinds.index, kinds)})[:4]
    small = {}
    for name, value in settings.items():
        if name in by_layer:
            small[name] = [value[n] for n in kept]
        elif name == "per_layer_config" and value:
            layers = {int(layer): own | _shrunk(own) for layer, own in value.items()}
            small[name] = {kept.index(n): own for n, own in layers.items() if n in kept}
        elif isinstance(value, dict) and name.endswith(("_config", "coder")):
            small[name] = value | _shrunk(value)
        elif name == "is_decoder":
            small[name] = True
        elif name.endswith("_token_id") and isinstance(value, list):
            small[name] = 2
        elif type(value) is not int:
            continue
        elif re.fullmatch(LAYERS, name):
            small[name] = len(kept) or 2
        elif pattern := next((p for p in SIZES if re.fullmatch(p, name)), None):
            small[name] = min(value, 127 if SIZES[pattern] is None else SIZES[pattern])
    if settings.get("num_key_value_heads", 0) == settings.get("num_attention_heads", -1):
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def tiny_of(model_type, **changes):
    settings = _shrunk(tf.AutoConfig.for_model(model_type).to_dict())
    for name, value in (SETTINGS.get(model_type, {}) | changes).items():
        is_nested = isinstance(value, dict) and name.endswith("_config")
        settings[name] = settings.get(name, {}) | value if is_nested else value
    config = tf.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        assert tf.AutoModelForCausalLM.from_config(config).num_parameters() < 3e7, "not tiny"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = tf.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", dtype=torch.float32
        )
        randomize(model.eval(), {})
    return model
