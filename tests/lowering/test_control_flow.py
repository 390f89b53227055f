import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

from tests.support.compare import assert_converts, rand


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: (x.sin(), x * 2), lambda x: (x.clone(), x.exp()), (x,))


def branch_on_size(x):
    return torch.cond(x.shape[0] > 2, lambda x: x.sum(0), lambda x: x[0] - 1, (x,))


def halve(x):
    return torch.while_loop(
        lambda turn, x: x.abs().max() > 0.25,
        lambda turn, x: (turn + 1, x / 2),
        (torch.tensor(0), x),
    )


def count_with_an_int(x):
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * x + i), (0, x.clone()))[1]


def branch_in_a_loop(x):
    def step(turn, y):
        return turn + 1, torch.cond(turn % 2 == 0, lambda y: y + x, lambda y: y * 2, (y,))

    return torch.while_loop(lambda turn, y: turn < 3, step, (torch.tensor(0), x.clone()))[1]


def running(x):
    return scan(lambda total, row: (total / 2 + row, total * row), torch.zeros(4), x)


def each_row(x):
    return map_rows(lambda row: row.softmax(0), x)


@pytest.mark.parametrize(
    ("function", "op_type"),
    [
        (branch, "cond"),
        (branch_on_size, "cond"),
        (halve, "while_loop"),
        (count_with_an_int, "while_loop"),
        (branch_in_a_loop, "cond"),
        (running, "while_loop"),
        (each_row, "while_loop"),
    ],
)
def test_matches_eager(function, op_type):
    torch.manual_seed(0)
    op_types = assert_converts(
        function,
        rand(3, 4).abs(),
        others=[(-rand(2, 4).abs(),), (rand(5, 4),)],
        dynamic_shapes=({0: Dim("rows", min=2, max=5)},),
    )
    assert op_type in op_types


def test_a_loop_converts_in_mixed_precision():
    assert_converts(branch_in_a_loop, rand(3, 4), precision="auto")


def test_each_call_of_a_subgraph_has_its_own_sizes():
    @torch.compiler.nested_compile_region
    def first_rows(x, count):
        return x.repeat_interleave(count, 0).sum(0)

    def twice(x, count):
        return first_rows(x, count), first_rows(x, count + 1)

    assert_converts(twice, rand(3, 2), torch.tensor([1, 0, 2]))


def test_gradient_and_autocast_scopes_leave_no_trace():
    def scoped(x):
        with torch.enable_grad():
            x = x.sin()
        with torch.autocast("cpu", enabled=False):
            return x.cos()

    assert assert_converts(scoped, rand(3)) == ["sin", "cos"]
