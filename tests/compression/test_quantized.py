"""Models that PT2E, torch.ao or coremltools quantized keep their integers."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torchao.quantization.pt2e import quantize_pt2e
from torchao.testing.pt2e._xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)

import pippin
from pippin.capture.trace import quantized_ops
from tests.compression.helpers import apple_decoded, error, formats, mlp, operations
from tests.support.apple import read_back

pytestmark = pytest.mark.filterwarnings("ignore")
PICTURE = (1, 8, 12, 12)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(8, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32))
        self.pool, self.head = nn.AdaptiveAvgPool2d(2), nn.Linear(128, 64)
        for norm in (self.first[1], self.second[1]):
            norm.weight.data.uniform_(-2, 2)
            norm.running_var.uniform_(0.1, 0.5)

    def forward(self, x):
        x = self.first(x)
        return self.head(self.pool(torch.relu(self.second(x) + x)).flatten(1))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Residual().eval()


@pytest.fixture(autouse=True)
def qnnpack():
    """The one engine that every machine has."""
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, "qnnpack"
    yield
    torch.backends.quantized.engine = before


def observed(model, shape=PICTURE):
    with torch.no_grad():
        for _ in range(4):
            model(torch.randn(shape))
    return model


def by_pt2e(model, shape=PICTURE, **config):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**config))
    module = torch.export.export(model, (torch.randn(shape),)).module()
    return quantize_pt2e.convert_pt2e(
        observed(quantize_pt2e.prepare_pt2e(module, quantizer), shape)
    )


def prepared(model, shape=PICTURE):
    mapping = quantization.get_default_qconfig_mapping("qnnpack")
    return observed(quantize_fx.prepare_fx(model, mapping, (torch.randn(shape),)), shape)


def in_training(model):
    mapping = quantization.get_default_qat_qconfig_mapping("qnnpack")
    example = (torch.randn(PICTURE),)
    return observed(quantize_fx.prepare_qat_fx(model.train(), mapping, example)).eval()


def optimize_torch():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("coremltools.optimize.torch")


def by_coremltools(model):
    tools = optimize_torch().quantization
    settings = {"quantization_scheme": "symmetric", "milestones": [0, 9, 9, 9]}
    config = tools.LinearQuantizerConfig.from_dict({"global_config": settings})
    quantizer = tools.LinearQuantizer(model, config)
    training = quantizer.prepare((torch.randn(PICTURE),))
    quantizer.step()
    observed(training)
    return quantizer.finalize().eval()


STATIC = {
    "pt2e": by_pt2e,
    "pt2e by channel": lambda model: by_pt2e(model, is_per_channel=True),
    "integer kernels": lambda model: quantize_fx.convert_fx(prepared(model)),
    "reference": lambda model: quantize_fx.convert_to_reference_fx(prepared(model)).eval(),
    "fake": lambda model: in_training(model).apply(quantization.disable_observer),
    "coremltools": by_coremltools,
}


@pytest.mark.parametrize("name", STATIC)
def test_weights_and_activations_stay_in_eight_bits(name, model, tmp_path):
    source = STATIC[name](model)
    report = pippin.convert(source, (torch.randn(PICTURE),), path=tmp_path / "m")

    assert [weight.format for weight in report.compression.weights] == ["int8"] * 3
    ops = read_back(report.path).functions["main"].operations
    layers = [op for op in ops if op.op_type in ("conv", "linear")]
    assert [layer.x.op.op_type for layer in layers] == ["dequantize"] * 3
    assert (report.float32_share, report.findings) == (0, [])
    x = torch.randn(PICTURE)
    assert error(source(x), pippin.load(report.path)(x)) < 0.03


def test_the_codes_are_the_sources_own(tmp_path):
    source = by_pt2e(mlp(256, 256), (1, 256), is_per_channel=True)
    report = pippin.convert(source, (torch.randn(1, 256),), path=tmp_path / "m")
    (codes,) = (each for each in source.buffers() if each.ndim == 2)
    (op,) = operations(report.path, "constexpr")
    np.testing.assert_array_equal(op.operand("data").array(), codes)
    assert report.size_bytes < 1.1 * codes.numel()


def test_integers_stay_integers_where_an_outlier_leaves_few_in_use(tmp_path):
    model = mlp(256, 64)
    model[0].weight.data[0, 0] = 0.35
    report = pippin.convert(by_pt2e(model, (1, 256)), (torch.randn(1, 256),), path=tmp_path / "m")
    assert set(formats(report).values()) == {"int8"}


def test_the_oldest_target(tmp_path):
    source = by_pt2e(mlp(64, 64, 64), (4, 64))
    report = pippin.convert(source, (torch.randn(4, 64),), path=tmp_path / "m", target="ios17")
    assert set(formats(report).values()) == {"int8"}
    assert len(operations(report.path, "quantize")) == 3
    read_back(report.path)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_flexible_batch(is_dynamic, tmp_path):
    model = mlp(64, 64)
    if is_dynamic:
        source = quantization.quantize_dynamic(model)
    else:
        source = quantize_fx.convert_fx(prepared(model, (4, 64)))
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    args, x = (torch.randn(4, 64),), torch.randn(7, 64)
    report = pippin.convert(source, args, path=tmp_path / "m", dynamic_shapes=shapes)
    assert error(source(x), pippin.load(report.path)(x)) < 0.02


@pytest.mark.sweep
def test_a_file_converts_in_a_process_that_has_not_imported_its_ops(tmp_path):
    source = torch.export.export(by_pt2e(mlp(64, 64), (4, 64)), (torch.randn(4, 64),))
    torch.export.save(source, tmp_path / "m.pt2")
    command = [sys.executable, "-m", "pippin", "convert", tmp_path / "m.pt2", "-o", tmp_path / "m"]
    assert "int8: 1" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_pte_file_keeps_the_codes_too(tmp_path):
    pytest.importorskip("executorch")
    source = by_pt2e(mlp(256, 256), (1, 256))
    report = pippin.convert(source, (torch.randn(1, 256),), path=tmp_path / "m.pte")
    assert report.size_bytes < 1.2 * 256 * 256


def test_the_sources_own_noise_excuses_no_fault(model, tmp_path, monkeypatch):
    source = quantize_fx.convert_fx(prepared(model))
    monkeypatch.setitem(quantized_ops._KERNELS, "add", lambda x, y: x + 0.8 * y)
    with pytest.raises(pippin.Mismatch):
        pippin.convert(source, (torch.randn(PICTURE),), path=tmp_path / "m")


def test_an_observer_that_is_on_is_refused_with_its_cure(model, tmp_path):
    with pytest.raises(pippin.Refused, match="disable_observer"):
        pippin.convert(in_training(model), (torch.randn(PICTURE),), path=tmp_path / "m")


def test_the_kernels_of_eager_quantization(tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
            self.layers = nn.Sequential(
                *(nn.Conv1d(16, 32, 3, stride=2, padding=2, dilation=2), nn.Hardswish()),
                *(nn.GroupNorm(4, 32), nn.LeakyReLU(0.2), nn.ConvTranspose1d(32, 16, 4, 2, 1)),
                *(nn.ELU(), nn.LayerNorm(20), nn.Dropout()),
            )
            self.product, self.joined, self.shift = (nn.quantized.FloatFunctional() for _ in "abc")

        def forward(self, x):
            x = self.enter(x)
            y = self.product.mul(self.layers(x), x.sigmoid())
            y = self.joined.cat([y, x.tanh()], 1).transpose(1, 2)
            return self.leave(self.shift.mul_scalar(y, 0.5))

    torch.manual_seed(0)
    model, shape = Mixed().eval(), (1, 16, 20)
    model.qconfig = quantization.get_default_qconfig("qnnpack")
    source = quantization.convert(observed(quantization.prepare(model), shape))
    report = pippin.convert(source, (torch.randn(shape),), path=tmp_path / "m")
    assert formats(report) == {"layers.0.weight": "int8", "layers.4.weight": "int8"}
    x = torch.randn(shape)
    assert error(source(x), pippin.load(report.path)(x)) < 0.03


@pytest.mark.parametrize("tool", ["torch.ao", "pt2e"])
def test_dynamic_quantization(tool, tmp_path):
    model, x = mlp(64, 64, 64), torch.randn(4, 64)
    if tool == "pt2e":
        source = by_pt2e(model, x.shape, is_per_channel=True, is_dynamic=True)
    else:
        source = quantization.quantize_dynamic(model)
    report = pippin.convert(source, (x,), path=tmp_path / "m")
    assert set(formats(report).values()) == {"int8"}
    assert "range in each call: 2" in str(report)
    x = 5 * torch.randn(4, 64)
    assert error(source(x), pippin.load(report.path)(x)) < 0.01


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_says_that_its_activations_stay_float(layer, tmp_path):
    torch.manual_seed(0)
    source = quantization.quantize_dynamic(nn.Sequential(layer(32, 32)).eval())
    report = pippin.convert(source, (torch.randn(6, 1, 32),), path=tmp_path / "m")
    assert set(formats(report).values()) == {"int8"}
    assert "activations of recurrent layers" in str(report)


@pytest.mark.parametrize("name", ["int8", "int4/8", "palette4", "sparse"])
def test_weights_that_coremltools_compressed(name, model, tmp_path):
    tools = optimize_torch()
    if name == "sparse":
        config = {"global_config": {"target_sparsity": 0.75}}
        pruner = tools.pruning.MagnitudePruner(
            model, tools.pruning.MagnitudePrunerConfig.from_dict(config)
        )
        pruned = pruner.prepare()
        pruner.step()
        source = pruner.finalize(pruned)
    elif name == "palette4":
        settings = {"n_bits": 4, "granularity": "per_grouped_channel", "group_size": 16}
        config = tools.palettization.PostTrainingPalettizerConfig.from_dict(
            {"global_config": settings}
        )
        source = tools.palettization.PostTrainingPalettizer(model, config).compress()
    else:
        blocks = {"granularity": "per_block", "block_size": 8, "quantization_scheme": "affine"}
        settings = {"weight_dtype": name[:4], **({} if name == "int8" else blocks)}
        config = tools.quantization.PostTrainingQuantizerConfig.from_dict(
            {"global_config": settings}
        )
        source = tools.quantization.PostTrainingQuantizer(model, config).compress()

    report = pippin.convert(source.eval(), (torch.randn(PICTURE),), path=tmp_path / "m")
    assert formats(report)["second.0.weight"] == formats(report)["head.weight"] == name
    np.testing.assert_allclose(
        apple_decoded(report.path)[-1], source.head.weight.detach(), rtol=2**-9
    )
    x = torch.randn(PICTURE)
    assert error(source(x), pippin.load(report.path)(x)) < 3e-3
