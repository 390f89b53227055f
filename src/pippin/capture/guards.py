"""Finds the sizes in range for which a trace does not hold.

Tracing follows one example, and notes each thing that it took to be true of the sizes. Where a
size in range breaks one, the model is traced again at that size to see whether it matters.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from pippin.capture.dims import between
from pippin.capture.failures import summary
from pippin.capture.fingerprint import are_alike
from pippin.capture.origins import origin_of, refusal_at
from pippin.capture.program import Condition
from pippin.capture.tracing import Guard, Trace, Tracer
from pippin.capture.views import arguments_of, packet_of
from pippin.errors import Refusal, Refused
from pippin.package.program import Origin

Point = dict[sympy.Symbol, int]

_MOST_POINTS = 1 << 13
_MOST_TRACES = 8


class SizeCheck:
    def __init__(self, tracer: Tracer, trace: Trace) -> None:
        self._tracer, self._trace = tracer, trace
        self._names = {symbol: name for name, symbol in trace.symbols.items()}
        self._dims = {
            symbol: tracer.subject.dims.flexible[name] for symbol, name in self._names.items()
        }
        self.ranges = {symbol: self._range(symbol) for symbol in self._dims}
        self._traced = {symbol: dim.traced for symbol, dim in self._dims.items()}

    def conditions(self) -> list[Condition]:
        """What must hold of the sizes, and does not all over their ranges."""
        self._require_flexible()
        guards = _telling(self._trace.guards)
        broken = {guard: points for guard in guards if (points := self._breaking(guard.condition))}
        conditions = []
        harmless: list[list[Guard]] = []
        refusals: dict[Origin, Refusal] = {}
        for guard, points in broken.items():
            if harm := self._harm(guard, points, harmless):
                refusal = refusals.setdefault(guard.place, self._refusal(guard, harm))
                conditions.append(Condition(guard.condition, refusal))
        return conditions + self._squeezes()

    def _range(self, symbol: sympy.Symbol) -> ValueRanges:
        dim = self._dims[symbol]
        wanted = between(dim.lower, dim.upper)
        if dim.is_declared:
            return wanted
        found = self._trace.shape_env.var_to_range[symbol]
        # Tracing takes every size to be 2 or more.
        is_assumed = found.lower <= 2 and not dim.is_number
        least = wanted.lower if is_assumed else min(found.lower, dim.example)
        return wanted & ValueRanges(least, max(found.upper, dim.example))

    def _require_flexible(self) -> None:
        """A Dim that the model fixes, or ties to another, is not the Dim that was asked for."""
        for symbol, dim in self._dims.items():
            value = self._trace.shape_env.replace(symbol)
            is_free = not dim.is_declared and not value.is_number
            if value == symbol or is_free or (dim.may_be_fixed and value == dim.example):
                continue
            name, value = self._names[symbol], self._named(value)
            guard = next(g for g in reversed(self._trace.guards) if g.condition.has(symbol))
            cure = f"Use {value} for that axis in dynamic_shapes."
            if value.is_number:
                cure = "Give that axis no Dim, or keep its size out of int(), len() and range()."
            reason = f"the code here works only for {name} = {value}"
            raise Refused([refusal_at(guard.place, f"the size {name}", reason, cure)])

    def _breaking(self, condition: sympy.Basic) -> list[Point]:
        """Sizes in range for which a condition is false. As in PyTorch, 1 counts as any other."""
        condition = self._trace.shape_env.replace(condition)
        symbols = sorted(condition.free_symbols, key=str)
        if not symbols or not self._dims.keys() >= set(symbols):
            return []
        ranges = {symbol: self._tested_range(symbol) for symbol in symbols}
        if bound_sympy(condition, ranges).lower == sympy.true:
            return []
        count = int(_MOST_POINTS ** (1 / len(symbols)))
        marks = {abs(int(number)) for number in condition.atoms(sympy.Integer)}
        values = [_values(ranges[s], count, {*marks, self._traced[s]}) for s in symbols]
        rows = itertools.islice(itertools.product(*values), 16 * _MOST_POINTS)
        points = (self._traced | dict(zip(symbols, row, strict=True)) for row in rows)
        return [point for point in points if not holds(condition, point)]

    def _tested_range(self, symbol: sympy.Symbol) -> ValueRanges:
        found = self.ranges[symbol]
        if self._dims[symbol].is_number:
            return found
        return ValueRanges(max(found.lower, 2), max(found.upper, 2))

    def _harm(self, guard: Guard, points: list[Point], harmless: list[list[Guard]]) -> str | None:
        """`harmless` gathers the guards of other traces that came to the same graph."""
        for point in points:
            if any(all(holds(g.condition, point) for g in guards) for guards in harmless):
                continue
            shown = ", ".join(
                f"{self._names[s]}={point[s]}" for s in point if guard.condition.has(s)
            )
            if len(harmless) == _MOST_TRACES:
                return f"and may not be right for {shown}"
            try:
                other = self._tracer.trace({self._names[s]: size for s, size in point.items()})
            except Exception as error:  # The model's own code may raise anything.
                # Core ML cannot state a relation between sizes, so the caller must keep to it.
                if len(guard.condition.free_symbols) > 1 and not guard.condition.has(sympy.Eq):
                    return None
                return f"and fails for {shown} ({summary(error)})"
            if not are_alike(self._trace, other):
                return f"and does something else for {shown}"
            harmless.append(_telling(other.guards))
        return None

    def _refusal(self, guard: Guard, harm: str) -> Refusal:
        symbols = sorted(guard.condition.free_symbols, key=str)
        names = " and ".join(self._names[symbol] for symbol in symbols)
        cure = "Narrow the Dim, or list sizes for which it holds with sizes=."
        allowed = self._trace.shape_env.var_to_range[symbols[0]] & self._tested_range(symbols[0])
        if divisors := [
            each.args[1]
            for each in guard.condition.atoms(sympy.Function)
            if "Mod" in type(each).__name__
        ]:
            cure = f'Use a multiple of a Dim, as in {divisors[0]} * Dim("n"), or list sizes with sizes=.'
        elif len(symbols) == 1 and allowed != self._tested_range(symbols[0]):
            most = f", max={allowed.upper}" if allowed.upper.is_Integer else ""
            cure = f'Use Dim("{names}", min={allowed.lower}{most}), or list sizes with sizes=.'
        reason = f"the code here takes it that {_text(self._named(guard.condition))}, {harm}"
        return refusal_at(guard.place, f"the size {names}", reason, cure)

    def _squeezes(self) -> list[Condition]:
        """`squeeze` is the one op for which a size of 1 is not like any other."""
        conditions = []
        for node in self._trace.module.graph.nodes:
            if packet_of(node) is not torch.ops.aten.squeeze or not node.users:
                continue
            shape = node.args[0].meta["val"].shape
            axes = arguments_of(node).get("dim", range(len(shape)))
            for axis in [axes] if isinstance(axes, int) else axes:
                size = (
                    shape[axis].node.expr
                    if shape and isinstance(shape[axis], torch.SymInt)
                    else None
                )
                if (
                    size is not None
                    and size.free_symbols
                    and size.free_symbols <= self._dims.keys()
                ):
                    if bound_sympy(size, self.ranges).lower <= 1:
                        reason = f"it drops an axis of size {self._named(size)} only when that is 1"
                        cure = "Squeeze only axes of fixed size, or raise the Dim's min."
                        refusal = refusal_at(origin_of(node), "aten.squeeze", reason, cure)
                        conditions.append(Condition(sympy.Ne(size, 1), refusal))
        return conditions

    def _named(self, expression: sympy.Basic) -> sympy.Basic:
        names = {symbol: sympy.Symbol(name, integer=True) for symbol, name in self._names.items()}
        return expression.xreplace(names)


def holds(condition: sympy.Basic, point: Mapping[sympy.Symbol, int]) -> bool:
    try:
        return bool(_compiled(condition)({symbol.name: size for symbol, size in point.items()}))
    except (ArithmeticError, NameError, ValueError):
        return False


@functools.lru_cache(maxsize=1024)
def _compiled(condition: sympy.Basic) -> Callable[[dict[str, int]], object]:
    """SymPy's own substitution is a thousand times slower."""
    code = compile(_text(condition), "<guard>", "eval")
    return functools.partial(eval, code, {**SYMPY_INTERP, "math": math})


def _text(condition: sympy.Basic) -> str:
    return PythonPrinter().doprint(condition)


def is_about_layout(condition: sympy.Basic) -> bool:
    """PyTorch's own tests for a size of 0 or 1 only choose a memory layout."""
    if isinstance(condition, sympy.Ne):
        return condition.rhs in (0, 1)
    if isinstance(condition, sympy.StrictGreaterThan | sympy.StrictLessThan):
        return condition.lts == 1
    return isinstance(condition, sympy.GreaterThan | sympy.LessThan) and condition.lts == 2


def _telling(guards: list[Guard]) -> list[Guard]:
    distinct = {
        g.condition: g
        for g in reversed(guards)
        if not (g.is_pytorchs and is_about_layout(g.condition))
    }
    return list(reversed(distinct.values()))


def _values(allowed: ValueRanges, count: int, marks: set[int]) -> list[int]:
    """The smallest values of a range, its end, and those around the marks."""
    lower = int(allowed.lower) if allowed.lower.is_Integer else -count // 2
    upper = int(allowed.upper) if allowed.upper.is_Integer else 1 << 24
    near = {mark + step for mark in (*marks, upper) for step in (-1, 0, 1)}
    return sorted(v for v in {*range(lower, lower + count), *near} if lower <= v <= upper)
