"""Weights that torchao quantized keep their codes."""

import numpy as np
import pytest
import torch
from torch import nn

import pippin
from tests.compression.helpers import apple_decoded, formats, mlp, operations, tiny_llama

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
