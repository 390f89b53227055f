"""Repeated calls are traced once, and the graph is the one that torch.export makes."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from pippin.capture.api import capture
from pippin.capture.origins import origin_of
from tests.support.compare import assert_converts, rand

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
