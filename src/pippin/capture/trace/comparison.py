"""Tells whether two traces of one model compute the same thing."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from pippin.capture.nodes import SYMBOLIC, is_copy, operator_of
from pippin.capture.trace.tracer import Trace

aten = torch.ops.aten

# Which of these a trace has depends on memory layout, and makes no difference to the result.
_RESHAPES = (aten.reshape, aten._unsafe_view, aten.flatten)


def are_equivalent(first: Trace, second: Trace) -> bool:
    numbers: dict[Hashable, int] = {}
    return _results(first, numbers) == _results(second, numbers)


def _results(trace: Trace, numbers: dict[Hashable, int]) -> Any:
    """Calls that compute the same from the same get the same number."""
    given = {node: ("input", at) for at, node in enumerate(trace.inputs)}
    held = {node: _identity(tensor) for node, tensor in trace.held.items()}
    found = _number_nodes(trace.module, given | held, numbers)
    updates = {id(tensor): found[node] for tensor, node in trace.updates.items()}
    return [found[node] for node in trace.outputs], updates


def _number_nodes(
    module: fx.GraphModule, given: dict[fx.Node, Any], numbers: dict[Hashable, int]
) -> dict[fx.Node, int]:
    found: dict[fx.Node, int] = {}

    def operand(source: fx.Node) -> Any:
        """A size that tracing went on to fix is a plain number in later calls."""
        size: Any = source.meta.get("val")
        is_fixed = isinstance(size, torch.SymInt) and size.node.expr.is_Integer
        return int(size) if is_fixed else [found[source]]

    for node in module.graph.nodes:
        example: Any = node.meta.get("val")
        if isinstance(example, SYMBOLIC):
            key: Hashable = example.node.expr
        elif node.op == "placeholder":
            key = given.get(node, node.name)
        elif node.op == "get_attr":
            body = operator.attrgetter(node.target)(module)
            is_graph = isinstance(body, fx.GraphModule)
            key = tuple(_number_nodes(body, {}, numbers).values()) if is_graph else _identity(body)
        elif is_copy(node):
            found[node] = found[node.all_input_nodes[0]]
            continue
        elif operator_of(node) in _RESHAPES:
            key = aten.reshape, found[node.all_input_nodes[0]], str(example.shape)
        else:
            operands = fx.map_arg((node.args, node.kwargs), operand)
            key = node.target, repr(operands), str(getattr(example, "shape", ""))
        found[node] = numbers.setdefault(key, len(numbers))
    return found


def _identity(tensor: Tensor) -> Hashable:
    """A literal is a new tensor in each trace, so small ones are told by their values."""
    is_small = tensor.numel() <= 1 << 12 and not tensor.is_meta
    is_literal = is_small and not isinstance(tensor, torch.nn.Parameter)
    return (tensor.dtype, repr(tensor.tolist())) if is_literal else id(tensor)
