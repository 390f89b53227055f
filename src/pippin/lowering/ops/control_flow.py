"""Branches and loops, and the wrappers that export leaves around plain code."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import sympy
import torch
from torch import fx

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder, Expected
from pippin.lowering.interpreter import Interpreter
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Region, Shape, Span, Value
from pippin.package.program import Block, Operation, Variable
from pippin.package.types import MAX_RANK, DType

higher_order = torch.ops.higher_order


@lowers(higher_order.wrap_with_set_grad_enabled, higher_order.wrap_with_autocast)
def scope(b: Interpreter, *arguments: Any) -> Any:
    """Settings, a graph and its arguments. Autocast is ignored: `precision` decides that."""
    body = next(index for index, item in enumerate(arguments) if isinstance(item, fx.GraphModule))
    return b.call_graph(arguments[body], arguments[body + 1 :])


@lowers(higher_order.invoke_subgraph)
def invoke_subgraph(b: Interpreter, body: fx.GraphModule, _name: str, *arguments: Any) -> Any:
    return b.call_graph(body, arguments)


@lowers(higher_order.hints_wrapper)
def with_hints(b: Interpreter, body: fx.GraphModule, arguments: Any, *_: Any, **__: Any) -> Any:
    return b.call_graph(body, arguments)


def _predicate(b: Builder, item: Any) -> Value:
    return b.cast(shapes.reshape(b.value(item), ()), DType.BOOL)


def _carried(shape: Shape) -> Shape:
    """The shape in which a tensor enters or leaves a block."""
    if 0 in shape:
        raise Unsupported("it passes on an empty tensor", "Leave that tensor out.")
    return shape if len(shape) <= MAX_RANK else (shapes.volume(shape),)


def _close(b: Builder, block: Block, results: Sequence[Value]) -> None:
    """Sets a block's outputs. Each is made inside it, by an op of its own."""
    made = {output for operation in block.operations for output in operation.outputs}
    for result in results:
        if result.operand not in made or result.operand in block.outputs:
            copy = Operation("identity", {"x": (result.operand,)}, [])
            (result,) = b.append(copy, [(result.dtype, result.shape)])
        block.outputs.append(result.operand)


@lowers(higher_order.cond)
def cond(b: Interpreter, test: Any, if_true: Any, if_false: Any, arguments: Any) -> Any:
    test = _predicate(b, test)
    if test.is_constant:
        return b.call_graph(if_true if test.data() else if_false, arguments)
    expected = _expected(b)
    # A size on which the branches differ leaves as a number, beside a result padded to its most.
    open_sizes = {
        size: (at, axis)
        for at, wanted in enumerate(expected)
        for axis, size in enumerate(wanted.shape)
        if not b.sizes.knows(size)
    }
    padded = [_largest_shape(b, wanted.shape) for wanted in expected]
    blocks = []
    for branch in (if_true, if_false):
        with b.nested_block() as block:
            found = list(map(b.value, b.call_graph(branch, arguments)))
            results = list(map(_as_branch_result, found, expected, padded))
            sizes = (b.value(found[at].shape[axis]) for at, axis in open_sizes.values())
            _close(b, block, [*results, *sizes])
        blocks.append(block)
    types = [(x.dtype, _carried(shape)) for x, shape in zip(expected, padded, strict=True)]
    types += [(DType.INT32, ())] * len(open_sizes)
    results = b.append(Operation("cond", {"pred": (test.operand,)}, [], blocks), types)
    for size, number in zip(open_sizes, results[len(expected) :], strict=True):
        b.sizes.bind(size, number)
    whole = _restored(results[: len(expected)], padded)
    return [
        shapes.window(x, _from_zero(want.shape)) for x, want in zip(whole, expected, strict=True)
    ]


def _largest_shape(b: Builder, shape: Shape) -> Shape:
    """With the upper bound of each size that is not known yet."""
    most = [size if b.sizes.knows(size) else b.sizes.bounds(size)[1] for size in shape]
    is_named = all(b.sizes.knows(size) or isinstance(size, sympy.Symbol) for size in shape)
    if math.inf in most or not is_named:
        raise Unsupported(
            "its branches return tensors of different shapes, with no bound on their size",
            "Pad both results to one shape.",
        )
    return tuple(most)


def _from_zero(shape: Shape) -> Region:
    return tuple(Span(0, size) for size in shape)


def _expected(b: Interpreter) -> list[Expected]:
    """The call's results, with integers as tensors of rank 0."""
    return [
        b.expected(example) if isinstance(example, torch.Tensor) else Expected(torch.int32, ())
        for example in b.node.meta["val"]
    ]


def _as_branch_result(found: Value, wanted: Expected, padded: Shape) -> Value:
    b = found.builder
    found = b.cast(found, wanted.dtype)
    if padded != wanted.shape:
        found = shapes.overwrite(b.full(padded, 0, wanted.dtype), _from_zero(found.shape), found)
    return shapes.reshape(found, _carried(found.shape))


def _restored(values: Sequence[Value], wanted: Sequence[Shape]) -> list[Value]:
    return [shapes.reshape(value, shape) for value, shape in zip(values, wanted, strict=True)]


def loop(
    b: Builder,
    start: Sequence[Value],
    test: Callable[[list[Value]], Any],
    step: Callable[[list[Value]], Sequence[Any]],
) -> list[Value]:
    wanted = [value.shape for value in start]
    types = [(value.dtype, _carried(value.shape)) for value in start]

    def packed(values: Sequence[Any]) -> list[Value]:
        pairs = zip(values, types, strict=True)
        return [shapes.reshape(b.cast(value, dtype), shape) for value, (dtype, shape) in pairs]

    def built(compute: Callable[[list[Value]], list[Value]]) -> Block:
        with b.nested_block() as block:
            variables = [b.variable("", dtype, shape) for dtype, shape in types]
            block.inputs = [cast(Variable, variable.operand) for variable in variables]
            _close(b, block, compute(_restored(variables, wanted)))
        return block

    inputs = {"loop_vars": tuple(value.operand for value in packed(start))}
    blocks = [built(lambda now: [_predicate(b, test(now))]), built(lambda now: packed(step(now)))]
    return _restored(b.append(Operation("while_loop", inputs, [], blocks), types), wanted)


def _call_with_numbers(b: Interpreter, graph: fx.GraphModule, arguments: list[Any]) -> Any:
    """Lowers a loop's graph, with the symbol of each carried integer bound to its variable."""
    for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        symbol = b.sizes.resolve(node.meta.get("val"))
        if isinstance(symbol, sympy.Symbol) and isinstance(arguments[index], Value):
            b.sizes.bind(symbol, arguments[index])
            arguments[index] = symbol
    return b.call_graph(graph, arguments)


@lowers(higher_order.while_loop)
def while_loop(b: Interpreter, test: Any, body: Any, carried: Any, others: Any) -> list[Value]:
    return loop(
        b,
        [b.value(item) for item in carried],
        lambda now: _call_with_numbers(b, test, [*now, *others]),
        lambda now: _call_with_numbers(b, body, [*now, *others]),
    )


@lowers(higher_order.scan)
def scan(b: Interpreter, body: Any, start: Any, sequences: Any, others: Any) -> list[Value]:
    """A loop over the first axis of `sequences`, which writes each step's results into rows."""
    stacked = [b.full(result.shape, 0, result.dtype) for result in b.results[len(start) :]]

    def step(now: list[Value]) -> list[Value]:
        turn, carried, rows = now[0], now[1 : 1 + len(start)], now[1 + len(start) :]
        items = [indices.take(sequence, 0, turn) for sequence in sequences]
        results = b.call_graph(body, [*carried, *items, *others])
        pairs = zip(rows, results[len(start) :], strict=True)
        written = [indices.put(row, 0, turn, result) for row, result in pairs]
        return [turn + 1, *results[: len(start)], *written]

    length = sequences[0].shape[0]
    return loop(b, [b.value(0), *start, *stacked], lambda now: now[0] < length, step)[1:]


@lowers(higher_order.map_impl)
def map_(b: Interpreter, body: Any, sequences: Any, others: Any) -> list[Value]:
    return scan(b, body, [], sequences, others)
