"""What a trace takes to be true of the data, which only a run can tell."""

from collections.abc import Mapping

import sympy
import torch
from torch import fx

from pippin.capture.nodes import operator_of
from pippin.capture.program import Assertion
from pippin.capture.trace.internals import ValueRanges
from pippin.capture.trace.result import Trace

aten = torch.ops.aten


def assertions_of(trace: Trace, numbers: Mapping[sympy.Symbol, ValueRanges]) -> list[Assertion]:
    """Collects a trace's assertions, and one for the range of each integer input in `numbers`."""
    found = [Assertion(_within(symbol, allowed), {}) for symbol, allowed in numbers.items()]
    read: dict[sympy.Symbol, fx.Node] = {}
    for node in trace.module.graph.nodes:
        if operator_of(node) in (aten.item, aten._local_scalar_dense):
            read |= dict.fromkeys(node.meta.get("unbacked_bindings", ()), node.args[0])
        elif operator_of(node) is aten._assert_async:
            flag = sympy.Dummy(real=True)
            found.append(Assertion(sympy.Ne(flag, 0), {flag: node.args[0]}))
    for condition in (guard.condition for guard in trace.assertions if guard.is_checked):
        sources = {symbol: read[symbol] for symbol in condition.free_symbols & read.keys()}
        sizes = {s: trace.shape_env.replace(s) for s in condition.free_symbols - read.keys()}
        found.append(Assertion(condition.xreplace(sizes), sources))
    return [assertion for assertion in found if assertion.expression != sympy.true]


def _within(symbol: sympy.Symbol, allowed: ValueRanges) -> sympy.Basic:
    ends = [(sympy.Ge, allowed.lower), (sympy.Le, allowed.upper)]
    return sympy.And(*(relation(symbol, end) for relation, end in ends if end.is_Integer))
