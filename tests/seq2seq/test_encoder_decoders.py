"""Encoder-decoders: the encoder runs once, and the decoder keeps a cache."""

from collections import Counter

import numpy as np
import pytest
import torch

import pippin
from pippin.package.reader import read
from tests.support.language import byte_tokenizer, converted
from tests.support.seq2seq_types import decoding_errors, text_source, tiny_seq2seq

SMALL = {"context": 64, "sizes": {"source": [16, 48]}}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """The model, and the folder of its checkpoint and package."""
    model, folder = tiny_seq2seq("t5", vocab_size=260), tmp_path_factory.mktemp("t5")
    for each in (model, byte_tokenizer(None)):
        each.save_pretrained(folder / "source")
    pippin.convert(folder / "source", path=folder / "t5.mlpackage", **SMALL)
    return model, folder


@pytest.fixture(scope="module")
def package(t5):
    return pippin.load_lm(t5[1] / "t5.mlpackage")


@pytest.mark.parametrize("length", [1, 16, 17, 48])
def test_a_source_of_any_length_decodes_like_one_pass(t5, package, length):
    assert decoding_errors(package, t5[0], text_source(length)).max() < 0.01


@pytest.mark.parametrize(("model_type", "options"), [("bart", {}), ("t5", {"parts": 2})])
def test_the_neural_engines_layout(model_type, options, tmp_path):
    model = tiny_seq2seq(model_type)
    package = converted(model, tmp_path, layout="ane", **SMALL, **options)
    assert decoding_errors(package, model, text_source(20)).max() < 0.01


def test_the_encoder_and_the_cross_attention_keys_are_computed_once(package):
    modules = Counter()

    def count(operation, _):
        modules[operation.origin.module] += operation.type == "linear"

    pippin.package.origins.restore(package.driver.parts[0].package)
    session = package.session(count, source="Hi")
    for token in (0, 5, 6):
        session.feed([token])
    attention = "decoder.block.0.layer.1.EncDecAttention"
    assert modules["encoder.block.0.layer.0.SelfAttention.q"] == modules[f"{attention}.k"] == 1
    assert modules[f"{attention}.q"] == 3


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "encoder_no_repeat_ngram_size": 1}])
def test_the_text_is_that_of_transformers(t5, package, options):
    ids = torch.tensor([package.text.encode("Good morning.")])
    expected = t5[0].generate(ids, max_new_tokens=10, **options)[0, 1:].tolist()
    assert list(package.stream("Good morning.", 10, **options).token_ids()) == expected


def test_every_size_shares_one_copy_of_each_weight(t5):
    functions = read(t5[1] / "t5.mlpackage").functions.values()
    tables = {
        operand
        for function in functions
        for operation in function.block.walk()
        for operand in operation.operands()
        if getattr(operand, "shape", None) == (260, 32)
    }
    assert len(functions) == 6
    assert len(tables) == 1


def test_a_stream_past_float16_keeps_one_embedding_and_is_right(tmp_path):
    model = tiny_seq2seq("t5", vocab_size=4096)
    with torch.no_grad():
        model.shared.weight *= 2e4
        model.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 5e4
        model.decoder.final_layer_norm.weight /= 2e4
    package = converted(model, tmp_path, layout="ane", context=64, sizes={"source": [16]})
    assert decoding_errors(package, model, text_source(9)).max() < 0.01
    (weights,) = tmp_path.rglob("weight.bin")
    assert weights.stat().st_size < 1.2 * 2 * model.num_parameters()


def test_it_compresses_and_is_verified_again_from_a_recording(t5, package, tmp_path):
    _, folder = t5
    small, recording = tmp_path / "small.mlpackage", tmp_path / "trials.safetensors"
    report = pippin.compress(folder / "t5.mlpackage", small, "int8", calibration=["Hello there"])
    assert report.compression.bytes < report.compression.float_bytes
    expected, actual = (x.logits([0, 9], source="Hi") for x in (package, pippin.load_lm(small)))
    assert 0 < np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()
    pippin.verify(folder / "t5.mlpackage", folder / "source", samples=["Bye"], save=recording)
    assert "the samples" in pippin.verify(folder / "t5.mlpackage", recording).inputs


def test_another_models_package_fails(t5):
    other = tiny_seq2seq("t5", vocab_size=260)
    with torch.no_grad():
        other.encoder.block[1].layer[1].DenseReluDense.wo.weight *= -1
    with pytest.raises(pippin.Mismatch, match="its logits differ"):
        pippin.verify(t5[1] / "t5.mlpackage", other)


def test_the_command_generates(t5, package, cli):
    outcome = cli("generate", t5[1] / "t5.mlpackage", "Hi", "--max-new-tokens", 8)
    assert outcome.out.rstrip("\n") == package.generate("Hi", 8).rstrip("\n")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate("a" * 49), "length of 49, and the package takes at most 48"),
        (lambda lm: lm.generate(""), "prompt is empty"),
        (lambda lm: lm.generate([3, 260]), "260 is outside"),
        (lambda lm: lm.logits([0]), "needs a source"),
        (lambda lm: lm.generate({"pixel_values": [1.0]}), "no input 'pixel_values'"),
        (lambda lm: lm.generate("Hi", chat=True), "does not chat"),
    ],
)
def test_bad_sources_get_one_clear_error(package, call, message):
    with pytest.raises(pippin.PippinError, match=message):
        call(package)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "swift"}, "calls one function"),
        ({"sizes": {"batch": [2]}}, "only size is source"),
        ({"sizes": {"source": [2048]}}, "at most 1024 tokens"),
    ],
)
def test_bad_options_get_one_clear_error(options, message, tmp_path):
    with pytest.raises(pippin.PippinError, match=message):
        converted(tiny_seq2seq("bart"), tmp_path, **SMALL | options)
