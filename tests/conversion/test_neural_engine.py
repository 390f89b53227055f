"""`layout="ane"` for models other than language models."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.checker import neural_engine
from pippin.conversion import fallback
from pippin.package.reader import read
from tests.support.apple import read_back
from tests.support.compare import Fn, assert_converts, assert_same, rand
from tests.support.zoo import ZOO


class Between(nn.Module):
    def __init__(self, function, width=8):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(8, 8), function, nn.Linear(width, 4)

    def forward(self, x, index):
        return self.last(self.function(self.first(x), index))


def grouped_attention(x, _):
    q, k = x.view(1, 2, 4, 5, 8), x[:, :10].view(1, 2, 1, 5, 8)
    return (q @ k.mT).softmax(-1) @ k


SHUFFLED = torch.randperm(40, generator=torch.Generator().manual_seed(0))
GAIN = torch.linspace(0.5, 2, 8)
STAYING = {
    "rms norm": lambda x, _: torch.rms_norm(x, [8], GAIN, 1e-6),
    "rms norm, computed gain": lambda x, _: torch.rms_norm(x, [8], x[0, 0], 1e-6),
    "rank 5": grouped_attention,
    "few runs": lambda x, _: x[:, torch.tensor([[0, 2, 4], [9, 1, 1]])],
    "last axis": lambda x, _: x.mT[..., SHUFFLED].mT,
    "shuffled": lambda x, _: x[:, SHUFFLED],
    "given rows": lambda x, index: x[:, index],
    "given pairs": lambda x, index: x.view(4, 10, 8)[index % 4, index],
    "fixed pairs": lambda x, _: x.view(4, 10, 8)[torch.tensor([3, 0]), torch.tensor([1, 9])],
    "exponential": lambda x, _: x.tanh().mul(2).exp() / (x * x + 0.5),
}


@pytest.mark.parametrize("name", STAYING)
def test_nothing_leaves_between_layers(name, path):
    model, call = Between(STAYING[name]).eval(), (rand(1, 40, 8), torch.tensor([3, 9, 0]))
    report = pippin.convert(model, call, path=path, layout="ane")

    assert report.compute_units == "cpu_and_ne"
    assert (report.exits, report.traffic[0].transfers) == ([], 2)
    read_back(path)
    other = rand(1, 40, 8), torch.tensor([-1, 2, 2])
    assert_same(pippin.load(path)(*other), model(*other).detach(), 1e-2)


def test_an_op_with_no_other_form_is_named(path):
    model = Between(lambda x, _: x.topk(3).values, width=3).eval()
    report = pippin.convert(model, (rand(1, 40, 8), torch.tensor([0])), path=path, layout="ane")
    assert "Leaves ANE: at topk (test_neural_engine.py:" in str(report)


@pytest.mark.parametrize("name", ["bert", "clip", "llama", "swin"])
def test_architectures(name, path):
    model, inputs = ZOO[name].build()
    report = pippin.convert(model, kwargs=inputs, path=path, layout="ane")
    assert (report.exits, report.traffic[0].transfers) == ([], 2)


def test_a_guard_at_the_end_leaves_the_residual_stream_in_float16(path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(layer, layer, Fn(lambda x: nn.functional.normalize(x.mean(1)))).eval()
    assert pippin.convert(model, (rand(1, 4, 8),), path=path, layout="ane").exits == []


def test_each_size_is_a_function_with_no_arithmetic_on_sizes(path):
    model = nn.Sequential(nn.Linear(8, 8), Fn(lambda x: x / x.shape[1]), nn.Linear(8, 8)).eval()
    options = {"path": path, "layout": "ane", "dynamic_shapes": ({1: Dim("n", max=64)},)}
    with pytest.raises(pippin.PippinError, match=r"sizes=\{'n': \[4\]\}"):
        pippin.convert(model, (rand(1, 4, 8),), **options)

    report = pippin.convert(model, (rand(1, 4, 8),), sizes={"n": [4, 32]}, **options)
    assert report.functions == ["main__n4", "main__n32"]
    assert [each.op_share for each in neural_engine(read(path))] == [1, 1]
    x = rand(1, 32, 8)
    assert_same(pippin.load(path)(x), model(x).detach(), 1e-2)


@pytest.mark.parametrize("parts", [2, 5])
def test_parts(parts, path):
    model, inputs = ZOO["bert"].build()
    report = pippin.convert(model, kwargs=inputs, path=path, layout="ane", parts=parts)
    assert (report.split.segments, report.split.share_of_ops) == (parts, 1)
    assert_same(pippin.load(path)(**inputs)[0], model(**inputs)[0].detach(), 2e-2)


def test_a_large_model_is_cut_evenly(path, monkeypatch):
    monkeypatch.setattr(fallback, "MOST_WEIGHT_BYTES", 22_000)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6))).eval()
    report = pippin.convert(model, (rand(1, 64),), path=path, layout="ane")
    assert [each.weights for each in report.traffic] == [2 * 2 * 65 * 64] * 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layout": "gpu"}, "only a causal language model"),
        ({"parts": 2}, "Leave out parts"),
        ({"layout": "ane", "parts": 2}, "1 to 1 parts"),
        ({"layout": "ane", "precision": "float32"}, "no float32"),
        ({"layout": "ane", "compress": "int4"}, "format for the GPU"),
    ],
)
def test_options_that_do_not_go_together(options, words):
    with pytest.raises(pippin.PippinError, match=words):
        assert_converts(nn.Linear(8, 8), rand(1, 8), **{"precision": "auto"} | options)


def test_a_slow_format_is_said_to_be(path):
    model, shapes = nn.Linear(256, 256).eval(), ({0: Dim("n", max=4)},)
    options = {"path": path, "dynamic_shapes": shapes, "compress": "palette4", "verify": False}
    assert "Use int4 or int8 for the GPU" in str(pippin.convert(model, (rand(2, 256),), **options))
