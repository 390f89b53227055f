import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.compare import assert_converts, rand


def every_activation(x):
    plain = [F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish]
    plain += [F.hardsigmoid, F.hardswish, F.softplus, F.logsigmoid, F.softsign, F.tanhshrink]
    plain += [F.hardshrink, F.softshrink, F.rrelu, F.glu]
    return [
        *(activation(x) for activation in plain),
        F.celu(x, 0.5),
        F.elu(x, 2.0),
        F.gelu(x, approximate="tanh"),
        F.hardtanh(x, -0.5, 3),
        F.leaky_relu(x, -2),
        F.softplus(x, beta=2, threshold=1),
        F.threshold(x, 0.5, -3),
    ]


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_activations_match_over_a_wide_range(precision):
    wide = torch.linspace(-60, 60, 16).view(2, 8)
    ops = assert_converts(every_activation, rand(2, 8), others=[(wide,)], precision=precision)
    assert "softplus" not in ops


def test_softplus_keeps_small_results():
    assert_converts(lambda x: F.softplus(x).log(), torch.linspace(-30, 0, 16))


def test_activations_of_integers():
    x = torch.arange(-4, 8)
    assert_converts(lambda x: (F.relu(x), F.relu6(x), F.threshold(x, 2, 9)), x)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 3), (1, 3, 2, 3)])
def test_prelu_has_a_slope_for_each_channel(shape):
    layer = nn.PReLU(3)
    nn.init.normal_(layer.weight)
    assert_converts(nn.Sequential(layer, nn.PReLU()), rand(*shape))
