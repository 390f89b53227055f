"""Proves that a trace holds for every size in range, or says for which it does not.

Tracing follows one example, and keeps a guard for each test of a size. Where a size in range breaks
a guard, the model is traced again there. That trace has guards of its own, and so settles a whole
region. This goes on until every size is in a region that is harmless, or one is found that is not.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator

import sympy
import torch

from pippin.capture.nodes import arguments_of, operator_of
from pippin.capture.origins import refusal_at, refusal_of
from pippin.capture.program import Assertion, Condition
from pippin.capture.sizes.dims import between
from pippin.capture.sizes.prover import (
    Point,
    Undecided,
    counterexample,
    holds_at,
    is_about_layout,
    is_proved,
    widest_ranges,
)
from pippin.capture.trace.assumptions import Guard
from pippin.capture.trace.comparison import are_equivalent, differ_when_run
from pippin.capture.trace.failures import eager_failure
from pippin.capture.trace.internals import PythonPrinter, ValueRanges, bound_sympy
from pippin.capture.trace.result import Trace, TraceError
from pippin.capture.trace.tracer import Tracer
from pippin.errors import Refusal, Refused, summary
from pippin.package.program import Origin

aten = torch.ops.aten

_MOST_TRACES = 12
_OR_LIST = "or list the sizes that you need with sizes=."


class SizeCheck:
    def __init__(self, tracer: Tracer, trace: Trace) -> None:
        self.tracer, self.trace = tracer, trace
        self._names = {symbol: name for name, symbol in trace.symbols.items()}
        self._dims = {s: tracer.source.dims.flexible[name] for s, name in self._names.items()}
        self._traced = {symbol: dim.traced for symbol, dim in self._dims.items()}
        self._ties = {symbol: trace.shape_env.replace(symbol) for symbol in self._dims}
        """What tracing found each size to be: itself, a number, or an expression of others."""
        self.ranges = {symbol: self._range(symbol) for symbol in self._dims}
        self.symbols: dict[str, sympy.Symbol] = {}
        """Of the sizes that are still flexible, by name. Those found to be equal share one."""
        unfree = [each for each in map(self._unless_free, self._dims) if each]
        if unfree and not tracer.passes_obstacles:
            raise Refused(unfree)
        for symbol, name in self._names.items():
            if (value := self._ties[symbol]).is_Symbol:
                self.symbols[name] = value
                self.ranges[value] &= self.ranges[symbol]
        self._is_proved = functools.cache(functools.partial(is_proved, ranges=self.ranges))
        self._harmless: list[sympy.Basic] = []
        self.assertions: list[Assertion] = []
        """What the model's own code demands of the sizes, where ranges cannot state it."""
        self.needs_verifying = False
        """Whether a branch for a size of 1, or for a cached one, was only tried on some inputs."""
        self.refilled_at: dict[str, int] = {}
        """Sizes at which the model fills a cache that the trace has read."""
        self.conditions = [Condition(sympy.false, refusal) for refusal in unfree] or [
            *self._conditions(),
            *self._squeezes(),
        ]
        """What must hold of the sizes, and is not proved over their ranges."""

    def _range(self, symbol: sympy.Symbol) -> ValueRanges:
        """The declared range, or as much of an automatic one as the guards allow."""
        dim = self._dims[symbol]
        allowed = wanted = between(dim.lower, dim.upper)
        for guard in () if dim.is_declared else _significant(self.trace.guards):
            test = self._or_one(guard.condition.xreplace(self._ties))
            if test.free_symbols == {symbol}:
                found = widest_ranges(test, {symbol: allowed}, self._traced)[symbol]
                outside = sympy.Or(symbol < found.lower, symbol > found.upper)
                # A guard that holds again further on, as for multiples, is no limit of the range.
                if is_proved(self._or_one(~(outside & test)), {symbol: allowed}):
                    allowed = found
        allowed |= between(dim.example, dim.example)
        return wanted if allowed.is_singleton() and not dim.may_be_fixed else allowed

    def _unless_free(self, symbol: sympy.Symbol) -> Refusal | None:
        """The refusal of a Dim that the model fixes, or ties to another of the user's."""
        dim, value = self._dims[symbol], self._ties[symbol]
        if value.is_number:
            is_allowed = dim.may_be_fixed and value == dim.example
            cure = f"Keep its size out of int(), range() and loops, {_OR_LIST}"
        else:
            is_alias = value in self._dims and not self._dims[value].is_declared
            is_allowed = value == symbol or is_alias or not dim.is_declared
            cure = f"Use {self._named(value)} for that axis in dynamic_shapes."
        if is_allowed:
            return None
        name = self._names[symbol]
        places = [guard.place for guard in self.trace.guards if guard.condition.has(symbol)]
        reason = f"the code here works only for {name} = {self._named(value)}"
        place = [Origin(), *places][-1]
        return refusal_at(place, f"the size {name}", reason, cure, "flexible-size")

    def _conditions(self) -> list[Condition]:
        harmful: dict[Guard, str] = {}
        earlier: list[sympy.Basic] = []
        for guard in _significant(self.trace.guards):
            # Core ML cannot keep two sizes equal, so the model's own test of that is explored.
            untied = guard.condition.free_symbols if self._is_own_tie(guard) else ()
            ties = {symbol: value for symbol, value in self._ties.items() if symbol not in untied}
            test = self._test(guard).xreplace(ties)
            if not self._is_proved(test):
                if harm := self._harm(guard, sympy.And(*earlier, ~test), ties):
                    harmful[guard] = harm
                earlier.append(test)
        tests = {guard: self._test(guard) for guard in harmful}
        cure = f"{self._cure(sympy.And(*tests.values()))}, {_OR_LIST}" if harmful else ""
        refusals: dict[Origin, Refusal] = {}
        for guard, harm in harmful.items():
            names = " and ".join(self._names_in(guard.condition))
            condition = PythonPrinter().doprint(self._named(guard.condition))
            reason = f"the code here takes it that {condition}, and {harm}"
            refusal = refusal_at(guard.place, f"the size {names}", reason, cure, "flexible-size")
            refusals.setdefault(guard.place, refusal)
        return [
            Condition(
                test if self._is_own_tie(guard) else test.xreplace(self._ties),
                refusals[guard.place],
            )
            for guard, test in tests.items()
        ]

    def _is_own_tie(self, guard: Guard) -> bool:
        symbols = guard.condition.free_symbols
        return (
            guard.is_own
            and isinstance(guard.condition, sympy.Eq)
            and len(symbols) > 1
            and not any(self._ties.get(symbol, symbol).is_number for symbol in symbols)
            and guard.condition.xreplace(self._ties) == sympy.true
        )

    def _test(self, guard: Guard) -> sympy.Basic:
        """Where the guard holds. To PyTorch's own ops, an axis of size 1 is like any other."""
        is_strict = guard.is_own and not self._is_for_one_query(guard)
        return guard.condition if is_strict else self._or_one(guard.condition)

    def _or_one(self, test: sympy.Basic) -> sympy.Basic:
        axes = (s for s in test.free_symbols if s in self._dims and not self._dims[s].is_number)
        return sympy.Or(test, *(symbol <= 1 for symbol in axes))

    def _is_for_one_query(self, guard: Guard) -> bool:
        """Whether it is a shortcut of transformers' attention, which needs no second trace.

        It regroups the heads of a single query, and drops `is_causal`, which hides nothing where
        the keys are as many as the queries.
        """
        if not guard.is_in_sdpa or not is_about_layout(guard.condition):
            return False
        op = aten.scaled_dot_product_attention.default
        calls = map(arguments_of, self.trace.module.graph.find_nodes(op="call_function", target=op))
        return all(
            len({str(call[name].meta["val"].shape[-2]) for name in ("query", "key")}) == 1
            for call in calls
            if call["is_causal"]
        )

    def _harm(self, guard: Guard, region: sympy.Basic, ties: dict) -> str | None:
        """Explores the region of sizes that break a guard. Returns what goes wrong there."""
        while True:
            cleared = sympy.Or(~region, *(each.xreplace(ties) for each in self._harmless))
            try:
                if (found := counterexample(cleared, self.ranges)) is None:
                    return None
            except Undecided:
                return "the ranges are too large to prove that this does not matter"
            found = {s: sympy.Integer(size) for s, size in (self._traced | found).items()}
            point = {s: int(ties.get(s, s).xreplace(found)) for s in self._dims}
            shown = ", ".join(
                f"{name}={point[s]}"
                for s, name in self._names.items()
                if guard.condition.has(s) or point[s] != self._traced[s]
            )
            if len(self._harmless) == _MOST_TRACES:
                return f"may not be right for {shown}"
            try:
                other = self.tracer.trace(self._by_name(point))
            except TraceError as failed:
                if not self._is_rejected(guard, point, failed):
                    return f"fails for {shown} ({summary(failed.cause)})"
            else:
                if not self._is_same(other, point):
                    return f"does something else for {shown}"

    def _is_rejected(self, guard: Guard, point: Point, failed: TraceError) -> bool:
        """Whether PyTorch raises too, for a reason that no narrower range would remove.

        That is a relation between sizes. An axis of size 1 counts too, as every Dim starts there.
        """
        symbols = guard.condition.free_symbols
        is_relation = len(symbols) > 1 and not guard.condition.has(sympy.Eq)
        is_at_one = guard.is_own and not symbols.isdisjoint(self._ones(point))
        if not (is_relation or is_at_one or self._is_own_tie(guard)):
            return False
        if failed.is_from_tracing or not eager_failure(self.tracer, self._by_name(point)):
            return False
        guards = [*_significant(failed.guards), *failed.guards[-1:]]
        path = self._path([each.condition for each in guards], point)
        self._harmless.append(path)
        if guard.is_own:
            self.assertions.append(Assertion((~path).xreplace(self._ties), {}))
        return True

    def _is_same(self, other: Trace, point: Point) -> bool:
        """Whether a trace made at other sizes computes what the first one would there."""
        ones = self._ones(point)
        path = self._path(list(map(self._test, _significant(other.guards))), point)
        values = {symbol: other.shape_env.replace(symbol) for symbol in self._dims} | ones
        if not are_equivalent(self.trace, other, values):
            if len(other.changes) > len(self.trace.changes):
                self.refilled_at = self._by_name(point)
            # A shortcut for a size of 1, or to a cache, is another graph by design, so both run.
            is_cached = len(other.changes) < len(self.trace.changes)
            examples = {symbol: dim.example for symbol, dim in self._dims.items()}
            others = (self._traced | ones, examples | ones, self._last_on(path, point))
            points = [point, *(at for at in others if holds_at(path, at))]
            distinct = {str(self._by_name(at)): self._by_name(at) for at in points}
            inputs = map(self.tracer.source.inputs_at, distinct.values())
            if not (ones or is_cached) or any(
                differ_when_run(self.trace, other, x) for x in inputs
            ):
                return False
            self.needs_verifying = True
        self._harmless.append(path)
        return True

    def _last_on(self, path: sympy.Basic, point: Point) -> Point:
        """Sizes that still keep to the path, as near to the traced ones as bisection finds."""
        near, far = point, self._traced | self._ones(point)
        while (middle := {s: (near[s] + far[s]) // 2 for s in near}) not in (near, far):
            near, far = (middle, far) if holds_at(path, middle) else (near, middle)
        return near

    def _path(self, tests: list[sympy.Basic], point: Point) -> sympy.Basic:
        """The sizes that a trace at `point` stands for. An axis of size 1 is fixed in it."""
        fixed = (sympy.Eq(symbol, size) for symbol, size in self._ones(point).items())
        return sympy.And(*fixed, *(test for test in tests if not self._is_proved(test)))

    def _ones(self, point: Point) -> dict[sympy.Symbol, sympy.Integer]:
        small = (s for s, size in point.items() if size < 2 and not self._dims[s].is_number)
        return {symbol: sympy.Integer(point[symbol]) for symbol in small}

    def _cure(self, required: sympy.Basic) -> str:
        """Dims over which `required` is proved."""
        if not required.free_symbols <= self._dims.keys():
            return "Fix those sizes"
        alike = defaultdict(list)
        for symbol in filter(required.has, self._dims):
            alike[self._dims[symbol].example].append(symbol)
        tied = {symbol: first for first, *others in alike.values() for symbol in others}
        if tied and required.has(sympy.Eq) and self._is_proved(required.xreplace(tied)):
            groups = (
                map(self._names.__getitem__, group) for group in alike.values() if len(group) > 1
            )
            return "Give " + ", and ".join(f"{' and '.join(names)} one Dim" for names in groups)
        cures, ranges = [], widest_ranges(required, self.ranges, self._traced)
        for symbol, found in ranges.items():
            name, whole = self._names[symbol], self.ranges[symbol]
            most = f", max={found.upper}" if found.upper.is_Integer else ""
            if found.upper - found.lower <= 1 and (step := self._step(required, symbol, ranges)):
                most = f", max={whole.upper // step}" if whole.upper.is_Integer else ""
                least = f", min={-(-whole.lower // step)}" if whole.lower > step else ""
                cures.append(f'{step} * Dim("{name}"{least}{most})')
                required, ranges[symbol] = required | sympy.Ne(sympy.Mod(symbol, step), 0), whole
            elif found.is_singleton():
                cures.append(f"no Dim for {name}")
            elif found != whole:
                is_within = self._dims[symbol].example in found
                example = "" if is_within else " with an example in that range"
                cures.append(f'Dim("{name}", min={found.lower}{most}){example}')
        return f"Use {' and '.join(cures)}" if cures else "Give each Dim a smaller max"

    def _step(self, required: sympy.Basic, symbol: sympy.Symbol, ranges: dict) -> int | None:
        """The least factor of the example's size whose multiples all do."""
        whole, size = self.ranges[symbol], self._dims[symbol].example
        for step in sympy.divisors(size)[1:] if size > 1 and whole.lower.is_Integer else ():
            other = sympy.Ne(sympy.Mod(symbol, step), 0)
            if is_proved(required | other, ranges | {symbol: whole}):
                return step
        return None

    def _squeezes(self) -> Iterator[Condition]:
        """`squeeze` is the one op for which a size of 1 is not like any other."""
        for node in self.trace.module.graph.nodes:
            if operator_of(node) is not aten.squeeze or not node.users:
                continue
            shape = node.args[0].meta["val"].shape or (1,)
            axes = arguments_of(node).get("dim", range(len(shape)))
            sizes = (shape[axis] for axis in ([axes] if isinstance(axes, int) else axes))
            for size in (size.node.expr for size in sizes if isinstance(size, torch.SymInt)):
                is_flexible = size.free_symbols and size.free_symbols <= self.ranges.keys()
                if is_flexible and bound_sympy(size, self.ranges).lower <= 1:
                    reason = f"it drops an axis of size {self._named(size)} only when that is 1"
                    cure = "Squeeze only axes of fixed size, or raise the Dim's min."
                    refusal = refusal_of(node, reason, cure, "flexible-size")
                    yield Condition(sympy.Ne(size, 1), refusal)

    def _by_name(self, point: Point) -> dict[str, int]:
        return {name: int(point[symbol]) for symbol, name in self._names.items()}

    def _names_in(self, test: sympy.Basic) -> list[str]:
        return [name for symbol, name in self._names.items() if test.has(symbol)]

    def _named(self, expression: sympy.Basic) -> sympy.Basic:
        names = {symbol: sympy.Symbol(name, integer=True) for symbol, name in self._names.items()}
        return expression.xreplace(names)


def _significant(guards: list[Guard]) -> list[Guard]:
    """Those that can change a result."""
    return [guard for guard in guards if guard.is_own or not is_about_layout(guard.condition)]
