"""Forms on which devices fail are removed. The hook in conftest.py checks each package's rules."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import pippin
from pippin.checker import neural_engine
from pippin.package import weights
from pippin.package.reader import read
from tests.support.apple import read_back
from tests.support.compare import Fn, assert_converts, assert_same, rand


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def extremes(x):
    return x.amax(1), x.amin(1, True), x.amax((0, 1)), x.max(), x.argmax(1), x.log_softmax(1)


@pytest.mark.parametrize("shape", [(3, 256), (2, 1009, 3), (2, 70001), (20, 20)])
def test_long_extremes_are_taken_in_blocks(shape):
    x = (-rand(*shape).abs() - 1).half().float()
    ops = assert_converts(extremes, x, others=[(-x,)], precision="float16", verify=False)
    assert "topk" not in ops


def test_extremes_along_a_flexible_axis():
    spoiled = rand(2, 300).index_fill(1, torch.tensor([7]), torch.nan)
    options = {"dynamic_shapes": ({1: Dim("n", max=512)},), "others": [(spoiled,), (rand(2, 1),)]}
    ops = assert_converts(extremes, rand(2, 8), precision="float16", verify=False, **options)
    assert "topk" in ops


def test_a_transposed_convolution_has_its_output_shape(path):
    pippin.convert(nn.ConvTranspose2d(2, 3, 3, 2).eval(), (rand(1, 2, 4, 4),), path=path)
    (op,) = read(path).functions["main"].block.operations
    assert op.literal("output_shape") == [1, 3, 9, 9]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.Hardtanh()])
def test_a_grouped_convolution_has_no_activation_to_fuse(activation):
    model = nn.Sequential(nn.Conv1d(8, 8, 3, groups=2), activation)
    ops = assert_converts(model, rand(1, 8, 9) * 9)
    assert ops[:2] == ["conv", "maximum"]


def test_attention_with_the_values_first(path):
    def attend(q, k, v):
        return v @ (q.mT @ k).softmax(-1).mT

    call = rand(2, 4, 3), rand(2, 4, 5), rand(2, 6, 5)
    assert pippin.convert(attend, call, path=path).compute_units == "all"
    assert_same(pippin.load(path)(*call), attend(*call), 1e-2)


def test_a_model_with_no_input_gets_an_optional_one_before_ios18(path):
    pippin.convert(lambda: torch.arange(3.0), path=path, target="ios17")
    read_back(path)
    (unused,) = read(path).functions["main"].interface.inputs
    assert unused.optional
    assert pippin.load(path)().tolist() == [0, 1, 2]


class Recurrent(nn.Module):
    def __init__(self, uses_new):
        super().__init__()
        self.first, self.last, self.uses_new = nn.Linear(32, 32), nn.Linear(32, 32), uses_new
        self.register_buffer("held", torch.zeros(1, 32))

    def forward(self, x):
        old, new = self.held.clone(), self.first(x)
        self.held.copy_(new)
        return self.last(old + new if self.uses_new else old)


@pytest.mark.parametrize(("uses_new", "units"), [(True, "all"), (False, "cpu_and_gpu")])
def test_a_write_is_read_back_or_the_neural_engine_is_left_out(path, uses_new, units):
    model = Recurrent(uses_new).eval()
    report = pippin.convert(model, (rand(1, 32),), path=path, precision="float16")
    assert (report.compute_units, "H-STATE-ANE-SINK" in str(report)) == (units, not uses_new)
    converted = pippin.load(path)
    for x in rand(3, 1, 32):
        assert_same(converted(x), model(x).detach(), 1e-2)


class Pooled(nn.Linear):
    def forward(self, x, mask):
        return (super().forward(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def test_units_for_flexible_sizes(path):
    def convert(model, *call, **options):
        shapes = [{1: Dim("n", max=64)}] * len(call)
        return pippin.convert(model.eval(), call, path=path, dynamic_shapes=shapes, **options)

    x, listed = rand(1, 8, 4), {"n": [8, 16]}
    assert convert(nn.Linear(4, 4), x).compute_units == "cpu_and_gpu"
    assert convert(Pooled(4, 4), x, torch.ones(1, 8)).compute_units == "cpu_only"
    assert convert(nn.Linear(4, 4), x, sizes=listed).compute_units == "all"
    counting = Fn(lambda x: x * torch.arange(x.shape[1])[:, None])
    assert convert(counting, x, sizes=listed).compute_units == "cpu_and_gpu"
    assert neural_engine(read(path))[0].eligible_ops == 0


def test_attention_over_a_large_batch_stays_off_the_gpu(path):
    call = *rand(3, 12, 2, 4, 8), rand(12, 1, 4, 4)
    report = pippin.convert(lambda *x: F.scaled_dot_product_attention(*x), call, path=path)
    assert (report.compute_units, report.units_because) == ("cpu_and_ne", ["W-SDPA-GPU"])


def test_weights_are_spread_over_files_and_still_stored_once(path, monkeypatch):
    layers = [nn.Linear(32, 32, bias=False) for _ in range(4)]
    layers[3].weight.data.copy_(layers[0].weight)
    model, x = nn.Sequential(*layers).eval(), rand(1, 32)
    monkeypatch.setattr("pippin.checker.detectors.encoding.LARGEST_FILE", 3000)
    pippin.convert(model, (x,), path=path)
    assert "N-FILE" in {each.rule for each in pippin.check(path)}

    monkeypatch.setattr(weights, "LARGEST_FILE", 3000)
    for _ in range(2):
        pippin.convert(model, (x,), path=path)
    files = sorted(file.name for file in path.rglob("*.bin"))
    assert files == ["weight.bin", "weight_1.bin", "weight_2.bin"]
    assert "N-FILE" not in {each.rule for each in pippin.check(path)}
    read_back(path)
    assert_same(pippin.load(path)(x), model(x).detach(), 1e-2)


def test_eight_bit_activations_have_no_zero_point_of_zero(path):
    model = nn.Sequential(nn.ReLU(), nn.Linear(256, 256)).eval()
    calibration = [(rand(256, 256),)]
    pippin.convert(model, calibration[0], path=path, compress="w8a8", calibration=calibration)
    (op,) = (op for op in read(path).functions["main"].block.walk() if op.type == "quantize")
    assert "zero_point" not in op.inputs
