"""Value numbering: across traces, nodes that compute the same thing get the same number."""

import operator
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from pippin.capture.movement import RESHAPES
from pippin.capture.nodes import (
    SYMBOLIC,
    dtype_of,
    is_copy,
    is_draw,
    operator_of,
    sizes_in,
    symbols_from_data,
    value_arguments,
)
from pippin.capture.trace.result import Trace

aten = torch.ops.aten

Values = Mapping[sympy.Symbol, Any]

# These choose among the entries of their operands, and so of none they choose none.
_SELECTIONS = ("nonzero", "nonzero_numpy", "where", "index", "masked_select", "slice", "nms")


class Numbering(dict[fx.Node, int]):
    def __init__(self, trace: Trace, numbers: dict[Hashable, int], values: Values) -> None:
        """`numbers` is shared by the traces that are compared. `values` fixes some sizes."""
        self._numbers, self._names = numbers, dict(values)
        self._draws: Counter[Hashable] = Counter()
        self._given: dict[fx.Node, Hashable] = {
            node: ("input", at) for at, node in enumerate(trace.inputs)
        }
        self._given |= {node: _identity(tensor) for node, tensor in trace.held.items()}
        self.update(self._number(trace.module))

    def named(self, expression: sympy.Basic) -> sympy.Basic:
        """With each size from the data named after the call that gives it, and not by its turn."""
        return sympy.sympify(expression.xreplace(self._names))

    def _number(self, module: fx.GraphModule) -> dict[fx.Node, int]:
        found: dict[fx.Node, int] = {}
        for node in module.graph.nodes:
            if is_copy(node):
                found[node] = found[node.all_input_nodes[0]]
                continue
            new = [symbol for symbol in symbols_from_data(node) if symbol not in self._names]
            if new and self._selects_from_nothing(node):
                self._names |= dict.fromkeys(new, sympy.S.Zero)
                new = []
            number = self._numbers.setdefault(self._key(node, found, bool(new)), len(self._numbers))
            found[node] = number
            for at, symbol in enumerate(new):
                self._names[symbol] = sympy.Symbol(f"n{number}_{at}", **symbol.assumptions0)
        return found

    def _key(self, node: fx.Node, found: dict[fx.Node, int], has_new_size: bool) -> Hashable:
        def operand(source: fx.Node) -> Any:
            """A size that is fixed in one trace is a plain number there."""
            is_size = isinstance(source.meta.get("val"), SYMBOLIC)
            return self._sizes(source)[0] if is_size else [found[source]]

        example = node.meta.get("val")
        sizes = [] if has_new_size else self._sizes(node)
        form = dtype_of(node), repr(sizes)
        if isinstance(example, SYMBOLIC) and sizes:
            return sizes[0]
        if isinstance(example, Tensor) and 0 in sizes:
            return form
        if node.op == "placeholder":
            return self._given.get(node, node.name)
        if node.op == "get_attr":
            body = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return _identity(body) if isinstance(body, Tensor) else (*self._number(body).values(),)
        if operator_of(node) in RESHAPES and node.target is not aten.view.dtype:
            # Which of these a trace has depends on memory layout.
            return aten.reshape, found[node.all_input_nodes[0]], form
        key: Hashable = node.target, repr(fx.map_arg(value_arguments(node), operand)), form
        if is_draw(node):
            key = key, node.meta.get("is_of_earlier_call")
            self._draws[key] += 1
            return key, self._draws[key]
        return key

    def _sizes(self, node: fx.Node) -> list[Any]:
        return [self.named(x.node.expr) if isinstance(x, SYMBOLIC) else x for x in sizes_in(node)]

    def _selects_from_nothing(self, node: fx.Node) -> bool:
        tensors = (x for x in node.all_input_nodes if isinstance(x.meta.get("val"), Tensor))
        is_selection = getattr(operator_of(node), "__name__", "") in _SELECTIONS
        return is_selection and all(0 in self._sizes(x) for x in tensors)


def _identity(tensor: Tensor) -> Hashable:
    """A key for a held tensor: its values if small, as a literal is new in each trace."""
    is_small = tensor.numel() <= 1 << 12 and not tensor.is_meta
    is_literal = is_small and not isinstance(tensor, torch.nn.Parameter)
    return (tensor.dtype, repr(tensor.tolist())) if is_literal else id(tensor)
