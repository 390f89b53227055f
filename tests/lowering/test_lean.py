"""Each rewrite saves its ops and keeps the numbers, and leaves look-alikes alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pippin.capture.api import capture
from pippin.lowering import Plan, finish, lower
from pippin.lowering.passes.masks import MASKED
from pippin.package.constant import Constant
from pippin.package.types import Target
from tests.support.compare import assert_converts, rand


class Then(nn.Module):
    """A layer, and a function of its result."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return norm


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (lambda: nn.Conv2d(4, 6, 3, bias=False), "conv"),
        (lambda: nn.Conv2d(4, 6, 3, groups=2), "conv"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), "conv_transpose"),
    ],
)
def test_batch_norm_folds_into_a_convolution(layer, op):
    assert assert_converts(nn.Sequential(layer(), batch_norm(6)), rand(1, 4, 5, 5)) == [op]


def test_a_batch_norm_on_its_own_is_one_op():
    assert assert_converts(batch_norm(3), rand(2, 3, 4, 4)) == ["batch_norm"]


def test_scales_and_shifts_fold_into_linear_layers_and_norms():
    gain = rand(4)
    for layer, op in ((nn.Linear(4, 4), "linear"), (nn.LayerNorm(4, 1e-5, False), "layer_norm")):
        assert assert_converts(Then(layer, lambda y: (y - gain) * gain / 3), rand(2, 4)) == [op]


def test_a_scale_folds_across_a_reshape_that_keeps_the_channels():
    gain = rand(4)
    model = Then(nn.Linear(4, 4), lambda y: y.flatten(0, 1) * gain + gain)
    assert assert_converts(model, rand(2, 3, 4)) == ["linear", "reshape"]


def test_a_scale_folds_across_the_attention_product():
    def scores(y):
        return (y.view(3, 2, 2).transpose(0, 1) @ torch.arange(12.0).view(2, 2, 3)) * 0.3

    assert "mul" not in assert_converts(Then(nn.Linear(4, 4), scores), rand(3, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: (y * 2, y),
        lambda y: y * torch.arange(4.0)[:, None],
        lambda y: y.T * torch.arange(4.0),
        lambda y: y * torch.ones(2, 1, 4).cumsum(0),
        lambda y: y.view(2, 8) * torch.arange(8.0),
        lambda y: y * 1e-6,
    ],
    ids=["second user", "other axis", "transposed", "broadcast", "reshaped", "too small for fp16"],
)
def test_scales_that_must_not_fold(function):
    assert "mul" in assert_converts(Then(nn.Linear(4, 4), function), rand(4, 4))


def test_a_shared_weight_is_not_copied():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, Then(layer, lambda y: y * 2))
    assert assert_converts(model, rand(2, 4)) == ["linear", "linear", "mul"]


def tanh_gelu(x, cube=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cube * x.pow(3))))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (tanh_gelu, "gelu"),
        (lambda x: x * (0.5 * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh())), "gelu"),
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda x: x * torch.sigmoid(1.702 * x), "gelu"),
        (lambda x: torch.sigmoid(x) * x, "silu"),
    ],
)
def test_activations_written_by_hand(function, op):
    assert assert_converts(lambda x, y: function(x + y), rand(8), rand(8)) == ["add", op]


def test_other_constants_are_another_function():
    ops = assert_converts(lambda x, y: (tanh_gelu(x, 0.0447), y * x.sigmoid()), rand(8), rand(8))
    assert not {"gelu", "silu"} & set(ops)


def test_layer_norm_written_by_hand():
    gain = rand(3, 1)

    def normalize(x):
        mean = x.mean(1, keepdim=True)
        variance = (x - mean).pow(2).mean(1, keepdim=True)
        return gain * ((x - mean) / torch.sqrt(variance + 1e-6)) + gain

    assert assert_converts(normalize, rand(2, 3, 4)) == ["layer_norm"]


def test_rms_norm_takes_four_ops():
    norm = nn.RMSNorm(8, eps=0.1)
    nn.init.normal_(norm.weight)
    assert assert_converts(norm, rand(2, 8)) == ["reduce_sum_square", "rsqrt", "mul", "mul"]


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
        lambda x: ((x * x).mean(1, keepdim=True) + 0.1).rsqrt() * x.float(),
        lambda x: (x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt()).type_as(x),
    ],
)
def test_so_does_an_rms_norm_written_by_hand(norm):
    gain = rand(8)
    model = Then(nn.Identity(), lambda x: gain * norm(x))
    assert assert_converts(model, rand(2, 8)) == ["reduce_sum_square", "rsqrt", "mul", "mul"]


@pytest.mark.parametrize(
    ("amounts", "value", "ops"),
    [
        ((0, 1, 2, 0), 0, ["conv"]),
        ((1, 1), 2, ["pad", "conv"]),
        ((0,) * 6 + (1, 0), 0, ["pad", "conv"]),
    ],
)
def test_padding_with_zeros_moves_into_a_convolution(amounts, value, ops):
    weight = rand(2, 2, 3, 3)
    x = rand(1, 2, 4, 4)
    assert (
        assert_converts(lambda x: F.conv2d(F.pad(x, amounts, value=value), weight, padding=1), x)
        == ops
    )


def test_transposes_around_a_norm_cancel():
    gain, mask = rand(3), rand(5, 1)

    def channels_last(x):
        y = F.gelu(F.layer_norm(x.permute(0, 2, 3, 1), (3,), gain, gain)) * mask
        return y.softmax(-1).permute(0, 3, 1, 2)

    ops = assert_converts(channels_last, rand(2, 3, 4, 5))
    assert ops == ["layer_norm", "gelu", "mul", "softmax"]


def test_repeating_heads_is_one_op():
    def repeat_kv(x):
        return x[:, :, None].expand(2, 3, 2, 4, 5).reshape(2, 6, 4, 5)

    assert assert_converts(repeat_kv, rand(2, 3, 4, 5)) == ["concat"]


@pytest.mark.parametrize("wide", [{"select"}, {"select", "add", "softmax"}])
def test_a_mask_is_made_finite_if_it_ever_reaches_float16(wide):
    def function(scores, keep):
        return (scores + torch.where(keep, 0.0, -1e9)).softmax(-1)

    lowered = lower(capture(function, (rand(3), rand(3) > 0)), Target.IOS18)
    keep = frozenset(op for op in lowered.function.block.walk() if op.type in wide)
    ops = finish(lowered, Plan(keep)).block.walk()
    constants = (x for op in ops if op.type == "select" for x in op.operands())
    least = min(x.array().min() for x in constants if isinstance(x, Constant))
    assert least == (-1e9 if "softmax" in wide else MASKED)
