"""Each layout's calling contract, and the forms that devices are known to run."""

from collections import Counter

import numpy as np
import pytest

import pippin
from pippin.checker import check_report
from pippin.layouts import parts
from pippin.package.layout import packages_at
from pippin.package.reader import read
from pippin.package.types import DType
from tests.support.language import (
    assert_matches,
    converted,
    random_tokens,
    reference_logits,
    tiny,
    token_errors,
)


def op_counts(function):
    return Counter(operation.type for operation in function.block.walk())


def shapes_of(features):
    return {
        feature.name: (str(feature.dtype), feature.ranges or feature.shape) for feature in features
    }


def weight_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("weight.bin"))


def test_gpu_contract(tmp_path):
    model = tiny()
    converted(model, tmp_path, context=48)
    package = pippin.load(tmp_path / "model.mlpackage")
    assert shapes_of(package.interface.inputs) == {
        "inputIds": ("int32", ((1, 1), (1, 48))),
        "causalMask": ("fp16", ((1, 1), (1, 1), (1, 48), (1, 48))),
    }
    cache = "fp16", (2, 1, 2, 48, 8)
    assert shapes_of(package.interface.states) == {"keyCache": cache, "valueCache": cache}
    assert shapes_of(package.interface.outputs) == {"logits": ("fp16", ())}

    tokens, state, rows = random_tokens(48), package.make_state(), []
    for start, end in ((0, 7), (7, 47), (47, 48)):
        mask = np.triu(np.full((end - start, end), -np.inf, np.float16), start + 1)
        inputs = {"inputIds": np.int32([tokens[start:end]]), "causalMask": mask[None, None]}
        rows.append(package.predict(inputs, state)["logits"][0])
    assert token_errors(np.concatenate(rows), reference_logits(model, tokens)).max() < 0.01


def test_gpu_layers_are_lean_and_fused(tmp_path):
    def counts(layers):
        converted(tiny(num_hidden_layers=layers), tmp_path, verify=False)
        return op_counts(read(tmp_path / "model.mlpackage").functions["main"])

    layer = counts(2) - counts(1)
    assert layer.total() <= 56
    assert (layer["scaled_dot_product_attention"], layer["write_state"]) == (1, 2)
    assert not {"cos", "gather", "tile"} & layer.keys()


def test_swift_is_exact_under_the_mask_that_swift_transformers_sends(tmp_path):
    model = tiny("mistral", sliding_window=4)
    converted(model, tmp_path, layout="swift", context=16)
    package = pippin.load(tmp_path / "model.mlpackage")
    tokens, state, rows = random_tokens(16), package.make_state(), []
    for start, end in [(0, 9), *((n, n + 1) for n in range(9, 16))]:
        mask = np.zeros((1, 1, 1, end + 1), np.float16)
        inputs = {"inputIds": np.int32([tokens[start:end]]), "causalMask": mask}
        rows.append(package.predict(inputs, state)["logits"][0])
    assert token_errors(np.concatenate(rows), reference_logits(model, tokens)).max() < 0.01


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A vocabulary too wide for the Neural Engine, tied and soft-capped."""
    folder = tmp_path_factory.mktemp("wide")
    model = tiny("gemma2", vocab_size=40_000, head_dim=8, sliding_window=8)
    return model, converted(model, folder, layout="ane", context=150), folder / "model.mlpackage"


@pytest.mark.parametrize("count", [1, 63, 64, 65, 150])
def test_ane_prompts_around_a_block(wide, count):
    model, package, _ = wide
    tokens = random_tokens(count, 40_000)
    assert token_errors(package.logits(tokens), reference_logits(model, tokens)).max() < 0.01


def test_ane_contract(wide):
    model, _, path = wide
    package = read(path)
    for name, block in (("prefill", 64), ("decode", 1)):
        embed, function, head = (package.functions[name + x] for x in ("_embed", "", "_head"))
        row = "fp16", (1, block, 32)
        assert shapes_of(embed.interface.inputs) == {"inputIds": ("int32", (1, block))}
        assert shapes_of(function.interface.inputs) == {
            "embeddings": row,
            "position": ("int32", (1,)),
            "causalMask": ("fp16", (1, 1, block, 150)),
        }
        assert shapes_of(function.interface.states) == {"kvCache": ("fp16", (4, 2, 150, 32))}
        assert not embed.interface.states and not head.interface.states
        assert shapes_of(head.interface.inputs) == {"hidden1": row}
        widths = {feature.name: feature.shape[-1] for feature in head.interface.outputs}
        assert widths == {"logits0": 13376, "logits1": 13376, "logits2": 13248}
        results = [result.tensor for op in function.block.walk() for result in op.outputs]
        assert all(result.dtype is not DType.FP32 and len(result.shape) <= 4 for result in results)
        assert not {"scaled_dot_product_attention", "tile"} & op_counts(function).keys()
    report = check_report(path, "cpu_and_ne")
    assert not [finding for finding in report.findings if finding.level == "error"]
    small = [finding for finding in report.findings if finding.rule == "N-SMALL"]
    assert not any("embed" in finding.function for finding in small)
    computing = [each for each in report.neural_engine if "embed" not in each.function]
    assert all(function.arithmetic_share > 0.99 for function in computing)
    assert weight_bytes(path) < 1.1 * 2 * model.num_parameters()


def test_tied_embeddings_are_stored_once(tmp_path):
    model = tiny(vocab_size=8192, tie_word_embeddings=True)
    converted(model, tmp_path, verify=False)
    assert weight_bytes(tmp_path) < 1.05 * 2 * model.num_parameters()


def test_a_model_over_the_limits_is_cut_between_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_BYTES", 50_000)
    model = tiny(num_hidden_layers=5)
    assert_matches(converted(model, tmp_path, layout="ane"), model)
    paths = packages_at(tmp_path / "model.mlpackage")
    assert len(paths) == 3
    outputs = [shapes_of(read(path).functions["decode"].interface.outputs) for path in paths]
    assert outputs[:2] == [{"hidden1": ("fp16", (1, 1, 32))}, {"hidden2": ("fp16", (1, 1, 32))}]
    with pytest.raises(pippin.PippinError, match=r"in 3 parts.*folder"):
        pippin.load_lm(paths[1])


def test_positions_past_what_fp16_counts_are_exact(tmp_path):
    model = tiny(num_hidden_layers=1, max_position_embeddings=4096)
    tokens = random_tokens(2200)
    actual = converted(model, tmp_path, context=2200, verify=False).logits(tokens)
    assert token_errors(actual, reference_logits(model, tokens)).max() < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 0}, "context must be"),
        ({"layout": "ane", "context": 20_000}, "at most 16384"),
        ({"layout": "ane", "precision": "float32"}, "only in float16"),
        ({"layout": "ane", "parts": 9}, "1 to 4 parts"),
        ({"parts": 2}, "Only the ane layout"),
        ({"target": "ios17"}, "ios18"),
    ],
)
def test_impossible_options(options, message, tmp_path):
    with pytest.raises(pippin.PippinError, match=message):
        converted(tiny(), tmp_path, **options)


def test_a_context_past_the_learned_positions(tmp_path):
    with pytest.raises(pippin.PippinError, match="fewer than 65 positions"):
        converted(tiny("gpt2"), tmp_path, context=65)
