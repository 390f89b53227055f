"""Buffers that a model changes become state, or are refused."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import pippin
from pippin.package.reader import read
from tests.support.compare import assert_converts, rand


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


class Keeps(nn.Module):
    """Calls `step(self, ...)`, with a buffer for each keyword."""

    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.eval()

    def forward(self, *x):
        return self.step(self, *x)


def states(path, function="main"):
    return [state.name for state in read(path).functions[function].interface.states]


def run_both(model, path, inputs, **options):
    """The results of the package and of PyTorch, stacked by step."""
    pippin.convert(model, inputs[0], path=path, **options)
    package = pippin.load(path)
    return [torch.stack([each(x).clone() for x in inputs]) for each in (package, model)]


def delay(self, x):
    before, self.last = self.last, x
    return before


def test_a_value_stored_for_a_layer_is_one_state_under_its_name(path):
    model = nn.Sequential(Keeps(delay, last=torch.zeros(3)), nn.Linear(3, 3)).eval()
    got, expected = run_both(model, path, rand(4, 3))
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=2e-3)
    assert states(path) == ["var_0_last"]


def test_a_value_stored_outside_the_layers_keeps_its_digits(path):
    model = nn.Sequential(Keeps(delay, last=torch.zeros(3))).eval()
    got, expected = run_both(model, path, torch.tensor([[0.1, 0.2, 0.3], [20617, 1e-9, 1e9]] * 2))
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=0)
    assert states(path) == ["var_0_last", "var_0_last_rest"]


def test_float32_keeps_every_bit_of_a_stored_value(path):
    inputs = torch.tensor(
        [[0.1, -1e-12, 1e9], [torch.inf, -torch.inf, 0], [3e38, 65519, 1], [0, 0, 0]]
    )
    got, expected = run_both(
        Keeps(delay, last=torch.full((3,), 7.0)), path, inputs, precision="float32"
    )
    torch.testing.assert_close(got, expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("start", [0, 2040, -5000, 2**31 - 9000])
def test_a_counter_stays_exact(start, path):
    model = Keeps(lambda self, x: self.count.add_(x), count=torch.tensor(start))
    got, expected = run_both(model, path, torch.tensor([1, 7, 1, 4096, 1, -3, 1]))
    assert torch.equal(got, expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 1e-3), ("float32", 1e-6)])
def test_a_sum_does_not_drift_over_thousands_of_steps(precision, tolerance, path):
    model = Keeps(lambda self, x: self.total.add_(x) / 16, total=torch.zeros(2))
    inputs = (torch.rand(3000, 2) * torch.tensor([0.01, 100])).half().float()
    got, expected = run_both(model, path, inputs, precision=precision)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=0)


def test_flags_running_maxima_and_ring_buffers():
    def step(self, x):
        first = torch.where(self.is_first, x, -x)
        self.is_first.fill_(False)
        self.peak = torch.maximum(self.peak, x)
        self.ring[self.at] = x
        self.at.add_(1).remainder_(3)
        return first, self.peak, self.ring.sum(0)

    buffers = {
        "peak": torch.full((2,), -torch.inf),
        "ring": torch.zeros(3, 2),
        "at": torch.tensor(0),
    }
    model = Keeps(step, is_first=torch.tensor(True), **buffers)
    assert_converts(model, rand(2), others=[(rand(2),) for _ in range(5)], verify=True)


def test_a_cache_that_keeps_its_own_position():
    def step(self, x):
        self.cache[:, self.at : self.at + x.shape[1]] = x
        self.at += x.shape[1]
        return self.cache.sum(1)

    model = Keeps(step, cache=torch.zeros(2, 8), at=torch.tensor(0))
    assert_converts(model, rand(2, 2), others=[(rand(2, 2),) for _ in range(3)], verify=True)


def test_a_buffer_that_is_cleared():
    def step(self, x):
        result = x + self.first
        self.first.zero_()
        return result

    assert_converts(
        Keeps(step, first=torch.ones(3)), rand(3), others=[(rand(3),)], precision="auto"
    )


def test_a_complex_buffer():
    model = Keeps(lambda self, x: self.phase.mul_(0.5j).add_(x).abs(), phase=torch.ones(3) + 1j)
    assert_converts(model, rand(3), others=[(rand(3),), (rand(3),)])


def test_a_plain_tensor_attribute_is_state_too(path):
    model = Keeps(delay)
    model.last = torch.ones(3)
    got, expected = run_both(model, path, rand(3, 3))
    assert torch.equal(got, expected)


def attend(self, x, mask):
    end = mask.shape[-1]
    for layer in range(2):
        self.cache[layer, :, end - x.shape[1] : end] = x
        seen = self.cache[layer, :, :end]
        x = x + F.scaled_dot_product_attention(x, seen, seen, mask)
    return x


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_a_cache_is_updated_in_the_known_good_form(precision, path):
    new, end = Dim("new", max=4), Dim("end", max=8)
    model = Keeps(attend, cache=torch.zeros(2, 1, 8, 4))
    example, flexible = (rand(1, 2, 4), torch.zeros(1, 2, 3)), ({1: new}, {1: new, 2: end})
    report = pippin.convert(model, example, path=path, dynamic_shapes=flexible, precision=precision)

    ops = list(read(path).functions["main"].block.walk())
    whole = [
        op for op in ops if op.type == "write_state" or op.outputs[0].tensor.shape == (2, 1, 8, 4)
    ]
    assert [op.type for op in whole] == [
        "read_state",
        *["slice_update", "write_state", "read_state"] * 2,
    ]
    assert states(path) == ["cache"]
    assert report.compute_units == "cpu_and_gpu"
    assert not [finding for finding in pippin.check(path) if finding.level == "error"]


def test_a_fixed_input_beside_a_flexible_one():
    model = Keeps(lambda self, x, gain: x * self.total.add_(gain), total=torch.zeros(1))
    flexible = ({0: Dim("n", max=4)}, None)
    assert_converts(model, rand(2), rand(1), others=[(rand(4), rand(1))], dynamic_shapes=flexible)


def test_assigning_what_no_later_call_depends_on_is_no_state(path):
    def step(self, x):
        self.calls += 1
        self.seen = x
        if self.table is None:
            self.table = torch.arange(3.0)
        return x + self.table

    model = Keeps(step)
    model.calls, model.table = 0, None
    pippin.convert(model, rand(3), path=path)

    assert states(path) == []
    assert (model.calls, model.table, hasattr(model, "seen")) == (0, None, False)


def counts_in_python(self, x):
    self.calls += 1
    return x * self.calls


def grows(self, x):
    self.total = torch.cat([self.total, x])
    return self.total.sum()


def branches_on_state(self, x):
    is_started = bool(self.total[0])
    self.total += 1
    return x if is_started else -x


def changes_a_parameter(self, x):
    return x + self.bias.data.add_(1)


@pytest.mark.parametrize(
    ("step", "told"),
    [
        (counts_in_python, "calls.*changes this in Python.*register_buffer"),
        (grows, "total.*one type and shape.*full size"),
        (branches_on_state, "depends on the values in a tensor"),
        (changes_a_parameter, "bias.*only buffers become state"),
    ],
)
def test_state_that_a_package_cannot_keep_is_refused(step, told, path):
    model = Keeps(step, total=torch.zeros(2))
    model.calls, model.bias = 0, nn.Parameter(torch.zeros(2))
    with pytest.raises(pippin.Refused, match=told):
        pippin.convert(model, rand(2), path=path, verify=False)
    assert (model.calls, model.total.tolist(), model.bias.tolist()) == (0, [0, 0], [0, 0])


def test_state_needs_ios18():
    (refusal,) = pippin.explain(Keeps(delay, last=torch.zeros(3)), rand(3), target="ios17")
    assert "last" in refusal.op
    assert "ios18" in refusal.cure


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 64)
        self.memory = Keeps(lambda self, x: x + self.code, code=torch.ones(64))

    def encode(self, x):
        self.memory.code += self.project(x)

    def decode(self, x):
        return self.project(self.memory(x))

    def reset(self):
        self.memory.code.zero_()


def test_entry_points_share_weights_and_state(path):
    model, x = Codec().eval(), rand(64)
    entries = {
        "peek": pippin.Entry(model.memory, x),
        "encode": pippin.Entry(model.encode, (x,)),
        "decode": pippin.Entry(functools.partial(model.decode), kwargs={"x": x}),
        "reset": pippin.Entry(model.reset),
    }
    pippin.convert(entries, path=path, precision="float32")

    for name in entries:
        assert states(path, name) == ["memory_code", "memory_code_rest", "memory_code_started"]
    (weights,) = path.rglob("weight.bin")
    assert weights.stat().st_size < 1.5 * model.project.weight.nbytes
    package, reference = pippin.load(path), copy.deepcopy(model)
    for name in ("decode", "encode", "peek", "encode", "decode", "reset", "decode"):
        args = () if name == "reset" else (rand(64),)
        expected = getattr(reference, "memory" if name == "peek" else name)(*args)
        torch.testing.assert_close(package.entry(name)(*args), expected)
