"""Python on counts and lengths that come from the data, and packed sequences."""

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pippin
from tests.capture.test_state import Keeps
from tests.support.calls import each
from tests.support.compare import assert_converts, rand

SOME, NONE, ONE, ALL = (
    (tensor(x),) for x in ([1.0, -2, 3, -4], [-1.0, -2, -3, -4], [-1.0, 2, -3, -4], [4.0, 3, 2, 1])
)


def selects_twice(x):
    if not len(x := x[x > 0]):
        return x
    x = x[x > x.max() - 2]
    return x.new_zeros(0) if x.numel() == 0 else x - x.min()


def skips_empty_groups(x):
    found = [part.mean() for part in (x[x > 2], x[x < -3]) if len(part) > 0]
    return torch.stack(found).sum() if found else x.new_full((), 7)


def checks_on_one_way(x):
    if (x > 0).sum() > 1:
        torch._assert(x[0] > 0, "not for these inputs")
        return x * 2
    return x - 1


def by_type(x):
    count = int(x.gt(0).sum())
    assert isinstance(count, int) and isinstance(3, int | float) and int("12") == 12
    return x * count + float(x.max()) + int(np.ones(1, dtype=int)[0]) + int(x[0] > 0)


@each(
    early_return=selects_twice,
    reshaped=lambda x: y.view(-1, 1) if len(y := x[x > 0]) else y[:, None],
)
def test_ways_that_agree_need_no_branch(call):
    assert "cond" not in assert_converts(call, *SOME, others=[NONE, ONE, ALL])


@each(
    default=lambda x: y.mean() if len(y := x[x > 0]) else x.sum(),
    first=lambda x: y[0] if (y := x[x > 0]).numel() else x[0],
    other_shape=lambda x: y * 2 if len(y := x[x > 0]) else x.new_ones(2),
    exactly_one=lambda x: -y if len(y := x[x > 0]) == 1 else y,
    two_counts=lambda x: x if len(x[x > 0]) > len(x[x < 0]) else -x,
    any_of_a_mask=lambda x: x - x[x > 0].min() if (x > 0).any() else x,
    an_index=lambda x: x.exp() if x.argmax().item() < 2 else x,
    several=skips_empty_groups,
    asserting=checks_on_one_way,
)
@pytest.mark.parametrize("precision", ["auto", pytest.param("float32", marks=pytest.mark.sweep)])
def test_ways_that_differ_are_kept(call, precision):
    assert "cond" in assert_converts(call, *SOME, others=[NONE, ONE, ALL], precision=precision)


def test_a_kept_branch_with_layers_state_and_a_flexible_size():
    def step(self, x):
        if len(rows := x[x[:, 0] > 0]) > 1:
            self.total += self.layer(rows).mean(0)
        return x + self.total

    model = Keeps(step, total=torch.zeros(4))
    model.layer = nn.Linear(4, 4)
    others = [(-rand(2, 4).abs(),), (rand(7, 4),), (rand(1, 4),), (rand(8, 4).abs(),)]
    assert_converts(model, rand(5, 4), others=others, dynamic_shapes=({0: Dim("n", max=8)},))


def test_int_and_float_stay_symbolic_and_stay_types():
    assert_converts(by_type, *SOME, others=[NONE, ALL])
    assert not {"int", "float"} & globals().keys()


def test_a_way_that_raises_is_a_check(tmp_path):
    def function(x):
        if len(chosen := x[x > 0]) != 2:
            raise ValueError
        return x + chosen.sum()

    pippin.convert(function, SOME, path=tmp_path / "m.mlpackage")
    package = pippin.load(tmp_path / "m.mlpackage")
    assert torch.equal(package(*SOME), function(*SOME))
    assert package(*ALL).isnan().all() and package(*NONE).isnan().all()


def remembers_an_empty_call(self, x):
    result = x if self.is_fresh else -x
    if not len(x[x > 0]):
        self.is_fresh = False
    return result


@each(
    none_for_nothing=lambda self, x: y if len(y := x[x > 0]) else None,
    other_rank=lambda self, x: y if len(y := x[x > 0]) else x.sum(),
    loop=lambda self, x: sum(row * 2 for row in x[x > 0]),
    python_state=remembers_an_empty_call,
)
def test_ways_that_no_graph_joins_are_refused(call):
    model = Keeps(call).eval()
    model.is_fresh = True
    assert {refusal.code for refusal in pippin.explain(model, SOME)} == {"data-dependent"}


@pytest.mark.sweep
def test_too_many_ways_are_refused():
    (refusal,) = pippin.explain(lambda x: x * sum(bool(len(x[x > at])) for at in range(6)), SOME)
    assert "ways through" in refusal.reason


class Packed(nn.Module):
    def __init__(self, layer, between=None, **padding):
        super().__init__()
        self.layer, self.between, self.padding = layer, between, padding

    def forward(self, x, lengths=(2, 5, 4)):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        if self.between:
            packed = packed._replace(data=self.between(packed.data))
        packed, final = self.layer(packed)
        return pad_packed_sequence(packed, batch_first=True, **self.padding), final


@pytest.mark.parametrize(
    "model",
    [
        lambda: Packed(nn.LSTM(4, 3, 2, bidirectional=True)),
        lambda: Packed(nn.LSTM(4, 3, proj_size=2, bias=False), total_length=7, padding_value=9),
        lambda: Packed(nn.RNN(4, 3), lambda data: data - data.mean(0)),
    ],
)
def test_packed_sequences(model):
    others = [(rand(3, 5, 4), tensor(lengths)) for lengths in ([5, 5, 5], [1, 3, 2])]
    assert_converts(model(), rand(3, 5, 4), tensor([2, 5, 4]), others=others)


def test_packed_sequences_of_known_lengths_have_fixed_shapes():
    assert "non_zero" not in assert_converts(Packed(nn.LSTM(4, 3)), rand(3, 5, 4))


@pytest.mark.sweep
def test_packed_sequences_at_flexible_sizes():
    batch, length = Dim("batch", max=4), Dim("length", max=9)
    others = [(rand(1, 9, 4), tensor([7])), (rand(4, 2, 4), tensor([1, 2, 2, 1]))]
    assert_converts(
        Packed(nn.LSTM(4, 3, bidirectional=True)),
        *(rand(3, 5, 4), tensor([2, 5, 4])),
        others=others,
        dynamic_shapes=({0: batch, 1: length}, {0: batch}),
    )


def test_what_follows_a_branch_is_in_the_graph_once():
    def step(self, x):
        return self.layer(x - x[x > 0].min() if (x > 0).any() else x)

    model = Keeps(step)
    model.layer = nn.Linear(4, 4)
    assert assert_converts(model, *SOME, others=[NONE]).count("linear") == 1


def test_a_shape_as_a_tensor_stays_flexible():
    def function(x):
        return x / torch._shape_as_tensor(x).max() + torch.as_tensor([len(x), 1.5])

    assert_converts(
        function, rand(3, 2), others=[(rand(7, 2),)], dynamic_shapes=({0: Dim("n", max=8)},)
    )
