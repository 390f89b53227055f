"""The bytes that a token and a prompt move, against the least that they must."""

import numpy as np
import pytest

import pippin
from pippin.checker import check_report
from pippin.checker.traffic import traffic
from pippin.generation import from_models
from pippin.layouts import caches
from pippin.package import bandwidth
from pippin.package.constant import Constant
from pippin.package.language_model import MASKED
from pippin.package.reader import read
from pippin.runtime.portable import PortableEngine
from tests.support.causal_types import tiny_of
from tests.support.language import (
    conversation_errors,
    converted,
    random_tokens,
    reference_logits,
    tiny,
    token_errors,
)

CONTEXT = 2048
# SmolLM2's layer. Its activations weigh more beside its weights than a larger model's do.
LAYER = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": True,
}


def cache_bytes(config, tokens):
    return 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * tokens


@pytest.fixture(scope="module")
def source():
    return tiny(**LAYER, num_hidden_layers=2, vocab_size=2048)


@pytest.fixture(scope="module")
def gpu(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    converted(source, folder, context=CONTEXT, verify=False)
    return read(folder / "model.mlpackage")


@pytest.mark.parametrize("tokens", [128, 512, CONTEXT])
def test_gpu_decoding_moves_little_more_than_its_weights_and_live_cache(source, gpu, tokens):
    counted = traffic(gpu, inputs={"inputIds": (1, 1), "causalMask": (1, 1, 1, tokens)})
    weights, cache = 2 * source.num_parameters(), cache_bytes(source.config, tokens)
    assert counted.is_exact
    assert weights + cache <= counted.moved <= 1.1 * weights + cache


@pytest.fixture
def calls(monkeypatch):
    """The name of each function that runs, with the shapes of its outputs."""
    made, run = [], PortableEngine.run

    def recorded(self, function, *arguments):
        outputs = run(self, function, *arguments)
        made.append((function, {name: tuple(x.shape) for name, x in outputs.items()}))
        return outputs

    monkeypatch.setattr(PortableEngine, "run", recorded)
    return made


@pytest.mark.parametrize(("layout", "rows"), [("gpu", 1), ("ane", 1), ("swift", 150)])
def test_a_prompt_pays_for_one_row_of_logits(layout, rows, calls, tmp_path):
    model, tokens = tiny("gemma2", head_dim=8, sliding_window=8), random_tokens(150)
    package = converted(model, tmp_path, layout=layout, context=256, verify=False)
    expected = reference_logits(model, tokens)
    assert list(package.stream(tokens, 1, temperature=0).token_ids()) == [expected[-1].argmax()]
    assert sum(shapes["logits"][1] for _, shapes in calls if "logits" in shapes) == rows
    assert token_errors(package.session().advance(tokens), expected[-1]) < 0.01
    assert token_errors(package.logits(tokens), expected).max() < 0.01


def test_the_gpu_head_reads_only_the_tokens_that_the_mask_has_rows_for(source, gpu):
    every, one = (
        traffic(gpu, inputs={"inputIds": (1, 512), "causalMask": (1, 1, rows, 512)}).moved
        for rows in (512, 1)
    )
    assert every - one >= 511 * 2 * (source.config.vocab_size + source.config.hidden_size)

    package, tokens = pippin.runtime.from_model(gpu), random_tokens(9)
    mask = np.triu(np.full((1, 1, 3, 9), MASKED, np.float16), 7)
    inputs = {"inputIds": np.int32([tokens]), "causalMask": mask}
    (logits,) = package.predict(inputs, package.make_state())["logits"]
    assert token_errors(logits, reference_logits(source, tokens)[-3:]).max() < 0.01


def test_a_short_text_on_the_neural_engine_pays_for_a_short_context(calls, tmp_path):
    model = tiny(max_position_embeddings=4096, num_hidden_layers=1, vocab_size=1000)
    converted(model, tmp_path, layout="ane", context=4096, verify=False)
    package = read(tmp_path / "model.mlpackage")
    rungs = ["decode_512", "decode_1024", "decode_2048", "decode"]
    read_bytes = [traffic(package, name).state for name in rungs]
    assert np.diff(read_bytes).tolist() == [cache_bytes(model.config, n) for n in (512, 1024, 2048)]
    assert len({tuple(package.functions[name].interface.states) for name in rungs}) == 1
    for name in rungs:
        operands = (x for op in package.functions[name].block.walk() for x in op.operands())
        assert not any(isinstance(x, Constant) and 1000 in x.shape for x in operands)

    session = from_models([package]).session()
    session.advance(random_tokens(511))
    del calls[:]
    session.advance([1]), session.advance([1])
    assert [name for name, _ in calls if name in rungs] == rungs[:2]


@pytest.mark.parametrize(
    ("model_type", "parts"), [("llama", 3), ("gpt_oss", 1), ("bloom", 1), ("jamba", 1)]
)
def test_every_rung_is_verified_and_right(model_type, parts, calls, tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "_FIRST_RUNG", 72)
    model = tiny_of(model_type)
    package = converted(model, tmp_path, layout="ane", context=220, parts=parts)
    assert package.driver.ladder == [72, 144, 220]
    written = {name for part in package.driver.parts for name in part.package.functions}
    assert {name for name, _ in calls} == written
    for prompt in (70, 140):
        assert np.quantile(conversation_errors(package, model, prompt), 0.95) < 0.01


@pytest.mark.parametrize("compress", [None, pippin.Compression("int8", method="round")])
def test_no_weight_on_the_neural_engine_has_a_slow_size(compress, tmp_path, monkeypatch):
    # At this scale, 512 x 256 is slow in fp16 and in int8, as Llama 3.2 1B's 8192 x 2048 is.
    monkeypatch.setattr(bandwidth, "_PERIOD", 8192)
    monkeypatch.setattr(bandwidth, "_MARGIN", 128)
    model = tiny(hidden_size=256, intermediate_size=512, vocab_size=512, tie_word_embeddings=True)

    def slow_layers(layout):
        converted(model, tmp_path, layout=layout, compress=compress)
        findings = check_report(tmp_path / "model.mlpackage", "cpu_and_ne").findings
        return [finding for finding in findings if finding.rule == "N-STREAM"]

    assert slow_layers("gpu")
    assert not slow_layers("ane")


def test_rungs_share_their_compressed_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "_FIRST_RUNG", 72)
    # With no rotation after it, the scale of the queries is folded into their weights.
    model = tiny(
        "opt", hidden_size=64, ffn_dim=64, max_position_embeddings=128, word_embed_proj_dim=64
    )
    options = {"compress": "w8a8", "calibration": [random_tokens(64, seed=n) for n in range(6)]}
    converted(model, tmp_path, layout="ane", context=128, **options)
    functions = read(tmp_path / "model.mlpackage").functions
    rungs = [list(functions[name].block.walk()) for name in ("prefill_72", "prefill")]
    assert all(any(op.type == "quantize" for op in ops) for ops in rungs)
    first, second = (
        [op.operand("data").array() for op in ops if op.type.startswith("constexpr")]
        for ops in rungs
    )
    assert first and all(map(np.array_equal, first, second))
