import pytest
import torch
from torch import nn

import pippin
from pippin.package.reader import read
from pippin.package.types import DType
from tests.support.compare import Fn, assert_converts, assert_same, rand


def ops_in(path, dtype):
    block = read(path).functions["main"].block
    return [
        op.type for op in block.walk() if op.type != "cast" and op.outputs[0].tensor.dtype is dtype
    ]


def between_linears(function):
    return nn.Sequential(nn.Linear(16, 16), Fn(function), nn.Linear(16, 16)).eval()


def test_a_safe_model_is_all_float16(path):
    report = pippin.convert(between_linears(torch.tanh), (rand(4, 16),), path=path)

    assert report.kept_in_float32 == []
    assert ops_in(path, DType.FP32) == []


def overflows(x):
    return ((x + 20).exp() + 1).log()


def cancels(x):
    return (x + 3000).sin()


@pytest.mark.parametrize("function", [overflows, cancels])
def test_auto_keeps_only_the_unsafe_calls_in_float32(path, function):
    model, x = between_linears(function), rand(4, 16)
    report = pippin.convert(model, (x,), path=path)

    assert report.kept_in_float32
    assert all("test_precision.py" in call for call in report.kept_in_float32)
    assert ops_in(path, DType.FP16).count("linear") == 2
    assert_same(pippin.load(path)(x), model(x), 1e-2)


def test_float16_says_what_to_use_instead(path):
    with pytest.raises(pippin.Mismatch, match='precision="auto"'):
        pippin.convert(between_linears(overflows), (rand(4, 16),), path=path, precision="float16")
    assert not path.exists()


def test_a_weight_beyond_float16_is_kept_or_refused_even_unverified(path):
    model = nn.Embedding(100, 8).eval()
    model.weight.data[99] = 1e6
    ids = torch.tensor([1, 2, 3])
    with pytest.raises(pippin.Mismatch, match="weight holds values too large"):
        pippin.convert(model, (ids,), path=path, verify=False)

    pippin.convert(model, (ids,), path=path)
    assert pippin.load(path)(torch.tensor([99, 0, 0]))[0, 0] == 1e6


def test_an_input_beyond_float16_stays_float32():
    mask = torch.full((4, 4), torch.finfo(torch.float32).min).triu(1)
    assert_converts(lambda x, mask: (x + mask).softmax(-1), rand(4, 4), mask, precision="auto")


@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), 1000),
        (lambda x: x * 1e6, 1),
        (lambda x: x * 1e-9, 1),
        (lambda x: x.masked_fill(x < 0, -1e9), 1),
        (lambda x: x.masked_fill(x < 1, -1e30).softmax(-1), 0.5),
    ],
)
def test_known_traps_are_avoided_without_running_anything(function, scale):
    assert_converts(function, rand(8, 8, scale=scale), precision="auto", verify=False)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.values = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, mask):
        scores = self.scores(x).masked_fill(mask == 0, torch.finfo(x.dtype).min)
        return self.values(scores.softmax(-1))


def test_a_mask_that_feeds_a_softmax_stays_in_float16(path):
    pippin.convert(Attends().eval(), (rand(2, 4), torch.tensor([1, 1, 0, 0])), path=path)

    assert ops_in(path, DType.FP32) == []


@pytest.mark.parametrize("scale", [1e-3, 1e-5])
def test_outputs_too_small_for_float16_are_not_flushed_to_zero(path, scale):
    model, x = Fn(lambda x: (x * scale).tanh() * 1e-4).eval(), rand(64)
    pippin.convert(model, (x,), path=path)
    torch.testing.assert_close(pippin.load(path)(x), model(x), rtol=1e-2, atol=0)
