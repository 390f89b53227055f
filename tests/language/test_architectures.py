"""Every way in which models differ is either right, in each layout, or refused with its reason."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf

import pippin
from tests.support.language import assert_matches, converted, tiny
from tests.support.zoo import DECODER, LOCAL_GLOBAL, ZOO, randomize

CAUSAL = [name for name, entry in ZOO.items() if entry.kind == "causal-lm"]
THETA = {"rope_theta": 1e4}
LONGROPE = THETA | {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 32,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
TRAITS = {
    "llama3 rope": (
        "llama",
        {
            "rope_parameters": THETA
            | {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 16,
            }
        },
    ),
    "dynamic rope": ("llama", {"rope_parameters": THETA | {"rope_type": "dynamic", "factor": 2.0}}),
    "partial rotary, parallel blocks": ("gpt_neox", {}),
    "interleaved rotary": ("cohere", {}),
    "positions from the mask": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "chunks and position-scaled queries": (
        "llama4_text",
        {
            "head_dim": 8,
            "moe_layers": [],
            "intermediate_size_mlp": 64,
            "attention_chunk_size": 8,
            "floor_scale": 4,
            "no_rope_layers": [1, 0],
        },
    ),
    "latent attention": (
        "minicpm3",
        {
            "num_key_value_heads": 4,
            "kv_lora_rank": 16,
            "q_lora_rank": 16,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
            "v_head_dim": 12,
        },
    ),
    "shared keys, two head sizes": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "layer_types": LOCAL_GLOBAL["layer_types"] * 2,
            "sliding_window": 8,
            "num_kv_shared_layers": 2,
            "head_dim": 4,
            "global_head_dim": 8,
            "vocab_size_per_layer_input": 128,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "a buffer that is cast at each call": ("ctrl", {"dff": 64}),
    "own attention, local and global": (
        "gpt_neo",
        {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    ),
    "own attention, heads as a batch": ("xglm", {"ffn_dim": 64}),
    "ALiBi in the product": ("bloom", {}),
    "ALiBi from a table": ("mpt", {"max_seq_len": 2048}),
    "short convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


@pytest.mark.parametrize("layout", ["gpu", "swift", "ane"])
@pytest.mark.parametrize("name", CAUSAL)
def test_zoo(name, layout, tmp_path):
    model, _ = ZOO[name].build()
    package = converted(model, tmp_path, layout=layout)
    model.set_attn_implementation("eager")
    assert_matches(package, model)


@pytest.mark.parametrize("options", [{}, {"layout": "ane", "parts": 3}], ids=["gpu", "ane"])
@pytest.mark.parametrize("trait", TRAITS)
def test_trait(trait, options, tmp_path):
    model_type, settings = copy.deepcopy(TRAITS[trait])
    model = tiny(model_type, **settings)
    assert_matches(converted(model, tmp_path, **options), model)


@pytest.mark.parametrize("layout", ["gpu", "ane"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("mixtral", EXPERTS), ("gpt_oss", EXPERTS | LOCAL_GLOBAL | {"head_dim": 8})],
    ids=["experts", "biased experts, sinks, yarn"],
)
def test_mixture_of_experts(model_type, settings, layout, tmp_path):
    model = tiny(model_type, **settings)
    # Rounding may send a token to another expert, which verification allows for by itself.
    assert_matches(converted(model, tmp_path, layout=layout), model, summary=np.median)


def test_the_text_half_of_a_vision_language_checkpoint(tmp_path):
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    config = tf.Gemma3Config(
        text_config=DECODER | LOCAL_GLOBAL | {"head_dim": 8},
        vision_config=vision | {"intermediate_size": 16, "image_size": 32},
        mm_tokens_per_image=4,
    )
    model = tf.Gemma3ForConditionalGeneration(config).eval()
    randomize(model, {})
    model.save_pretrained(tmp_path / "checkpoint")
    assert_matches(converted(tmp_path / "checkpoint", tmp_path), model)


@pytest.mark.parametrize("layout", ["gpu", "ane"])
def test_a_mask_that_reads_a_table_of_image_tokens(layout, tmp_path):
    text = DECODER | LOCAL_GLOBAL | {"head_dim": 8, "global_head_dim": 8}
    config = tf.AutoConfig.for_model("gemma4_unified", text_config=text)
    model = tf.AutoModelForCausalLM.from_config(config).eval()
    assert_matches(converted(model, tmp_path, layout=layout), model)


def test_long_rope_converts_up_to_where_it_switches(tmp_path):
    model = tiny("phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=32)
    model(torch.ones(1, 40, dtype=torch.long))  # Leaves the long frequencies in place.
    assert_matches(converted(model, tmp_path, context=32), model, count=32)
    with pytest.raises(pippin.Refused, match=r"longrope.*context of at most 32"):
        converted(model, tmp_path, context=33)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("rwkv", {}, "it is recurrent"),
        ("doge", {}, "mask"),
        ("bert", {"is_decoder": False}, "run of tokens that ends with their own|not causal"),
    ],
)
def test_refused_with_the_reason(model_type, settings, reason, tmp_path):
    with pytest.raises(pippin.Refused, match=reason):
        converted(tiny(model_type, **settings), tmp_path, verify=False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x + x.mean(1, keepdim=True), "between tokens"),
        (lambda x: x + x.roll(1, 1), "between tokens"),
        (lambda x: x + F.pad(x, (0, 0, 1, -1)), "between tokens"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "between tokens"),
        (lambda x: attend(x, lambda scores, far: scores * far), "between tokens"),
        (lambda x: attend(x, lambda scores, far: (scores / 50).tanh() * 50), "between tokens"),
        (lambda x: attend(x, lambda scores, far: scores / x.shape[1]), "between tokens"),
        (lambda x: attend(x, lambda scores, far: scores - 1e9 * (far % 2)), "between tokens"),
        (lambda x: x * x.shape[1], "between tokens"),
        (lambda x: x * torch.arange(x.shape[1]).flip(0)[:, None], "as the text grows"),
    ],
)
def test_what_a_cache_cannot_follow_is_refused_without_verification(change, reason, tmp_path):
    model = tiny(num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _args, output: change(output))
    with pytest.raises(pippin.Refused, match=rf"model\.layers\.0.*{reason}"):
        converted(model, tmp_path, verify=False)


def distances(x):
    positions = torch.arange(x.shape[1])
    return positions[:, None] - positions


def attend(x, steps):
    scores = steps(x @ x.mT / 8, distances(x))
    return scores.masked_fill(distances(x) < 0, -torch.inf).softmax(-1) @ x


@pytest.mark.parametrize(
    "change",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.05),
        lambda x: F.scaled_dot_product_attention(x, x, x, distances(x) // 5 == 0),
        lambda x: attend(x, lambda scores, far: scores / 3 - far / 4),
        lambda x: attend(x, lambda scores, far: scores + far.sin()),
    ],
)
def test_attention_is_found_wherever_a_model_computes_it(change, tmp_path):
    model = tiny(num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _args, output: change(output))
    assert_matches(converted(model, tmp_path, verify=False), model)


def test_a_buffer_that_changes_is_refused(tmp_path):
    model = tiny(num_hidden_layers=1)
    model.model.norm.calls = torch.nn.Buffer(torch.zeros(1))
    model.model.norm.register_forward_hook(lambda norm, _args, output: output + norm.calls.add_(1))
    with pytest.raises(pippin.Refused, match=r"changes the buffer .*calls"):
        converted(model, tmp_path, verify=False)
