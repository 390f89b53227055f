import itertools

import pytest
import torch.nn.functional as F
from torch.export import Dim

from tests.support.compare import assert_converts, rand

TARGETS = [{"size": size} for size in (1, 3, 14)]
TARGETS += [{"scale_factor": factor} for factor in (2, 0.5, 1.1, 1.7)]
IMAGE = (1, 2, 6, 7)
FORMS = [
    ("nearest", (1, 2, 7), False),
    ("nearest", IMAGE, False),
    ("nearest", (1, 1, 3, 4, 5), False),
    ("nearest-exact", IMAGE, False),
    ("area", IMAGE, False),
    ("linear", (1, 2, 7), False),
    ("bilinear", IMAGE, False),
    ("trilinear", (1, 1, 3, 4, 5), False),
    ("bicubic", IMAGE, False),
    ("bilinear", IMAGE, True),
    ("bicubic", IMAGE, True),
    ("lanczos", IMAGE, True),
]


def alignments(mode):
    return (False, True) if mode.endswith(("linear", "cubic")) else (None,)


@pytest.mark.parametrize(("mode", "shape", "antialias"), FORMS)
def test_fixed_sizes(mode, shape, antialias):
    def resize(x):
        return [
            F.interpolate(x, mode=mode, align_corners=align, antialias=antialias, **target)
            # PyTorch's antialiasing repeats the first row of a result that is one pixel wide.
            for target, align in itertools.product(TARGETS[antialias:], alignments(mode))
        ]

    assert_converts(resize, rand(*shape))


@pytest.mark.parametrize(
    ("mode", "antialias"),
    [("nearest", False), ("bilinear", False), ("bicubic", False), ("bilinear", True)],
)
def test_flexible_sizes(mode, antialias):
    def resize(x, like):
        targets = [{"size": 5}, {"size": like.shape}, {"scale_factor": 2}, {"scale_factor": 1.5}]
        return [F.interpolate(x, mode=mode, antialias=antialias, **target) for target in targets]

    calls = [(rand(1, 2, 4, m), rand(3, n)) for m, n in [(6, 8), (4, 16), (13, 3), (5, 5)]]
    flexible = {3: Dim.DYNAMIC(min=4, max=13)}, {1: Dim.DYNAMIC(min=3, max=16)}
    assert_converts(resize, *calls[0], dynamic_shapes=flexible, others=calls[1:])


def test_common_forms_are_one_op():
    def resize(x):
        return F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 5), mode="bilinear")

    assert assert_converts(resize, rand(*IMAGE)) == ["upsample_nearest_neighbor", "resize_bilinear"]


@pytest.mark.parametrize(
    ("mode", "axes"),
    [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)],
)
def test_grid_sample(mode, axes):
    def sample(x, grid):
        options = itertools.product(["zeros", "border", "reflection"], [False, True])
        return [F.grid_sample(x, grid, mode, padding, align) for padding, align in options]

    # Quarters land on ties and edges.
    grid = (rand(2, *[4] * axes, axes, scale=6)).round() / 4
    assert_converts(sample, rand(2, 2, *(4, 5, 3)[:axes]), grid)
