import math

import pytest
import torch
from torch import linalg, tensor
from torch.export import Dim

from tests.support.calls import arguments, each
from tests.support.compare import assert_converts, rand

INF, NAN = math.inf, math.nan
TENSORS = {
    "x": torch.linspace(-2, 3, 24).sin().view(2, 3, 4),
    "n": tensor([[-4, 0, 2, 2], [-2, -6, -6, -1], [0, 0, 0, 0]]),
    "p": tensor([[True, True, True], [False, False, False], [False, True, True]]),
    "ties": tensor([[1.0, 3, 3, 1], [2, 2, 2, 2], [0, NAN, 5, NAN], [-INF, -INF, -INF, -INF]]),
    "masked": tensor([[0.0, -INF, 90], [-INF, -INF, -INF], [INF, 1, 2], [1e6, 1e6, 0]]),
    "s": tensor(1.5),
}


@each(
    floats=lambda x: (
        x.sum(),
        x.sum((0, -1), True),
        x.prod(1),
        x.mean(-1),
        x.amax((1, 2)),
        x.min(),
    ),
    integers=lambda n: (n.sum(0), n.prod(1), n.amin(1), n.any(1), n.all(1), n.count_nonzero(1)),
    bools=lambda p: (p.sum(), p.prod(0), *p.max(1), *p.min(1), p.any(()), p.cumsum(1), p.all()),
    dtype=lambda x, n: ((x * 3).sum(dtype=torch.int64), n.mean(1, dtype=torch.float32)),
    rank_0=lambda s: (
        s.sum(0),
        s.var(),
        *s.max(0),
        s.argmin(),
        s.softmax(0),
        s.cumprod(0),
        s.norm(),
    ),
    empty=lambda x: (x[:, :0].sum(1), x[:0].prod(0), x[:0].mean(), x[:0].all(), x[:0].logsumexp(0)),
    variance=lambda x: (x.var(), x.std(1), *torch.var_mean(x, (0, 2), correction=0, keepdim=True)),
    far_from_zero=lambda x: (x + 1000).var(-1),
    norms=lambda x: [linalg.vector_norm(x, p, -1) for p in (0, 1, 2, 3, 0.5, -1, INF, -INF)],
    first_of_ties=lambda ties, n: (*ties.max(1), *ties.min(0), ties.argmax(), n.argmin(-1, True)),
    masks=lambda masked: (masked.logsumexp(1), masked.log_softmax(1), masked.logcumsumexp(1)),
    quantiles=lambda x, ties: (x.quantile(0.3, 1), ties[:3].nanquantile(tensor([0.5, 1]), 1, True)),
    membership=lambda n: (torch.isin(n, n[0]), torch.isin(n, 2, invert=True), torch.isin(-6, n)),
    scans=lambda x, n, ties: (x.cumprod(1), n.cumprod(1), *ties.cummax(1), *n.cummin(-1)),
)
def test_matches_pytorch(call):
    assert_converts(call, *arguments(call, **TENSORS))


def test_flexible_axes():
    def reduce(x):
        return x.var(1), x.argmax(1), x.argmin(), x.cumprod(1), *x.cummax(1), x.logsumexp(1)

    flexible = ({0: Dim("rows", max=4), 1: Dim("length", max=9)},)
    assert_converts(
        reduce, rand(2, 5), others=[(rand(1, 2),), (rand(4, 9),)], dynamic_shapes=flexible
    )


def test_axes_that_are_empty_only_for_some_inputs():
    def reduce(x, n):
        chosen = x[x > 0]
        return (
            *((chosen > 1).any(), (chosen > 1).all(), chosen.log_softmax(0)),
            n[:, 1:].float().logsumexp(1),
            *(n[n > 0].bincount(minlength=2), torch.isin(n, n[0, 1:]), (n[:, 1:] > 0).all(1)),
        )

    x, n = TENSORS["x"], TENSORS["n"]
    flexible = (None, {1: Dim("length", max=4)})
    assert_converts(reduce, x, n, others=[(-x.abs(), n[:, :1])], dynamic_shapes=flexible)


@each(
    log_softmax=lambda x: x.log_softmax(-1),
    logsumexp=lambda x: x.logsumexp(-1),
    logcumsumexp=lambda x: x.logcumsumexp(-1),
    norm=lambda x: (x * 10).norm(dim=-1),
)
def test_stable_in_half_precision(call):
    x = tensor([[40.0, 1.0, -3.0], [-60.0, 0.5, 70.0]])
    assert "reduce_log_sum_exp" not in assert_converts(call, x, precision="float16")


def test_argmax_stores_nothing_the_size_of_its_input():
    assert "fill" in assert_converts(lambda logits: logits.argmax(-1), rand(64, 1000))


def test_more_terms_than_half_precision_can_count():
    assert_converts(lambda x: x.logsumexp(-1), torch.zeros(1, 70_000), precision="float16")


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_argmax_does_not_rest_on_core_mls_order_of_ties(precision):
    ids = tensor([[49_406, 49_407, 49_407, 3]])
    types = assert_converts(
        lambda ids: (ids.argmax(-1), ids.float().argmax()), ids, precision=precision
    )
    assert "reduce_argmax" not in types
