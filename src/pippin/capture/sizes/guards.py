"""Finds the sizes in range for which a trace does not hold.

Tracing follows one example, and notes each thing that it took to be true of the sizes. Where a
size in range breaks one, the model is traced again at that size to see whether it matters.
"""

from collections.abc import Iterator

import sympy
import torch

from pippin.capture.nodes import arguments_of, operator_of
from pippin.capture.origins import Provenance, refusal_at, refusal_of
from pippin.capture.program import Condition
from pippin.capture.sizes.dims import between
from pippin.capture.sizes.prover import Point, as_python, counterexamples, holds, interval
from pippin.capture.trace.comparison import are_equivalent
from pippin.capture.trace.failures import summary
from pippin.capture.trace.internals import FloorDiv, Mod, PythonMod, ValueRanges, bound_sympy
from pippin.capture.trace.notes import Guard
from pippin.capture.trace.tracer import Trace, Tracer
from pippin.errors import Refusal, Refused
from pippin.package.program import Origin

_MOST_TRACES = 8


class SizeCheck:
    def __init__(self, tracer: Tracer, trace: Trace) -> None:
        self._tracer, self._trace = tracer, trace
        self._names = {symbol: name for name, symbol in trace.symbols.items()}
        self._dims = {s: tracer.source.dims.flexible[name] for s, name in self._names.items()}
        self._traced = {symbol: dim.traced for symbol, dim in self._dims.items()}
        self.ranges = {symbol: self._range(symbol) for symbol in self._dims}
        self.symbols: dict[str, sympy.Symbol] = {}
        """Of the sizes that are still flexible, by name. Those found to be equal share one."""
        for symbol, name in self._names.items():
            if (value := self._settled(symbol)).is_Symbol:
                self.symbols[name] = value
                self.ranges[value] &= self.ranges[symbol]

    def conditions(self) -> list[Condition]:
        """What must hold of the sizes, and does not all over their ranges."""
        conditions = []
        harmless: list[list[Guard]] = []
        refusals: dict[Origin, Refusal] = {}
        ranges = {symbol: self._from_two(symbol, whole) for symbol, whole in self.ranges.items()}
        for guard in _telling(self._trace.guards):
            if harm := self._harm(guard, self._breaking(guard, ranges), harmless):
                refusal = refusals.setdefault(guard.place, self._refusal(guard, harm))
                conditions.append(Condition(guard.condition, refusal))
        return [*conditions, *self._squeezes()]

    def is_special_at_one(self) -> bool:
        """Whether the user's code goes another way for a size of 1, which no trace can show."""
        own = (guard for guard in self._trace.guards if guard.provenance is Provenance.USER)
        return any(
            1 in point.values() for guard in own for point in self._breaking(guard, self.ranges)
        )

    def _range(self, symbol: sympy.Symbol) -> ValueRanges:
        dim = self._dims[symbol]
        wanted = between(dim.lower, dim.upper)
        if dim.is_declared:
            return wanted
        allowed = self._allowed(symbol, wanted)
        return wanted if allowed.is_singleton() and not dim.may_be_fixed else allowed

    def _allowed(self, symbol: sympy.Symbol, wanted: ValueRanges) -> ValueRanges:
        """The stretch around the example for which the trace holds."""
        dim, tested = self._dims[symbol], self._from_two(symbol, wanted)
        found = tested
        for guard in _telling(self._trace.guards):
            condition = self._trace.shape_env.replace(guard.condition)
            if condition.free_symbols == {symbol}:
                found = interval(condition, symbol, found, dim.traced)
        lower = wanted.lower if found.lower == tested.lower else min(found.lower, dim.example)
        return wanted & ValueRanges(lower, found.upper)

    def _from_two(self, symbol: sympy.Symbol, whole: ValueRanges) -> ValueRanges:
        """As in PyTorch, an axis of size 1 counts as any other."""
        if self._dims[symbol].is_number:
            return whole
        return ValueRanges(max(whole.lower, 2), max(whole.upper, 2))

    def _settled(self, symbol: sympy.Symbol) -> sympy.Expr:
        """Refuses a Dim that the model fixes, or ties to another of the user's."""
        dim, value = self._dims[symbol], self._trace.shape_env.replace(symbol)
        if value.is_number:
            is_allowed = dim.may_be_fixed and value == dim.example
            cure = (
                "Keep its size out of int(), range() and loops, or list the sizes that you need"
                " with sizes=."
            )
        else:
            is_alias = value in self._dims and not self._dims[value].is_declared
            is_allowed = value == symbol or is_alias or not dim.is_declared
            cure = f"Use {self._named(value)} for that axis in dynamic_shapes."
        if is_allowed:
            return value
        name = self._names[symbol]
        places = [guard.place for guard in self._trace.guards if guard.condition.has(symbol)]
        reason = f"the code here works only for {name} = {self._named(value)}"
        raise Refused([refusal_at([Origin(), *places][-1], f"the size {name}", reason, cure)])

    def _breaking(self, guard: Guard, ranges: dict[sympy.Symbol, ValueRanges]) -> list[Point]:
        condition = self._trace.shape_env.replace(guard.condition)
        if not condition.free_symbols or not condition.free_symbols <= ranges.keys():
            return []
        return counterexamples(condition, ranges, self._traced)

    def _harm(self, guard: Guard, points: list[Point], harmless: list[list[Guard]]) -> str | None:
        """`harmless` gathers the guards of other traces that came to the same graph."""
        for point in points:
            if any(all(holds(each.condition, point) for each in guards) for guards in harmless):
                continue
            sizes = {self._names[s]: self._value(s, point) for s in point}
            shown = ", ".join(f"{name}={sizes[name]}" for name in self._names_in(guard))
            if len(harmless) == _MOST_TRACES:
                return f"may not be right for {shown}"
            try:
                other = self._tracer.trace(sizes)
            except Exception as error:  # The model's own code may raise anything.
                # Core ML cannot state a relation between sizes, so the caller must keep to it.
                if len(guard.condition.free_symbols) > 1 and not guard.condition.has(sympy.Eq):
                    return None
                return f"fails for {shown} ({summary(error)})"
            if not are_equivalent(self._trace, other):
                return f"does something else for {shown}"
            harmless.append(_telling(other.guards))
        return None

    def _value(self, symbol: sympy.Symbol, point: Point) -> int:
        """A size that turned out to follow from others still does."""
        return int(self._trace.shape_env.replace(symbol).subs(point))

    def _refusal(self, guard: Guard, harm: str) -> Refusal:
        symbol, *others = guard.condition.free_symbols
        names = " and ".join(self._names_in(guard))
        allowed = self._allowed(symbol, self.ranges[symbol])
        if not others and allowed != self.ranges[symbol]:
            most = f", max={allowed.upper}" if allowed.upper.is_Integer else ""
            cure = f'Use Dim("{names}", min={allowed.lower}{most})'
        elif divisions := guard.condition.atoms(Mod, PythonMod, FloorDiv):
            cure = f'Use a multiple, as in {min(divisions, key=str).args[1]} * Dim("n")'
        else:
            cure = "Narrow the Dim"
        condition = as_python(self._named(guard.condition))
        return refusal_at(
            guard.place,
            f"the size {names}",
            f"the code here takes it that {condition}, and {harm}",
            f"{cure}, or list the sizes that you need with sizes=.",
        )

    def _squeezes(self) -> Iterator[Condition]:
        """`squeeze` is the one op for which a size of 1 is not like any other."""
        for node in self._trace.module.graph.nodes:
            if operator_of(node) is not torch.ops.aten.squeeze or not node.users:
                continue
            shape = node.args[0].meta["val"].shape or (1,)
            axes = arguments_of(node).get("dim", range(len(shape)))
            sizes = (shape[axis] for axis in ([axes] if isinstance(axes, int) else axes))
            for size in (size.node.expr for size in sizes if isinstance(size, torch.SymInt)):
                is_flexible = size.free_symbols and size.free_symbols <= self.ranges.keys()
                if is_flexible and bound_sympy(size, self.ranges).lower <= 1:
                    reason = f"it drops an axis of size {self._named(size)} only when that is 1"
                    cure = "Squeeze only axes of fixed size, or raise the Dim's min."
                    yield Condition(sympy.Ne(size, 1), refusal_of(node, reason, cure))

    def _names_in(self, guard: Guard) -> list[str]:
        return [name for symbol, name in self._names.items() if guard.condition.has(symbol)]

    def _named(self, expression: sympy.Basic) -> sympy.Basic:
        names = {symbol: sympy.Symbol(name, integer=True) for symbol, name in self._names.items()}
        return expression.xreplace(names)


def _telling(guards: list[Guard]) -> list[Guard]:
    """Each one once, of those that can change a result."""
    distinct: dict[sympy.Basic, Guard] = {}
    for guard in guards:
        if guard.provenance or not is_about_layout(guard.condition):
            distinct.setdefault(guard.condition, guard)
    return list(distinct.values())


def is_about_layout(condition: sympy.Basic) -> bool:
    """PyTorch's own tests for a size of 0 or 1 only choose a memory layout."""
    if isinstance(condition, sympy.Ne):
        return condition.rhs in (0, 1)
    if isinstance(condition, sympy.StrictGreaterThan | sympy.StrictLessThan):
        return condition.lts == 1
    return isinstance(condition, sympy.GreaterThan | sympy.LessThan) and condition.lts == 2
