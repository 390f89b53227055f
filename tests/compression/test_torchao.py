"""Weights that torchao quantized keep their codes."""

import numpy as np
import pytest
import torch
from torch import nn

import pippin
from tests.compression.helpers import apple_decoded, error, formats, mlp, operations, tiny_llama

torchao = pytest.importorskip("torchao.quantization")

INT4 = torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(32))
CONFIGS = {
    "int8": torchao.Int8WeightOnlyConfig(),
    "int4/32": INT4,
    "int4/16": torchao.IntxWeightOnlyConfig(
        torch.int4, torchao.PerGroup(16), mapping_type=torchao.MappingType.ASYMMETRIC
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("precision", "exported"), [("auto", False), ("auto", True), ("float32", False)]
)
def test_codes_and_scales_are_kept(name, precision, exported, tmp_path):
    model, args = mlp(64, 512, 64), (torch.randn(1, 3, 64),)
    torchao.quantize_(model, CONFIGS[name])
    source = torch.export.export(model, args) if exported else model
    report = pippin.convert(source, args, path=tmp_path / "m", precision=precision)

    assert set(formats(report).values()) == {name}
    ops, decoded = operations(report.path, "constexpr"), apple_decoded(report.path)
    for layer, op, values in zip(model[::2], ops, decoded, strict=True):
        np.testing.assert_array_equal(op.operand("data").array(), layer.weight.qdata)
        tolerance = 0 if precision == "float32" else 2**-10
        np.testing.assert_allclose(values, layer.weight.dequantize().detach(), rtol=tolerance)


def test_compression_takes_only_the_other_weights(tmp_path):
    model = mlp(64, 64, 64)
    torchao.quantize_(model[0], INT4)
    exported = torch.export.export(model, (torch.randn(2, 64),))
    report = pippin.convert(exported, path=tmp_path / "m", compress="palette6")
    assert formats(report) == {"0.weight": "int4/32", "2.weight": "palette6"}


def test_a_target_without_blocks_gets_the_values_dense(tmp_path):
    model = mlp(64, 64)
    torchao.quantize_(model, INT4)
    options = {"target": "ios17", "compress": "int8"}
    report = pippin.convert(model, (torch.randn(2, 64),), path=tmp_path / "m", **options)
    assert formats(report) == {"0.weight": "none"}


@pytest.mark.parametrize(("name", "layout"), [("int4/32", "gpu"), ("int8", "ane")])
def test_a_language_model(name, layout, tmp_path):
    model = tiny_llama()
    torchao.quantize_(model.model.layers, CONFIGS[name])
    report = pippin.convert(model, path=tmp_path / "m", layout=layout, context=128)
    linears = [each for each in model.model.modules() if isinstance(each, nn.Linear)]
    assert list(formats(report).values()).count(name) == len(linears)
    assert report.compression.loss.kl < 1e-3


def test_a_language_model_says_that_its_activations_stay_float(tmp_path):
    model = tiny_llama()
    torchao.quantize_(model.model.layers, ACTIVATIONS["int4"])
    report = pippin.convert(model, path=tmp_path / "m", context=32)
    assert "the activations of 14 layers, which the source rounds to 8 bits, stay" in str(report)


ACTIVATIONS = {
    "int4": torchao.Int8DynamicActivationIntxWeightConfig(torch.int4, torchao.PerGroup(32)),
    "int8": torchao.Int8DynamicActivationInt8WeightConfig(),
    "static": torchao.Int8StaticActivationInt8WeightConfig(
        torch.full((1, 1), 0.03), granularity=[torchao.PerTensor(), torchao.PerRow()]
    ),
}


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_rounded_as_in_the_source(name, exported, tmp_path):
    model, x = mlp(64, 64), torch.randn(4, 64)
    torchao.quantize_(model, ACTIVATIONS[name])
    source = torch.export.export(model, (x,)) if exported else model
    report = pippin.convert(source, (x,), path=tmp_path / "m")

    found = pippin.load(report.path)(x)
    weight_only = nn.functional.linear(x, model[0].weight.dequantize(), model[0].bias)
    assert error(model(x), found) < error(weight_only, found) / 2
    assert set(formats(report).values()) <= {"int8", "int4/32"}
    assert ("range in each call: 1" in str(report)) == (name != "static")


def test_scales_for_the_inputs_are_not_lost(tmp_path):
    model, x = mlp(64, 64), torch.randn(4, 64)
    torchao.quantize_(model, CONFIGS["int8"])
    model[0].weight.act_pre_scale = torch.rand(64) + 0.5
    report = pippin.convert(model, (x,), path=tmp_path / "m")
    assert error(model(x), pippin.load(report.path)(x)) < 2e-3


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(("block", "tables"), [([-1, 16], (1, 4)), ([32, -1], (4, 1))])
def test_a_codebook_becomes_a_palette(block, tables, exported, tmp_path):
    from torchao.prototype.quantization.codebook_coreml import CodebookWeightOnlyConfig

    model, args = mlp(64, 128), (torch.randn(4, 64),)
    torchao.quantize_(model, CodebookWeightOnlyConfig(torch.uint3, block))
    source = torch.export.export(model, args) if exported else model
    report = pippin.convert(source, args, path=tmp_path / "m")

    (op,) = operations(report.path, "constexpr")
    assert op.operand("lut").shape == (*tables, 8, 1)
    np.testing.assert_array_equal(
        apple_decoded(report.path)[0], model[0].weight.dequantize().half()
    )


def test_a_bfloat16_model_keeps_its_codes(tmp_path):
    model = mlp(64, 64).bfloat16()
    torchao.quantize_(model, CONFIGS["int8"])
    report = pippin.convert(model, (torch.randn(4, 64).bfloat16(),), path=tmp_path / "m")
    (op,) = operations(report.path, "constexpr")
    np.testing.assert_array_equal(op.operand("data").array(), model[0].weight.qdata)
