"""Weights that a format can hold as they are lose nothing, and are stored once."""

import numpy as np
import pytest
import torch
from torch import nn

import pippin
from tests.compression.helpers import apple_decoded, error, formats, mlp, operations


def palettized(layer):
    weight = layer.weight.requires_grad_(False)
    table = weight.flatten().quantile(torch.linspace(0.03, 0.97, 16) ** 2).half().float()
    weight.copy_(table[(weight[..., None] - table).abs().argmin(-1)])
    return layer


def pruned(model, share):
    for layer in model[::2]:
        layer.weight.data *= torch.rand_like(layer.weight) > share
    return model


@pytest.mark.parametrize(
    "options",
    [
        "palette4",
        pippin.Compression("palette4", method="round"),
        pippin.Compression("palette4", group_size=0),
    ],
)
def test_sixteen_values_go_into_a_palette_exactly(options, tmp_path):
    layer = palettized(mlp(128, 256)[0])
    report = pippin.convert(layer, (torch.randn(4, 128),), path=tmp_path / "m", compress=options)
    np.testing.assert_array_equal(apple_decoded(report.path)[0], layer.weight)
    assert "all keep the values that they had" in str(report)
    assert not report.compression.calibrated_on


def test_a_normalization_is_not_folded_into_a_palette(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(palettized(nn.Conv2d(16, 32, 3)), nn.BatchNorm2d(32)).eval()
    model[1].weight.data.uniform_(0.5, 2)
    floats = pippin.convert(model, (torch.randn(1, 16, 8, 8),), path=tmp_path / "floats").path
    path = pippin.compress(floats, tmp_path / "m", "palette4").path
    np.testing.assert_array_equal(apple_decoded(path)[0], model[0].weight)


def test_a_weight_that_leaves_its_grid_late_is_fitted_as_usual(tmp_path):
    layer = palettized(mlp(128, 256)[0])
    layer.weight[-16:] += torch.randn(16, 128) / 100
    report = pippin.convert(layer, (torch.randn(4, 128),), path=tmp_path / "m", compress="palette4")
    assert not report.compression.is_lossless


def test_a_weight_of_several_functions_is_compressed_once(tmp_path):
    torch.manual_seed(0)
    base, x = nn.Linear(256, 256), torch.randn(1, 256)
    heads = {name: nn.Sequential(base, nn.ReLU(), nn.Linear(256, 2)).eval() for name in "abc"}
    entries = {name: pippin.Entry(model, (x,)) for name, model in heads.items()}
    report = pippin.convert(entries, path=tmp_path / "m", compress="int8")
    assert len(report.compression.weights) == 1
    assert report.size_bytes < 1.2 * base.weight.numel()
    for name, model in heads.items():
        assert (pippin.load(report.path).entry(name)(x) - model(x)).abs().max() < 0.01


@pytest.mark.parametrize("target", ["ios17", "ios18"])
@pytest.mark.parametrize(("share", "name"), [(0.5, "sparse"), (0.8, None)])
def test_pruned_weights_are_stored_sparse(share, name, target, tmp_path):
    model, x = pruned(mlp(128, 256, 128), share), torch.randn(4, 128)
    floats = pippin.convert(model, (x,), path=tmp_path / "floats", target=target)
    report = pippin.compress(floats.path, tmp_path / "m", name)
    assert set(formats(report).values()) == {"sparse"}
    assert report.size_bytes < floats.size_bytes * (1 - share + 0.1)
    np.testing.assert_array_equal(apple_decoded(report.path)[0], model[0].weight.detach().half())
    assert pippin.load(report.path)(x).equal(pippin.load(floats.path)(x))


def test_a_float32_package_is_halved(tmp_path):
    model, x = mlp(128, 256, 128, 64), torch.randn(4, 128)
    model[4].weight.data[-1, -1] = 1e5
    floats = pippin.convert(model, (x,), path=tmp_path / "floats", precision="float32")
    report = pippin.compress(floats.path, tmp_path / "m", "float16")
    assert list(formats(report).values()) == ["float16", "float16", "none"]
    assert report.size_bytes < 0.58 * floats.size_bytes
    assert len(operations(report.path, "constexpr_cast")) == len(apple_decoded(report.path)) == 2
    assert error(model(x)[:, :-1], pippin.load(report.path)(x)[:, :-1]) < 1e-3
