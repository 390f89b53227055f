"""Tells whether two traces of one model compute the same thing."""

import operator
from collections.abc import Hashable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from pippin.capture import nesting
from pippin.capture.movement import RESHAPES
from pippin.capture.nodes import SYMBOLIC, is_copy, needed_by, operator_of
from pippin.capture.quantized import plain
from pippin.capture.signature import COMPUTED
from pippin.capture.trace.tracer import Trace

aten = torch.ops.aten

Values = Mapping[sympy.Symbol, Any]

_SCALES = (1.0, 1e-3, 30.0)
_TOLERANCE = 1e-3


def are_equivalent(first: Trace, second: Trace, values: Values | None = None) -> bool:
    """Whether they make the same calls, once `values` are put in for some of the sizes."""
    numbers: dict[Hashable, int] = {}
    try:
        return _results(first, values or {}, numbers) == _results(second, values or {}, numbers)
    except (AssertionError, ZeroDivisionError):  # A size of the first has no value there.
        return False


def differ_when_run(first: Trace, second: Trace, inputs: list[Any]) -> bool:
    """Runs both on the example, and on noise of several scales. `second` is the one to trust."""
    if _form(first) != _form(second):
        return True
    for scale in (None, *_SCALES):
        if (wanted := _run(second, inputs, scale)) is None:
            continue
        got = _run(first, inputs, scale)
        if got is None or len(got) != len(wanted) or not all(map(_is_close, got, wanted)):
            return True
    return False


def _form(trace: Trace) -> Any:
    """The result without what the graph computes of it."""

    def outline(item: Any) -> Any:
        if (held := nesting.children(item)) is None:
            return ... if isinstance(item, COMPUTED) else repr(item)
        return type(item), [(key, outline(child)) for key, child in held.items()]

    return outline(trace.result)


def _results(trace: Trace, values: Values, numbers: dict[Hashable, int]) -> Any:
    """Numbers a trace's results, so that calls which compute the same get the same number."""
    given = {node: ("input", at) for at, node in enumerate(trace.inputs)}
    held = {node: _identity(tensor) for node, tensor in trace.held.items()}
    found = _number_nodes(trace.module, given | held, values, numbers)
    updates = {id(tensor): found[node] for tensor, node in trace.updates.items()}
    checks = {found[node] for node in found if operator_of(node) is aten._assert_async}
    checks |= {guard.condition.xreplace(values) for guard in trace.assertions if guard.is_own}
    return _form(trace), [found[node] for node in trace.outputs], updates, checks


def _number_nodes(
    module: fx.GraphModule, given: dict[fx.Node, Any], values: Values, numbers: dict[Hashable, int]
) -> dict[fx.Node, int]:
    found: dict[fx.Node, int] = {}

    def size(item: Any) -> Any:
        return item.node.expr.xreplace(values) if isinstance(item, SYMBOLIC) else item

    def operand(source: fx.Node) -> Any:
        """A key for an operand. A size that is fixed in one trace is a plain number there."""
        example = source.meta.get("val")
        is_size = isinstance(example, SYMBOLIC) and not source.meta.get("unbacked_bindings")
        return size(example) if is_size else [found[source]]

    for node in module.graph.nodes:
        example: Any = node.meta.get("val")
        shape = repr(list(map(size, getattr(example, "shape", ()))))
        if isinstance(example, SYMBOLIC) and not node.meta.get("unbacked_bindings"):
            key: Hashable = size(example)
        elif node.op == "placeholder":
            key = given.get(node, node.name)
        elif node.op == "get_attr":
            body = operator.attrgetter(node.target)(module)
            if isinstance(body, fx.GraphModule):
                key = tuple(_number_nodes(body, {}, values, numbers).values())
            else:
                key = _identity(body)
        elif is_copy(node):
            found[node] = found[node.all_input_nodes[0]]
            continue
        elif operator_of(node) in RESHAPES and node.target is not aten.view.dtype:
            # Which of these a trace has depends on memory layout.
            key = aten.reshape, found[node.all_input_nodes[0]], shape
        else:
            key = node.target, repr(fx.map_arg((node.args, node.kwargs), operand)), shape
        found[node] = numbers.setdefault(key, len(numbers))
    return found


def _identity(tensor: Tensor) -> Hashable:
    """A key for a held tensor: its values if small, as a literal is new in each trace."""
    is_small = tensor.numel() <= 1 << 12 and not tensor.is_meta
    is_literal = is_small and not isinstance(tensor, torch.nn.Parameter)
    return (tensor.dtype, repr(tensor.tolist())) if is_literal else id(tensor)


def _run(trace: Trace, inputs: list[Any], scale: float | None) -> list[Tensor] | None:
    """Returns the outputs and new state, unless an op fails. With `scale`, floats are noise."""
    given = dict(zip(trace.inputs, inputs, strict=True))
    updates = [trace.updates[tensor] for tensor in sorted(trace.updates, key=id)]
    values: dict[fx.Node, Any] = {}

    def fetch(node: fx.Node) -> Any:
        """A node's value. Weights are widened as they are used, and not kept."""
        if node in values:
            return values[node]
        item = given[node] if node in given else plain(trace.held[node])
        if not isinstance(item, Tensor):
            return item
        varies = node in given or trace.held[node] in trace.updates
        if scale and varies and item.is_floating_point():
            seed = trace.inputs.index(node) + 1 if node in given else 0
            item = torch.randn(item.shape, generator=torch.Generator().manual_seed(seed)) * scale
        return item.detach().to("cpu", node.meta["val"].dtype)

    for node in needed_by([*trace.outputs, *updates]):
        if node.op == "get_attr":
            values[node] = operator.attrgetter(str(node.target))(trace.module)
        elif callable(node.target):
            args, kwargs = fx.map_arg((node.args, node.kwargs), fetch)
            try:
                values[node] = node.target(*args, **kwargs)
            except (ArithmeticError, IndexError, RuntimeError):
                return None
    return [torch.as_tensor(fetch(node)) for node in (*trace.outputs, *updates)]


def _is_close(got: Tensor, wanted: Tensor) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return torch.equal(got, wanted)
    typical = float(wanted.abs().nan_to_num(0, 0).mean())
    return torch.allclose(got, wanted, _TOLERANCE, _TOLERANCE * typical, equal_nan=True)
