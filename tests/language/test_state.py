"""Each kind of state has its own size, and survives padding, rewinding and failed calls."""

import math

import numpy as np
import pytest

import pippin
from pippin.checker import check_report
from pippin.generation import from_models
from pippin.package.constant import Constant
from pippin.package.language_model import LanguageModel
from pippin.package.reader import read
from tests.support.causal_types import tiny_of
from tests.support.language import (
    byte_tokenizer,
    conversation_errors,
    converted,
    random_tokens,
    reference_logits,
    tiny,
    token_errors,
)
from tests.support.zoo import LOCAL_GLOBAL

CONTEXT = 320
LAYOUTS = ["gpu", "ane"]
# A ring buffer beside a whole cache; a scan, a convolution and a cache.
KINDS = {
    "window": lambda: tiny("gemma3_text", **LOCAL_GLOBAL, head_dim=8, max_position_embeddings=4096),
    "hybrid": lambda: remembering(tiny_of("bamba")),
}


def remembering(model):
    """With slow decay, so that a wrong state shows for many tokens."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-5, -2)
    return model


@pytest.fixture(scope="module", params=[(k, layout) for k in KINDS for layout in LAYOUTS], ids=str)
def pair(request, tmp_path_factory):
    kind, layout = request.param
    model, folder = KINDS[kind](), tmp_path_factory.mktemp(kind)
    return model, converted(model, folder, layout=layout, context=CONTEXT, verify=False)


def assert_continues(session, model, tokens):
    kept = len(session.tokens)
    actual = session.feed(tokens[kept:])
    assert token_errors(actual, reference_logits(model, tokens)[kept:]).max() < 0.02


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "model_type",
    [
        "mamba",
        "mamba2",
        "falcon_h1",
        "qwen3_5_text",
        "kimi_linear",
        "zaya",
        "inkling_text",
        "roberta",
    ],
)
def test_each_kind_of_layer(model_type, layout, tmp_path):
    model = remembering(tiny_of(model_type))
    package = converted(
        model, tmp_path, layout=layout, parts=2 if layout == "ane" else 1, context=96, verify=False
    )
    errors = conversation_errors(package, model)
    # Rounding may send a token to another expert.
    assert np.quantile(errors, 0.8) < 0.02
    assert len(list(package.session().feed_in_runs(random_tokens(64)))) == 1
    report = check_report(
        tmp_path / "model.mlpackage" / ("part2.mlpackage" if layout == "ane" else "")
    )
    # Routers bring a `select` of their own.
    assert not [
        finding.rule
        for finding in report.findings
        if finding.rule.startswith("H-") and "gate" not in finding.module
    ]


def test_any_order_of_feeding_and_rewinding(pair):
    model, package = pair
    random, session = np.random.default_rng(0), package.session()
    for turn in range(40):
        back = random.choice([0, 0, 0, 1, 3, 63, 64, 65, 66, 150])
        shared = session.tokens[: max(len(session.tokens) - back, 0)][: CONTEXT - 1]
        new = random_tokens(random.choice([1, 1, 2, 30, 64, 65, 140]), seed=turn)
        tokens = (shared + new)[:CONTEXT]
        kept = session.keep_prefix(tokens[:-1])
        assert session.tokens == tokens[:kept]
        assert kept >= len(shared) or back or len(shared) == CONTEXT - 1
        assert_continues(session, model, tokens)


def test_a_prompt_is_kept_when_its_reply_is_replaced(pair):
    model, package = pair
    prompt, session = random_tokens(128), package.session()
    session.feed(prompt)
    for token in range(9):
        session.feed([token])
    assert session.keep_prefix(np.array([*prompt, 50, 51])) == 128
    assert_continues(session, model, [*prompt, 50, 51])


def test_a_call_that_fails_midway_leaves_the_session_right(pair):
    model, package = pair
    tokens, session = random_tokens(200), package.session()
    session.feed(tokens[:100])

    def interrupt(operation, _values):
        if operation.name == "logits":
            raise KeyboardInterrupt

    session.observer = interrupt
    with pytest.raises(KeyboardInterrupt):
        session.feed(random_tokens(150, seed=2))
    session.observer = None
    assert_continues(session, model, tokens)


def state_sizes(model, folder, layout, context):
    converted(model, folder, layout=layout, context=context, verify=False)
    package = read(folder / "model.mlpackage")
    interface = package.functions[package.default_function].interface
    sizes = {each.name: math.prod(each.shape) for each in (*interface.inputs, *interface.states)}
    return {
        name: (info.kind, info.window, sizes[name])
        for name, info in LanguageModel.read(package).contract.states.items()
    }


def test_a_sliding_window_layer_holds_its_window(tmp_path):
    whole, ring = ("positional", None, 2 * 4096 * 8), ("positional", 8, 2 * (8 + 64) * 8)
    assert state_sizes(KINDS["window"](), tmp_path, "gpu", 4096) == {
        "keyCache": whole,
        "valueCache": whole,
        "keyCache2": ring,
        "valueCache2": ring,
    }
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    model = tiny("gemma3_text", **layers, sliding_window=8, head_dim=32)
    assert state_sizes(model, tmp_path, "ane", 1024) == {
        "kvCache": ("positional", 8, 2 * 2 * 2 * 1024 * 32)
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_short_convolution_holds_its_taps(layout, tmp_path):
    model = tiny("lfm2", layer_types=["conv", "full_attention"], conv_L_cache=3)
    assert state_sizes(model, tmp_path, layout, 512)["recurrentState0"] == ("recurrent", None, 64)


def test_the_taps_of_a_short_convolution_are_not_compressed(tmp_path):
    model = tiny("lfm2", layer_types=["conv", "full_attention"], hidden_size=384)
    converted(model, tmp_path, layout="ane", compress="palette8", verify=False)
    operations = read(tmp_path / "model.mlpackage").functions["decode"].block.operations
    (convolution,) = (operation for operation in operations if operation.type == "conv")
    assert isinstance(convolution.operand("weight"), Constant)


def test_recurrent_state_does_not_drift_on_the_gpu(tmp_path):
    model = tiny_of("mamba2")
    for layer in model.backbone.layers:
        layer.mixer.A_log.data.fill_(-5)
    tokens = [7] * 1200
    session = converted(model, tmp_path, context=1200, verify=False).session()
    (*_, last) = (session.feed([token]) for token in tokens)
    assert token_errors(last, reference_logits(model, tokens)[-1:]).max() < 0.005


def test_swift_transformers_can_send_a_prompt_longer_than_a_ring(tmp_path):
    model = KINDS["window"]()
    package = converted(model, tmp_path, layout="swift", context=CONTEXT)
    assert conversation_errors(package, model, prompt=200).max() < 0.01
    with pytest.raises(pippin.PippinError, match=r"at most 64 tokens in a call.*gpu layout"):
        converted(tiny_of("mamba"), tmp_path, layout="swift", context=CONTEXT)


def test_decoding_computes_only_the_chosen_experts(tmp_path):
    model = tiny("mixtral", num_local_experts=16, num_experts_per_tok=2)
    package, products = converted(model, tmp_path, verify=False), []

    def observe(operation, values):
        if operation.type == "matmul" and operation.name.startswith("model_layers_0_mlp_experts"):
            products.append(values[0].shape)

    package.session(observe).feed([5])
    assert (2, 1, 2 * model.config.intermediate_size) in products
    assert not any(16 in shape for shape in products)
    for compress, bits in ((None, 16), ("int8", 8)):
        report = pippin.convert(model, path=tmp_path / "m.mlpackage", compress=compress)
        size = sum(file.stat().st_size for file in report.path.rglob("weight.bin"))
        assert size < 1.15 * model.num_parameters() * bits / 8


def test_sparse_attention_converts_as_far_as_it_sees_every_token(tmp_path):
    model = tiny_of("deepseek_v32", index_topk=40)
    package = converted(model, tmp_path, context=40, precision="float32")
    assert np.median(conversation_errors(package, model, prompt=30)) < 0.002
    with pytest.raises(pippin.Refused, match="context of at most 40"):
        converted(model, tmp_path, context=41)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chat_with_a_hybrid_checkpoint_in_bfloat16(layout, tmp_path):
    remembering(tiny_of("falcon_h1", vocab_size=259)).bfloat16().save_pretrained(
        tmp_path / "source"
    )
    byte_tokenizer().save_pretrained(tmp_path / "source")
    package = converted(tmp_path / "source", tmp_path, layout=layout, context=CONTEXT)
    chat = package.chat()
    chat.send("Hello", 8)
    reply = chat.stream("And more", 8)
    assert "".join(reply) == package.generate(chat.messages[:-1], 8)
    assert reply.cached_tokens > 0


def test_a_damaged_contract_is_named(tmp_path):
    converted(tiny_of("mamba"), tmp_path, layout="ane", verify=False)
    package = read(tmp_path / "model.mlpackage")
    about = LanguageModel.read(package)
    about.contract.states["recurrentState0"].output = "elsewhere"
    about.store(package)
    with pytest.raises(pippin.PippinError, match=r"damaged.*no elsewhere"):
        from_models([package])


def test_the_stand_ins_are_gone_after_converting(tmp_path):
    from transformers.models.mamba import modeling_mamba

    before = modeling_mamba.mamba_selective_scan
    converted(tiny_of("mamba"), tmp_path, verify=False)
    assert modeling_mamba.mamba_selective_scan is before
