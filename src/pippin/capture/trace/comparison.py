"""Tells whether two traces of one model compute the same thing."""

import operator
from collections.abc import Hashable
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from pippin.capture import nesting
from pippin.capture.nodes import needed_by, operator_of
from pippin.capture.quantized import plain
from pippin.capture.signature import COMPUTED
from pippin.capture.trace.numbering import Numbering, Values
from pippin.capture.trace.result import Trace

aten = torch.ops.aten

_SCALES = (1.0, 1e-3, 30.0)
_TOLERANCE = 1e-3


def are_equivalent(first: Trace, second: Trace, values: Values | None = None) -> bool:
    """Whether they make the same calls, once `values` are put in for some of the sizes."""
    numbers: dict[Hashable, int] = {}
    try:
        return _results(first, values or {}, numbers) == _results(second, values or {}, numbers)
    except (AssertionError, ZeroDivisionError):  # A size of the first has no value there.
        return False


def _results(trace: Trace, values: Values, numbers: dict[Hashable, int]) -> Any:
    found = Numbering(trace, numbers, values)
    updates = {id(tensor): found[node] for tensor, node in trace.updates.items()}
    own = (node for node in found if not node.meta.get("is_of_earlier_call"))
    checks: set[Any] = {found[node] for node in own if operator_of(node) is aten._assert_async}
    checks |= {found.named(guard.condition) for guard in trace.assertions if guard.is_own}
    results = [found[node] for node in (*trace.outputs, *trace.kept.values())]
    return form_of(trace), results, updates, checks - {sympy.true}


def differ_when_run(first: Trace, second: Trace, inputs: list[Any], is_fresh: bool = False) -> bool:
    """Runs both on the example, and on noise of several scales. `second` is the one to trust.

    With `is_fresh`, state keeps its first values.
    """
    if form_of(first) != form_of(second) or first.updates.keys() != second.updates.keys():
        return True
    for scale in (None, *_SCALES):
        if (wanted := _run(second, inputs, scale, is_fresh)) is None:
            continue
        got = _run(first, inputs, scale, is_fresh)
        if got is None or len(got) != len(wanted) or not all(map(is_close, got, wanted)):
            return True
    return False


def form_of(trace: Trace) -> Any:
    """The result without what the graph computes of it."""

    def outline(item: Any) -> Any:
        if (held := nesting.children(item)) is None:
            return ... if isinstance(item, COMPUTED) else repr(item)
        return type(item), [(key, outline(child)) for key, child in held.items()]

    return outline(trace.result)


def _run(
    trace: Trace, inputs: list[Any], scale: float | None, is_fresh: bool
) -> list[Tensor] | None:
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
        varies = node in given or (trace.held[node] in trace.updates and not is_fresh)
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


def is_close(got: Tensor, wanted: Tensor) -> bool:
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return False
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return torch.equal(got, wanted)
    typical = float(wanted.abs().nan_to_num(0, 0).mean())
    return torch.allclose(got, wanted, _TOLERANCE, _TOLERANCE * typical, equal_nan=True)
