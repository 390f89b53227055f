import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import pippin
from tests.support.compare import Branches, Fn, assert_converts, rand


def layers(axes):
    plain, transposed = getattr(nn, f"Conv{axes}d"), getattr(nn, f"ConvTranspose{axes}d")
    return Branches(
        plain(4, 2, 3),
        plain(4, 4, 3, stride=2, padding=2, dilation=2, groups=2, bias=False),
        plain(4, 2, 2, padding="same", dilation=3),
        plain(4, 2, 3, padding=1, padding_mode="reflect"),
        transposed(4, 2, 3, stride=2, padding=1),
        transposed(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        transposed(4, 2, 2, stride=3, output_padding=2, dilation=2),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("shape", [(2, 4, 7), (1, 4, 5, 6), (1, 4, 3, 4, 5)])
def test_layers(shape):
    assert_converts(layers(len(shape) - 2), rand(*shape))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_unbatched_input():
    assert_converts(layers(2), rand(4, 5, 6))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_flexible_sizes():
    flexible = {0: Dim("batch", max=3), 2: Dim("length", min=6, max=20)}
    others = [(rand(1, 4, 6),), (rand(3, 4, 19),)]
    assert_converts(layers(1), rand(2, 4, 8), dynamic_shapes=(flexible,), others=others)


def test_computed_weights():
    def convolve(x, weight, bias):
        return [
            F.conv2d(x, weight, bias, padding=2, dilation=(2, 1), groups=2),
            F.conv_transpose2d(x, weight, bias, (2, 1), 1, (1, 0), groups=2, dilation=(1, 2)),
        ]

    assert_converts(convolve, rand(1, 4, 5, 5), rand(4, 2, 3, 2), rand(4))


def test_normalized_weights_are_computed_once():
    model = nn.Sequential(weight_norm(nn.Conv1d(2, 3, 3)), spectral_norm(nn.Conv1d(3, 2, 1)))
    assert assert_converts(model, rand(1, 2, 5)) == ["conv", "conv"]


def test_integers_are_refused():
    x = torch.ones(1, 1, 4, dtype=torch.long)
    (refusal,) = pippin.explain(Fn(lambda x: F.conv1d(x, x)).eval(), (x,))
    assert "only floats" in refusal.reason


@pytest.mark.parametrize("target", ["ios17", "ios18", "ios26"])
def test_layers_whose_parameters_are_too_long_for_the_type_check_to_be_shown(target):
    wide = Branches(
        nn.Conv2d(40, 48, 3, dilation=2),
        nn.ConvTranspose2d(40, 48, 3),
        nn.ConvTranspose2d(40, 48, 3, stride=2, groups=2, output_padding=1),
        nn.PReLU(40),
        nn.InstanceNorm2d(40, affine=True),
        nn.LayerNorm((40, 6, 6)),
    )
    assert_converts(wide, rand(1, 40, 6, 6), target=target)
