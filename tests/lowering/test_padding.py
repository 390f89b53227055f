import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support.compare import assert_converts, rand

MODES = ["constant", "reflect", "replicate", "circular"]


@pytest.mark.parametrize("mode", MODES)
def test_fixed_amounts(mode):
    def pad(x):
        return [
            F.pad(x[0, 0], (2, 1), mode),
            F.pad(x[0], (1, 0, 0, 3), mode),
            F.pad(x, (1, 2, 0, 1, 2, 1), mode),
            F.pad(x[0], (-1, 2, 2, -1), mode),
            F.pad((x[0] * 9).long(), (1, 2, 1, 1), mode),
        ]

    assert_converts(pad, rand(1, 2, 3, 4, 5))


def test_values_and_sizes_beyond_the_op():
    def pad(x):
        return [
            F.pad(x, (1, 1, 0, 0, 1, 0), value=-2.5),
            F.pad(x > 0, (1, 2), value=True),
            F.pad(x[..., :0], (1, 2), value=3),
            F.pad(x, (7, 0), "replicate"),
            torch.constant_pad_nd(x, (-1, -1)),
        ]

    assert_converts(pad, rand(1, 2, 3))


@pytest.mark.parametrize("mode", MODES)
def test_amounts_known_only_at_run_time(mode):
    # PyTorch takes another path when a circular amount is 0.
    least = int(mode == "circular")

    def pad(x, like):
        return F.pad(x, (like.shape[0], like.shape[0] % 3 + least), mode)

    calls = [(rand(1, 2, 7), rand(size)) for size in (4, 2, 3, 6)]
    flexible = (None, {0: Dim.DYNAMIC(min=2, max=6)})
    assert "pad" not in assert_converts(pad, *calls[0], dynamic_shapes=flexible, others=calls[1:])
