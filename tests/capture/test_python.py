"""Python as people write it: what it reads from tensors, and what it keeps between calls."""

import collections
import copy
import functools
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrizations, prune

import pippin
from tests.capture.test_state import Keeps
from tests.support.compare import assert_converts, rand


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def keeps(step, buffers=None, **attributes):
    model = Keeps(step, **buffers or {})
    for name, item in attributes.items():
        setattr(model, name, item)
    return model.eval()


def assert_streams(model, **options):
    return assert_converts(model, rand(3, 4), others=[(rand(3, 4),) for _ in range(3)], **options)


def partly_overwritten(self, x):
    table = torch.zeros(3)
    table[1] = 2
    result = x if table[1] > 1 else -x
    table[0] = x[0, 0]
    return result + table.tolist()[0]


def written_through_a_view(self, x):
    one = torch.tensor([1.0])
    one.view(1).add_(x[0, 0])
    return x * one.item()


def changed_after_the_read(self, x):
    result = x * self.picks.sum().item()
    self.picks[0] += 1
    return result


@pytest.mark.parametrize(
    "step",
    [
        lambda self, x: sum(x[:, int(at)] for at in self.picks),
        lambda self, x: [x * at for at in range(self.picks.max())],
        lambda self, x: x if self.picks.any() and 2 in self.picks else -x,
        lambda self, x: x if torch.equal(self.picks, self.picks.flip(0)) else -x,
        lambda self, x: x * np.sum(self.picks.numpy()) * math.sqrt(torch.tensor(x.shape).prod()),
        partly_overwritten,
        written_through_a_view,
        changed_after_the_read,
    ],
)
def test_python_reads_what_does_not_depend_on_the_inputs(step):
    assert_streams(Keeps(step, picks=torch.tensor([0, 2])))


def test_a_write_through_numpy_is_refused():
    def step(self, x):
        self.gain.numpy()[0] += 1
        return x * self.gain

    (refusal,) = pippin.explain(model := Keeps(step, gain=torch.ones(4)), rand(4))
    assert "read-only" in refusal.reason
    assert model.gain.tolist() == [1] * 4


def test_a_transformer_with_a_mask_and_no_causal_hint():
    model = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)
    masks = [nn.Transformer.generate_square_subsequent_mask(3), rand(3, 3)]
    first, other = ((rand(2, 3, 4), rand(2, 3, 4), None, mask) for mask in masks)
    assert_converts(model, *first, others=[other])


def test_len_leaves_a_size_flexible():
    def function(x):
        return x.view(len(x), -1) / len(x) + len([x, x])

    flexible = ({0: Dim("n", max=5)},)
    assert_converts(function, rand(3, 2, 2), others=[(rand(5, 2, 2),)], dynamic_shapes=flexible)
    assert "len" not in globals()


def test_a_square_root_leaves_a_size_flexible():
    def function(x):
        return x / math.sqrt(x.shape[0]) + math.sqrt(4)

    flexible = ({0: Dim("n", max=9)},)
    assert_converts(function, rand(3), others=[(rand(1),), (rand(9),)], dynamic_shapes=flexible)


def test_builtins_on_sizes_inside_a_branch_of_cond():
    def function(x):
        def scaled(x):
            return x * max(x.shape[0], 3) / math.sqrt(x.shape[1])

        return torch.cond(x.sum() > 0, scaled, torch.neg, (x,))

    others = [(rand(1, 4).abs(),), (rand(5, 4).abs(),)]
    assert_converts(function, rand(2, 4), others=others, dynamic_shapes=({0: Dim("n", max=5)},))


def test_a_gradient_taken_inside_the_model_is_one_clear_error():
    with pytest.raises(pippin.PippinError, match="autograd"):
        pippin.explain(lambda x: torch.func.grad(lambda y: y.pow(3).sum())(x), (rand(3),))


def test_copies_messages_and_lists_of_tensors():
    def function(x):
        assert f"{x.mean():.2f}"
        return copy.deepcopy(x).add_(1) + x, torch.tensor([[x[0], 1.0], [x[1], x.sum()]])

    assert_converts(function, rand(3), others=[(rand(3),)])


def test_a_branch_that_only_raises_is_a_check(path):
    def function(x):
        if (x < 0).any():
            raise ValueError(f"{x} is negative")
        return x + 1

    pippin.convert(function, torch.ones(2), path=path, verify=False)
    assert pippin.load(path)(torch.ones(2)).tolist() == [2, 2]
    assert pippin.load(path)(-torch.ones(2)).isnan().all()


def test_an_except_does_not_hide_a_branch_on_data():
    def function(x):
        try:
            return x if x.sum() > 0 else -x
        except Exception:
            return x * 0

    (refusal,) = pippin.explain(function, rand(3))
    assert refusal.op == "data-dependent Python"


def rebinds_a_buffer(self, x):
    before, self.last.data = self.last.data, x
    return before + 1


def rebinds_a_result(self, x):
    y = x + 1
    view, y.data = y.view(-1), y * 2
    return y, view


def carries_a_tuple(self, x):
    y, self.hidden = self.lstm(x, self.hidden)
    return y


@pytest.mark.parametrize("step", [rebinds_a_buffer, rebinds_a_result, carries_a_tuple])
def test_tensors_replaced_in_other_ways(step, path):
    last, hidden = torch.zeros(3, 4), (torch.zeros(1, 4), torch.ones(1, 4))
    model = keeps(step, {"last": last}, lstm=nn.LSTM(4, 4), hidden=hidden)
    memory = last.data_ptr()
    assert_streams(model, verify=True)
    assert (last.data_ptr(), last.any(), model.hidden is hidden) == (memory, False, True)


def moves_itself(self, x):
    self.gain = self.gain.to(x)
    return self.linear.to(x.device)(x) * self.gain


def extends_a_table(self, x):
    if self.length < x.shape[0]:
        self.length = x.shape[0]
        self.gain = torch.arange(self.length)[:, None] * 1.0
    return x * self.gain


def keeps_statistics(self, x):
    self.length += x.shape[0]
    self.log.append(f"{self.length:d} rows")
    return x + 1


def installs_a_hook_once(self, x):
    if not self.linear._forward_hooks:
        self.linear.register_forward_hook(lambda module, args, result: -result)
    return self.linear(x)


@pytest.mark.parametrize(
    "step", [moves_itself, extends_a_table, keeps_statistics, installs_a_hook_once]
)
def test_housekeeping_is_no_state(step):
    buffers = {"gain": torch.arange(4)}
    model = keeps(step, buffers, linear=nn.Linear(4, 4), length=0, log=[])
    assert "read_state" not in assert_streams(model)
    assert (model.length, model.log, model.gain.dtype) == (0, [], torch.int64)


def warms_up(self, x):
    self.calls += 1
    return x if self.calls < 100 else -x


def steps_through_phases(self, x):
    self.phase = {"cold": "cool", "cool": "warm", "warm": "hot", "hot": "hot"}[self.phase]
    return -x if self.phase == "hot" else x


def counts_in_a_tuple(self, x):
    self.tally = (self.tally[0] + 1,)
    return x if self.tally[0] < 50 else -x


def fills_a_dict(self, x):
    self.table[len(self.table)] = 1
    return x if len(self.table) < 50 else -x


def warms_up_in_an_array(self, x):
    self.array += 1
    return x if self.array[0] < 50 else -x


def waits_for_frames(self, x):
    self.frames.append(x)
    return x if len(self.frames) < 8 else sum(self.frames)


def counts_in_an_array(self, x):
    self.array += 1
    return x * self.array[0]


def remembers_in_a_set(self, x):
    result = x if self.seen else -x
    self.seen.add(1)
    return result


def counts_in_slots(self, x):
    self.box.calls += 1
    return x * self.box.calls


def counts_in_a_class(self, x):
    return x * self.box.count()


def joins_two_buffers(self, x):
    change = self.now.add_(x) - self.before
    self.before = self.now
    return change


def parts_one_tensor(self, x):
    self.pair = self.pair[0] + x, self.pair[1] - x
    return self.pair[0] * self.pair[1]


class Box:
    __slots__ = ("calls",)
    total = 0

    @classmethod
    def count(cls):
        cls.total += 1
        return cls.total


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (warms_up, "calls"),
        (steps_through_phases, "phase"),
        (counts_in_a_tuple, "tally"),
        (fills_a_dict, "table"),
        (warms_up_in_an_array, "array"),
        (lambda self, x: x * next(self.gains), "gains"),
        (lambda self, x: x * next(self.schedule), "schedule"),
        (waits_for_frames, "frames"),
        (counts_in_an_array, "array"),
        (remembers_in_a_set, "seen"),
        (counts_in_slots, "box.calls"),
        (counts_in_a_class, "Box.total"),
        (joins_two_buffers, "now"),
        (parts_one_tensor, "pair"),
        (lambda self, x: x * next(self.counter), "counter"),
        (lambda self, x: x * random.random(), "random"),
        (lambda self, x: x * np.random.rand(), "numpy.random"),
    ],
)
def test_python_state_is_refused_and_left_as_it_was(step, named):
    buffers = {"now": torch.zeros(4), "before": torch.zeros(4)}
    containers = {"frames": collections.deque(maxlen=8), "array": np.zeros(1), "seen": set()}
    others = {"pair": (torch.zeros(4),) * 2, "counter": itertools.count(), "box": Box()}
    containers |= {"table": {}}
    others |= {"phase": "cold", "tally": (0,), "gains": iter([1] * 9 + [2])}
    others |= {"schedule": (1 + index // 50 for index in range(99))}
    model = keeps(step, buffers, calls=0, **containers, **others)
    model.box.calls = 0

    assert any(named in refusal.op for refusal in pippin.explain(model, rand(4)))
    assert not any((model.calls, model.box.calls, Box.total, *containers.values()))


def test_no_tensor_without_data_is_left_in_a_hooks_list_or_a_cache(path):
    @functools.cache
    def table(size):
        return torch.arange(size)

    seen, model = [], Keeps(lambda self, x: x + table(4))
    model.register_forward_hook(lambda module, args, result: seen.append(result))
    pippin.convert(model, rand(4), path=path)

    assert seen == []
    assert table(4).tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        functools.partial(prune.l1_unstructured, amount=0.5),
    ],
)
def test_reparametrized_weights(reparametrize, path):
    layer = nn.Linear(4, 4)
    reparametrize(layer, "weight")
    x, before = rand(3, 4), copy.deepcopy(layer.state_dict())
    pippin.convert(layer.eval(), x, path=path, precision="float32", verify=False)

    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(pippin.load(path)(x), layer(x), rtol=1e-4, atol=1e-4)


def test_a_16_bit_model_gives_back_its_own_dtypes(path):
    def step(self, ids):
        rows = self.table(ids)
        return rows, rows.float()

    model, ids = keeps(step, table=nn.Embedding(8, 4).bfloat16()), torch.arange(3)
    pippin.convert(model, ids, path=path)
    torch.testing.assert_close(pippin.load(path)(ids), model(ids), rtol=1e-3, atol=1e-3)


def test_the_module_of_an_exported_program(path):
    layer, x = nn.Linear(4, 4).eval(), rand(3, 4)
    pippin.convert(torch.export.export(layer, (x,)).module(), x, path=path, precision="float32")
    torch.testing.assert_close(pippin.load(path)(x), layer(x))
