"""Each cure that a refusal prints is followed here, and the model then converts and matches."""

import random
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import pippin
from tests.capture.test_python import keeps
from tests.capture.test_state import counts_in_python, grows
from tests.support.compare import Fn, assert_converts, rand

X, LINE = rand(4, 6), rand(6)


class Try(NamedTuple):
    model: object
    args: tuple = (X,)
    options: dict | None = None


def flexible(model, *args, **limits):
    dim = Dim("n", **{"max": 8} | limits)
    return Try(model, args or (LINE,), {"dynamic_shapes": ({-1: dim},)})


def listed(model, *args):
    return Try(model, args or (LINE,), flexible(model).options | {"sizes": {"n": [4, 6]}})


def stateful(step, total=None, **options):
    buffers = {"total": torch.zeros(6) if total is None else total}
    return Try(keeps(step, buffers, calls=0), (LINE,), options)


def adds(self, x):
    return x * self.total.add_(x.sum()).sum()


def checked(x):
    torch._check((total := x.abs().sum().item()) > 0)
    return x if total > 0 else -x


def checked_count(x):
    torch._check(len(chosen := x[x.abs() > 0]) > 0)
    return chosen if len(chosen) else None


def halves(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def halves_in_a_loop(x):
    return torch.while_loop(lambda x: x.abs().max() > 1, lambda x: (x / 2,), (x,))[0]


def catches(x):
    try:
        torch._assert(x.sum() > 0, "negative")
    except AssertionError:
        return -x
    return x


def fills(self, x):
    self.total.index_copy_(0, self.position, x[None])
    self.position += 1
    return self.total.sum()


def learns(self, x):
    return x + self.total.add_(x)


def sharing(twin):
    total = torch.zeros(6)
    step = lambda self, x: self.total.add_(x) + self.twin  # noqa: E731
    return Try(keeps(step, {"total": total, "twin": twin(total)}), (LINE,))


def rebinds(x):
    y = x + 1
    y.data = x[:2]
    return y


def seeds(x):
    torch.manual_seed(0)
    return x + torch.randn(6)


def lazy(is_called):
    layer = nn.LazyLinear(2).eval()
    return (layer(X), layer)[1] if is_called else layer


def recurrent(packed, layer=nn.GRU(6, 2).eval()):  # noqa: B008
    return layer(packed)[1]


def weighted(weight):
    return Try(keeps(lambda self, x: x @ self.weight, {"weight": weight}))


def bounded(x, most):
    count = x.argmax().item() + 1
    torch._check(count <= most) if most else None
    return torch.arange(count).float().cumprod(0)


def dropping(train):
    def function(x, weights=[w.detach() for w in nn.GRU(6, 6, 2).parameters()]):  # noqa: B006, B008
        return torch.gru(x[None], torch.zeros(2, 4, 6), weights, True, 2, 0.5, train, False, False)

    return function


A = Dim("a", max=8)
ONES = torch.ones(1, 1, 3)
# A part of the cure, with a model that gets it and the same model once the cure is followed.
CURES = {
    "Use torch.where or torch.cond": (
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.where(x.sum() > 0, x, -x),
        lambda x: torch.cond(x.sum() > 0, torch.clone, torch.neg, (x,)),
    ),
    "say so with torch._check": (lambda x: x if x.abs().sum().item() > 0 else -x, checked),
    "Treat all sizes alike, with masks": (
        lambda x: y if len(y := x[x.abs() > 0]) else None,
        lambda x: x * (x.abs() > 0),
        checked_count,
    ),
    "Work on all the entries at once": (
        lambda x: sum(item * 2 for item in x[x > 0]),
        lambda x: (x * 2 * (x > 0)).sum(),
    ),
    "Use torch.where or torch.cond, or for a loop": (halves, halves_in_a_loop),
    "Choose between the results": (catches, lambda x: torch.where(x.sum() > 0, x, -x)),
    "Write this step with torch functions": (
        lambda x: torch.from_numpy(np.tanh(x.numpy())),
        torch.tanh,
    ),
    "Assign to the variable": (rebinds, lambda x: x[:2]),
    "Call the model once first": (lazy(False), lazy(True)),
    "with dense float weights": (weighted(torch.eye(6).to_sparse()), weighted(torch.eye(6))),
    "Pass the padded batch and its lengths": (
        Try(recurrent, (PackedSequence(X, tensor([2, 2])),)),
        Try(lambda x, n: recurrent(pack_padded_sequence(x, n)), (X.view(2, 2, 6), tensor([2, 2]))),
    ),
    "Keep it in a buffer of fixed shape": (stateful(counts_in_python), stateful(adds)),
    "Make it at its full size": (
        stateful(grows),
        Try(keeps(fills, {"total": torch.zeros(4, 6), "position": tensor([0])}), (LINE,)),
    ),
    "Make it a buffer": (
        Try(keeps(learns, total=nn.Parameter(torch.zeros(6), False)), (LINE,)),
        stateful(learns),
    ),
    "Give each its own clone": (sharing(lambda x: x.view(6)), sharing(torch.clone)),
    "Compute a new tensor instead": (
        lambda x: x.clone().view(torch.int32).add_(1).sum() + x.clone().resize_(2),
        lambda x: x.flatten()[:2],
    ),
    "Draw the numbers with torch": (
        lambda x: x * random.random(),
        lambda x: x + torch.rand(()).floor(),
    ),
    "Draw the numbers in __init__": (
        seeds,
        stateful(lambda self, x: x + self.total, total=torch.randn(6)),
    ),
    "Draw the numbers outside the model": (
        lambda x: x + torch.poisson(x.abs()),
        Try(lambda x, noise: x + noise, (X, torch.poisson(X.abs()))),
    ),
    "Keep its size out of int(), range() and loops": (
        flexible(lambda x: sum(x[at] for at in range(x.shape[0]))),
        flexible(lambda x: x.sum()),
        listed(lambda x: sum(x[at] for at in range(x.shape[0]))),
    ),
    'Use Dim("n", min=5, max=8)': (
        flexible(lambda x: x if len(x) > 4 else -x),
        flexible(lambda x: x if len(x) > 4 else -x, min=5),
    ),
    "Squeeze only axes of fixed size": (
        flexible(lambda x: x[None].squeeze()),
        flexible(lambda x: x[None].squeeze(0)),
        flexible(lambda x: x[None].squeeze(), min=2),
    ),
    "Keep integers within 32 bits": (
        lambda x: torch.where(x > 0, x.long(), 2**40),
        lambda x: torch.where(x > 0, x.long(), torch.iinfo(torch.int32).max),
    ),
    "Compute in float32": (lambda x: x.double() * 1e200 / 1e200, lambda x: x.float()),
    'Pass target="ios18"': (stateful(adds, target="ios17"), stateful(adds, target="ios18")),
    "Merge two axes.": (
        lambda x: x.view(2, 2, 1, 2, 3, 1).exp(),
        lambda x: x.view(2, 2, 2, 3, 1).exp(),
    ),
    "Merge two axes, or leave out the empty buffer": (
        stateful(adds, torch.zeros([2] * 6)),
        stateful(adds, torch.zeros([4, *[2] * 4])),
    ),
    "Do not return it": (flexible(lambda x: (x, x[None][:0])), flexible(lambda x: x + 0)),
    "Pass dropout_p=0": (
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0),
    ),
    "Pass training=False": (lambda x: F.dropout(x), lambda x: F.dropout(x, training=False)),
    "Call eval() on the model": (lambda x: dropping(True)(x), Fn(dropping(False))),
    "Convert values with .to()": (lambda x: x.view(torch.int32), lambda x: x.to(torch.int32)),
    "Use float16": (lambda x: x.to(torch.float8_e4m3fn).float(), lambda x: x.half().float()),
    "Leave that tensor out": (
        lambda x: torch.cond(x.sum() > 0, lambda: (x + 1, x[:0] + 1), lambda: (-x, -x[:0])),
        lambda x: torch.cond(x.sum() > 0, lambda: x + 1, lambda: -x),
    ),
    "Pad both results to one shape": (
        lambda x: torch.ones(n + 1) if (n := x.long().sum().item()) > 0 else x[0],
        lambda x: (torch.arange(6) <= n).float() if (n := x.long().sum().item()) > 0 else x[0],
    ),
    "Use a fixed window, or adaptive pooling": (
        flexible(lambda x: F.conv1d(x[None], ONES, padding=x.shape[0]), min=2),
        flexible(lambda x: F.conv1d(x[None], ONES, padding=2), min=2),
    ),
    "Cast the input and weight to float": (
        lambda x: F.conv1d(x.long()[:, None], ONES.long()),
        lambda x: F.conv1d(x.long().float()[:, None], ONES),
    ),
    "Give the weight a fixed shape": (
        flexible(lambda x: F.conv1d(torch.ones(1, 9), x[None, None])),
        Try(lambda x: F.conv1d(torch.ones(1, 9), x[None, None]), (LINE,)),
    ),
    "Count dim from 0": (lambda x: x.unique(dim=-1), lambda x: x.unique(dim=1)),
    "Pad the signal to a fixed length": (
        flexible(lambda x: torch.fft.rfft(x).abs(), max=9000),
        flexible(lambda x: torch.fft.rfft(F.pad(x, (0, 9216 - len(x)))).abs(), max=9000),
    ),
    "Solve it outside the model, or pass fallback=True": (
        Try(lambda x: torch.linalg.inv(x + 99 * torch.eye(99)), (rand(99, 99),)),
        Try(
            lambda x: torch.linalg.inv(x + 99 * torch.eye(99)), (rand(99, 99),), {"fallback": True}
        ),
    ),
    "Cast the input to float": (
        lambda x: F.avg_pool2d(x.long()[None], 2),
        lambda x: F.avg_pool2d(x.long().float()[None], 2),
    ),
    "Bound it with torch._check": (lambda x: bounded(x, None), lambda x: bounded(x, 24)),
    "Use a fixed step": (flexible(lambda x: x[:: len(x)]), flexible(lambda x: x[::8])),
    "Sort fewer entries, or pass stable=False": (
        Try(lambda x: x.sort(stable=True).values, (rand(50_000),)),
        Try(lambda x: x.sort(stable=False).values, (rand(50_000),)),
    ),
    "Call .clone(memory_format=torch.contiguous_format) first": (
        lambda x: x[1:, 1:].as_strided((2, 2), (6, 5)),
        lambda x: x[1:, 1:].clone(memory_format=torch.contiguous_format).as_strided((2, 2), (6, 5)),
    ),
    "for that axis in dynamic_shapes": (
        Try(torch.add, (LINE, LINE + 1), {"dynamic_shapes": ({0: A}, {0: Dim("b", max=8)})}),
        Try(torch.add, (LINE, LINE + 1), {"dynamic_shapes": ({0: A}, {0: A})}),
    ),
    "Leave it out": (
        Try(lambda x, y: x + y.sum(), (LINE, rand(0, 6)), {"dynamic_shapes": ({0: A}, {1: A})}),
        flexible(lambda x: x + 0),
    ),
    "Find them on the host": (
        Try(lambda x: x.unique(dim=0).sum(), (rand(50_000, 2),)),
        Try(lambda x: x.sum(), (rand(50_000, 2).unique(dim=0),)),
    ),
    "Raise the minimum of the Dim.": (
        flexible(lambda x: x.chunk(2)[1]),
        flexible(lambda x: x.chunk(2)[1], min=2),
    ),
    "give these axes fixed sizes": (
        lambda x: (
            x[x[:, 0] > 0][:, x[0] > 0]
            .reshape(-1, 1, len(x[0][x[0] > 0]))
            .unflatten(1, (1, 1))
            .mT.flatten(1, 2)
        ),
        lambda x: x * (x[:, :1] > 0) * (x[:1] > 0),
    ),
    "Give the axes that it acts on fixed sizes": (
        flexible(lambda x: F.pdist(x[:, None]), min=3),
        listed(lambda x: F.pdist(x[:, None])),
    ),
    "Rewrite this step so that torch.export.export accepts it": (
        lambda x: x.to_sparse().coalesce().values().storage()[0] + x,
        lambda x: x[0, 0] + x,
    ),
    "Or pass fallback=True": (
        torch.linalg.svdvals,
        Try(lambda x: torch.linalg.svdvals(x * 2), options={"fallback": True}),
    ),
    "Write it with other ops": (
        lambda x: torch.linalg.svdvals(x).square().sum(),
        lambda x: x.square().sum(),
    ),
}


def as_try(item):
    item = item if isinstance(item, Try) else Try(item)
    return item._replace(options=item.options or {})


@pytest.mark.sweep
@pytest.mark.parametrize("cure", CURES)
def test_a_cure_works(cure, tmp_path):
    refused, *cured = map(as_try, CURES[cure])
    with pytest.raises(pippin.PippinError, match=re.escape(cure)):
        pippin.convert(refused.model, refused.args, path=tmp_path / "m", **refused.options)
    for each in cured:
        assert_converts(each.model, *each.args, **each.options)


def test_one_refusal_lists_obstacles_of_every_kind_with_their_code():
    def step(self, x):
        self.total = torch.cat([self.total, x])
        if x.mean() > 0.5:
            x = x * 2
        elif x.std() < 0.1:
            x = x + 1
        for _ in range(x.argmax()):
            x = x.sin()
        return torch.linalg.svdvals(x.view(2, 3)) + self.total.sum()

    with pytest.raises(pippin.Refused) as raised:
        pippin.convert(stateful(step).model, LINE, path="unwritten.mlpackage")
    codes = sorted(refusal.code for refusal in raised.value.refusals)
    assert codes == [*["data-dependent"] * 3, "state", "unsupported"]
    for code in ("if x.mean() > 0.5:", "elif x.std() < 0.1:", "for _ in range(x.argmax()):"):
        assert re.search(rf"{re.escape(__file__)}:\d+: {re.escape(code)}", str(raised.value))
