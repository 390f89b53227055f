import math

import pytest
import torch.nn.functional as F
from torch.export import Dim

from tests.support.compare import assert_converts, rand

SHAPES = [(2, 2, 9), (1, 2, 6, 7), (1, 1, 5, 6, 7)]
WINDOWS = [(2, 2, 0), (3, 2, 1), (2, 3, 1), (1, 3, 0)]


def functions(x, *names):
    return [getattr(F, f"{name}_pool{x.dim() - 2}d") for name in names]


def sliding(x, windows=WINDOWS):
    average, largest = functions(x, "avg", "max")
    results = [average(x, 2), largest(x, 2), average(x[0], 3, 1, 1), largest(x[0], 3, 1, 1)]
    for window in windows:
        results += [average(x, *window, True, counted) for counted in (True, False)]
        results.append(largest(x, *window, ceil_mode=True))
    return results


def gathered(x):
    (largest,) = functions(x, "max")
    ties = x.round()
    return [
        largest(x, 2, 2, 1, dilation=3, ceil_mode=True),
        largest(ties, 3, 2, 1, return_indices=True),
        largest(ties, 2, 1, 1, dilation=2, return_indices=True),
    ]


def adaptive(x):
    average, largest = functions(x, "adaptive_avg", "adaptive_max")
    results = [pool(x, count) for pool in (average, largest) for count in (1, 3, 4, 8)]
    return [*results, largest(x.round(), 2, return_indices=True)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("pool", [sliding, gathered, adaptive])
def test_fixed_sizes(pool, shape):
    ops = assert_converts(pool, rand(*shape) - 1)
    assert pool is not sliding or "gather" not in ops


def overlapping(x):
    """With gaps between the windows, PyTorch's count of them branches on the size."""
    return sliding(x, WINDOWS[:2])


@pytest.mark.parametrize("pool", [overlapping, gathered, adaptive])
def test_flexible_sizes(pool):
    flexible = ({3: Dim.DYNAMIC(min=9, max=16)},)
    others = [(rand(1, 2, 6, width),) for width in (9, 11, 16)]
    assert_converts(pool, rand(1, 2, 6, 10), dynamic_shapes=flexible, others=others)


def test_rarer_forms():
    def pool(x):
        return [
            F.avg_pool2d(x, (3, 2), (2, 1), (1, 0), ceil_mode=True, divisor_override=5),
            F.lp_pool2d(x, 2, 2),
            F.max_pool2d((x * 9).int(), 2),
            F.adaptive_avg_pool2d(x, (None, 1)),
        ]

    assert_converts(pool, rand(1, 2, 6, 5))


def test_the_index_of_a_nan():
    x = rand(1, 2, 4, 4)
    x[0, 1, 2, 3] = math.nan
    assert_converts(lambda x: F.max_pool2d(x, 2, return_indices=True), x)


def test_even_adaptive_pooling_is_one_op():
    def pool(x):
        return F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, (2, 3))

    assert assert_converts(pool, rand(1, 2, 4, 6)) == ["reduce_mean", "max_pool"]


def test_a_window_of_the_whole_flexible_input():
    def pool(x):
        return F.avg_pool2d(x, x.shape[2:]), F.max_pool1d(x[0], kernel_size=x.size(3))

    flexible = ({2: Dim("height", max=9), 3: Dim("width", max=9)},)
    assert_converts(pool, rand(1, 2, 4, 6), dynamic_shapes=flexible, others=[(rand(1, 2, 9, 3),)])
