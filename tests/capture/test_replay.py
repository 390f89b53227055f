"""Repeated calls are traced once, and the graph is the one that torch.export makes."""

import functools

import pytest
import torch
from torch import fx, nn
from torch.export import Dim

import pippin
from pippin.capture import api
from pippin.capture.api import capture
from pippin.capture.origins import origin_of
from pippin.capture.trace.replay import Replayer
from tests.cases import attention, bool_min_max, index_put, reported  # noqa: F401
from tests.cases.registry import CASES
from tests.support.compare import assert_converts, rand
from tests.support.zoo import SEQ, ZOO
from tests.test_zoo import resized

QUICK = ("bert", "resnet", "swin", "t5", "llama")
WORKED_OUT = []


@torch.library.custom_op("pippin_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@counted.register_fake
def _(x):
    WORKED_OUT.append(x.shape)
    return torch.empty_like(x)


class Block(nn.Module):
    def __init__(self, index, shared):
        super().__init__()
        self.index, self.shared = index, shared
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        first, second = self.linear(self.norm(x)).chunk(2, -1)
        mixed = torch.cat([second, first], -1).view(x.shape[0], 2, 2).flatten(1)
        self.shared.append(mixed)
        return x + (mixed.relu() if self.index % 3 else mixed * self.index) + self.shared[0]


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.shared = []
        self.blocks = nn.Sequential(*(Block(index, self.shared) for index in range(depth)))

    def forward(self, x):
        self.shared.clear()
        return self.blocks(x)


def test_the_graph_is_that_of_a_plain_export():
    model, example, flexible = Stack(5).eval(), (rand(3, 4),), ({0: Dim("n", max=8)},)

    def calls(graph):
        tensors = [
            n for n in graph.nodes if n.op == "call_function" and torch.is_tensor(n.meta["val"])
        ]
        return [
            (
                n.target,
                origin_of(n).module,
                origin_of(n).source,
                [str(size)[:1] for size in n.meta["val"].shape],
            )
            for n in tensors
        ]

    captured = capture(model, example, None, flexible)
    assert model.shared == []
    assert calls(captured.graph) == calls(
        torch.export.export(model, example, dynamic_shapes=flexible).graph
    )
    assert {name for name, _ in captured.weights.values()} == model.state_dict().keys()


def test_blocks_that_differ_in_attributes_hooks_or_shared_objects_match():
    model = Stack(7)
    model.blocks[4].register_forward_hook(lambda module, args, result: -result)
    model.blocks[5].linear = nn.Linear(4, 4, bias=False)
    assert_converts(
        model, rand(3, 4), others=[(rand(1, 4),)], dynamic_shapes=({0: Dim("n", max=8)},)
    )


def test_work_on_shapes_does_not_grow_with_depth():
    def work(depth):
        def function(x):
            for _ in range(depth):
                x = counted(x)
            return x

        WORKED_OUT.clear()
        graph = capture(function, (rand(3),), None, ({0: Dim("n", max=8)},)).graph
        assert (
            len(graph.find_nodes(op="call_function", target=torch.ops.pippin_tests.counted.default))
            == depth
        )
        return len(WORKED_OUT)

    assert work(20) == work(2)


def same_and_different_operands(x, y):
    return x * x, x * y, y * x, y * y


def numbers_that_compare_equal(x, y):
    ints = x.int()
    return ints * 1, ints * 1.0, ints * True, 1 / (x * 0.0), 1 / (x * -0.0)


def shapes_changed_in_place(x, y):
    x, y = x + 1, y + 1
    before = x.sum(0)
    x.unsqueeze_(0), y.unsqueeze_(0)
    return before, x.sum(0), y.sum(0)


def numbers_read_after_a_write(x, y):
    counts = [(x > 0).sum()[None], (y > 0).sum()[None]]
    views = [count.view(1) for count in counts]
    before = counts[1].item()
    for view in views:
        view.add_(5)
    return x * before, x * counts[1].item()


def selections_of_different_lengths(x, y):
    return x[x > 0].sum(), y[y > 0].sum(), x[y > 0].mean()


@pytest.mark.parametrize(
    "function",
    [
        same_and_different_operands,
        numbers_that_compare_equal,
        shapes_changed_in_place,
        numbers_read_after_a_write,
        selections_of_different_lengths,
    ],
)
def test_calls_that_only_look_alike(function):
    assert_converts(function, torch.tensor([1.0, -2, 3]), torch.tensor([-1.0, 2, -4]))


def listing(captured):
    """Each call on tensors: its op, operands, result and origin. Sizes stand as expressions."""
    numbers = {}

    def form(example):
        if not torch.is_tensor(example):
            return list(map(form, example)) if isinstance(example, list | tuple) else str(example)
        return str((example.dtype, example.shape, example.stride()))

    def operand(node):
        return numbers.get(node, form(node.meta.get("val")))

    calls = []
    for node in captured.graph.nodes:
        if not isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
            operands, origin = fx.map_arg((node.args, node.kwargs), operand), origin_of(node)
            target = node.target if node.op == "call_function" else node.op
            calls.append(
                (target, operands, form(node.meta.get("val")), origin.module, origin.source)
            )
            numbers[node] = f"%{len(numbers)}"
    return calls


def assert_replay_changes_nothing(monkeypatch, *call):
    replayed = listing(capture(*call))
    monkeypatch.setattr(api, "Tracer", functools.partial(api.Tracer, replays=False))
    assert replayed == listing(capture(*call))


@pytest.mark.parametrize("name", CASES)
def test_replay_on_and_off_give_one_graph_for_each_case(name, monkeypatch):
    case = CASES[name]()
    call = case.module, case.example_inputs, None, case.dynamic_shapes
    assert_replay_changes_nothing(monkeypatch, *call)


@pytest.mark.parametrize("is_flexible", [False, True])
@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.sweep) for n in ZOO],
)
def test_replay_on_and_off_give_one_graph_for_each_architecture(name, is_flexible, monkeypatch):
    model, inputs = ZOO[name].build()
    inputs, batch = resized(inputs, 2, SEQ), Dim("batch", max=4)
    flexible = {key: {0: batch} for key, x in inputs.items() if torch.is_tensor(x)}
    assert_replay_changes_nothing(monkeypatch, model, (), inputs, flexible if is_flexible else None)


def reads_the_base(x, y):
    return [-view if view._base is whole else view for whole in (x, y) for view in [whole[1:]]]


def reads_the_version(x, y):
    results = [x + 1, y + 1]
    versions = [result._version for result in results]
    for result in results:
        result.add_(1)
    return [result * (result._version - old) for result, old in zip(results, versions, strict=True)]


def reads_the_storage(x, y):
    pairs = [(whole, whole.view(1, 3)) for whole in (x, y)]
    return [-view if view.untyped_storage() is x.untyped_storage() else view for x, view in pairs]


GAINS = []


@functools.wraps(nn.functional.relu)
def claims_to_be_pytorchs(x):
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(claims_to_be_pytorchs, (x,), x)
    return x * GAINS[-1]


def calls_an_impostor(x, y):
    results = []
    for gain in (2, 3):
        GAINS.append(gain)
        results.append(claims_to_be_pytorchs(x))
        GAINS.pop()
    return results


@pytest.mark.parametrize(
    "function", [reads_the_base, reads_the_version, reads_the_storage, calls_an_impostor]
)
def test_what_a_copy_would_get_wrong(function):
    assert_converts(function, rand(3), rand(3))


def test_a_fault_in_replay_is_not_hidden_by_a_second_trace(monkeypatch):
    def faulty(*_):
        raise RuntimeError("a fault in replay")

    monkeypatch.setattr(Replayer, "_replay", faulty)
    flexible = ({0: Dim("n", max=8)},)
    (refusal,) = pippin.explain(lambda x: x.sin().sin(), rand(3), dynamic_shapes=flexible)
    assert "a fault in replay" in refusal.reason
