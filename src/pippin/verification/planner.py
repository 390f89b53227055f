"""Chooses each op's precision: from the graph first, and then from what verification finds."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from pippin.checker.arithmetic import arithmetic
from pippin.lowering import Caution, Lowered, Plan, finish, hazards
from pippin.lowering.lowered import LoweredModel
from pippin.lowering.passes.plan import weights_of
from pippin.package.flow import MOVES
from pippin.package.program import Model, Operand, Operation, Origin
from pippin.runtime.neural_engine import COARSE_OPS
from pippin.verification.agreement import SMALL_MODEL, Agreement
from pippin.verification.ranges import (
    Gauge,
    allows_neural_engine,
    feeding_steep_ops,
    unfit_weights,
    with_room,
)
from pippin.verification.verifier import Trial, Verifier, without_emulation

# In a small model, drift on an odd sample is cured from this many times the tolerance.
_SMALL_MODELS_ALLOWANCE = 2
# A search aims at this share of the tolerance, to leave room for other inputs.
_MARGIN, _LARGE_MODELS_MARGIN = 0.5, 0.8
_FEWEST_RUNS, _MOST_RUNS = 10, 64
# One search may compute about this many values, which takes some seconds.
_SEARCH_WORK = 1 << 29
# Past this share of the arithmetic in fp32, the heaviest calls get a trial each in fp16.
_COSTLY = 0.08
_MOST_SEARCHES = 6
# Trials up to this many times the first one's cost are all surveyed at once.
_SURVEYED_COST, _QUICK_SURVEY = 4, 1 << 24

Calls = list[Origin]
Test = Callable[[Calls], bool]


class Planner:
    """Holds the plan for lowered models, and builds them by it."""

    def __init__(
        self,
        parts: Sequence[LoweredModel],
        caution: Caution,
        decorate: Callable[[Model], None],
        *,
        will_compress: bool = False,
    ) -> None:
        """`decorate` adds to each finished model. At `Caution.CERTAIN`, no cure uses fp32."""
        self._parts, self._decorate, self._will_compress = parts, decorate, will_compress
        found = [hazards(each, caution) for each in self._functions()]
        levels = [frozenset().union(*sets) for sets in zip(*found, strict=True)]
        self.plan = Plan(frozenset().union(*levels), is_full=caution is Caution.EVERYTHING)
        # Those that are fp32 as a matter of course, which the report does not list.
        certain, unproven, outside = (*levels, *[frozenset()] * 3)[:3]
        self._routine = certain | (outside - unproven)
        self.may_widen = Caution.CERTAIN < caution < Caution.EVERYTHING
        self._gauge = Gauge()
        self._surveyed: set[Trial] = set()
        self._searches = 0
        self._latest: list[Model] = []
        self._copies: dict[Operand, Operand] = {}
        weights = {weight for op in self._ops for weight in weights_of(op)}
        self.is_small = sum(weight.size for weight in weights) <= SMALL_MODEL
        self._is_strict = self.is_small and self.may_widen

    def models(self) -> list[Model]:
        self._copies = {}
        self._latest = self._build(self.plan, self._copies)
        return self._latest

    def _build(self, plan: Plan, copies: dict[Operand, Operand] | None = None) -> list[Model]:
        if self._will_compress:
            # Compression looks for the weights among a layer's own constants.
            plan = replace(plan, exact=plan.exact | plan.widened)
        models = []
        for part in self._parts:
            functions = {name: finish(each, plan, copies) for name, each in part.functions.items()}
            models.append(model := part.assemble(functions))
            self._decorate(model)
        return models

    def score(self, agreement: Agreement) -> float:
        """The share of the tolerance that the package takes. Above 1, it should be improved."""
        scores = (
            found.drift / (1 if found.kind.is_natural else _SMALL_MODELS_ALLOWANCE)
            if self._is_strict and not found.is_emulated
            else found.excess
            for found in agreement.differences
        )
        return max(scores, default=0) / agreement.tolerance

    def keep_unfit_weights(self) -> bool:
        """Puts in fp32 the layers whose weights fp16 cannot hold. False if all is so already."""
        before = self.plan
        unfit = (op for each in self._functions() for op in unfit_weights(each.function.block))
        self.plan = replace(before, exact=before.exact.union(unfit))
        if self.plan == before:
            self.plan = Plan(is_full=True)
        return not before.is_full

    def make_room(self, verifier: Verifier, failed: Trial) -> bool:
        """Cures the values that leave fp16's range or come near it. False if there are none.

        They are measured in a copy that is all fp32.
        """
        if failed in self._surveyed:
            return False
        most = max(verifier.trials[0].cost * _SURVEYED_COST, _QUICK_SURVEY)
        trials = [each for each in verifier.trials if each.cost <= most or each is failed]
        fresh = without_emulation([each for each in trials if each not in self._surveyed])
        self._surveyed.update(trials)
        copies: dict[Operand, Operand] = {}
        full, gauge = self._build(Plan(is_full=True), copies), Gauge()
        verifier.survey(full, fresh, gauge)
        self._record(gauge, copies)
        self._gauge.faint.update(value for value, copy in copies.items() if copy in gauge.faint)
        return self._cure_ranges(allows_neural_engine(full))

    def make_room_in(
        self, saved: Sequence[Model], gauge: Gauge, verifier: Verifier, trial: Trial
    ) -> bool:
        """Like `make_room` and far quicker, from a trial on which nothing overflowed.

        `saved` are the latest `models`, as they were read back, and `gauge` watched that trial.
        """
        if trial in self._surveyed or self.plan.shifts:
            return False
        if trial.is_emulated or not gauge.sees_all:
            verifier.survey(saved, without_emulation([trial]), gauge := Gauge())
        twins: dict[Operand, Operand] = {}
        for model, other in zip(self._latest, saved, strict=True):
            for name, function in model.programs().items():
                by_name = {x.name: x for x in other.programs()[name].variables()}
                twins |= {x: by_name.get(x.name, x) for x in function.variables()}
        self._record(gauge, {value: twins.get(x, x) for value, x in self._copies.items()})
        return self._cure_ranges(allows_neural_engine(saved))

    def _record(self, gauge: Gauge, copies: Mapping[Operand, Operand]) -> None:
        """Takes the peak of each lowered value from its copy."""
        peaks = self._gauge.peaks
        for value, copy in copies.items():
            peaks[value] = max(peaks.get(value, 0), gauge.peaks.get(copy, 0))

    def _cure_ranges(self, has_cliffs: bool) -> bool:
        before, peaks = self.plan, self._gauge.peaks
        for twins in self._rungs:
            for values in zip(*twins, strict=True):
                peaks.update(dict.fromkeys(values, max(peaks.get(x, 0) for x in values)))
        passing: dict[tuple[str, str], tuple[int, float]] = {}
        for name, each in (item for part in self._parts for item in part.functions.items()):
            function = each.function
            if self._is_strict:
                exact = self.plan.exact | feeding_steep_ops(function.block, peaks)
                self.plan = replace(self.plan, exact=exact)
            passed = dict(self.plan.passed)
            for given in function.inputs:
                if (name, given.name) in passing:
                    passed[given], peaks[given] = passing[name, given.name]
            plan = with_room(
                self.plan,
                function.block,
                self._gauge,
                has_cliffs=has_cliffs,
                may_widen=self.may_widen,
                # A shift leaves only so much room, and a small model can afford all of fp32's.
                may_shift=not self._is_strict,
            )
            shifted = {x: shift for op, shift in plan.shifts.items() for x in op.outputs}
            for x, feature in zip(function.block.outputs, function.interface.outputs, strict=True):
                if x in shifted and (name, feature.name) in self._passed_on:
                    passed[x] = shifted[x]
                    passing[name, feature.name] = shifted[x], peaks[x]
            self.plan = replace(plan, passed=passed)
        return self.plan != before

    def expand_activations(self, verifier: Verifier, harmed: Trial) -> bool:
        """Writes out those that are coarse on the Neural Engine. False if there are none left.

        In a small model, where it is quick to find, only those that do the harm.
        """
        plan = self.plan
        top_level = (op for each in self._functions() for op in each.function.block.operations)
        coarse = [op for op in top_level if op.type in COARSE_OPS and op not in plan.expanded]

        def expand(calls: Calls) -> Plan:
            chosen = set(calls)
            expanded = plan.expanded.union(op for op in coarse if op.origin in chosen)
            return replace(plan, expanded=expanded)

        def suffices(calls: Calls) -> bool:
            agreement = self._outcome(expand(calls), verifier, harmed)
            goal = verifier.tolerance * verifier.noticeable * harmed.kind.allowance
            return max(found.drift for found in agreement.differences) <= goal

        calls = list(dict.fromkeys(op.origin for op in coarse))
        if self._is_strict and not plan.expanded and len(calls) > 1 and suffices(calls):
            calls = _search(calls, suffices, _runs(harmed), self._shares)
        self.plan = expand(calls)
        return bool(coarse)

    def stop_drift(self, verifier: Verifier, failed: Trial) -> None:
        """Widens as few calls as make `failed` pass, and failing that, everything."""

        outcome = partial(self._outcome, verifier=verifier, trial=failed)
        self._searches += 1
        for calls, widen in self._remedies():
            if (best := self.score(outcome(widen(calls)))) <= _LARGE_MODELS_MARGIN:
                goal = max(_MARGIN if self.is_small else _LARGE_MODELS_MARGIN, (3 * best + 1) / 4)

                def suffices(some: Calls, widen: Callable = widen, goal: float = goal) -> bool:
                    return self.score(outcome(widen(some))) <= goal

                is_last = self._searches > _MOST_SEARCHES
                if (
                    cured := widen(
                        calls if is_last else _search(calls, suffices, _runs(failed), self._shares)
                    )
                ) != self.plan:
                    self.plan = cured
                    return
        full = outcome(Plan(is_full=True))
        if self._is_strict and full.matches and self.score(full) > 1:
            # Not even fp32 meets the stricter aim, so precision is not the cause.
            self._is_strict = False
        else:
            self.plan = Plan(is_full=True)

    def kept_in_float32(self) -> list[str]:
        """The calls among the layers that need fp32, beyond those that always do."""
        if self.plan.is_full:
            return ["everything"]
        read = {x for op in self._ops if self.plan.is_wide(op) for x in op.operands()}
        before_wide = {op for op in self.plan.shifts if not read.isdisjoint(op.outputs)}
        kept = (
            op.origin
            for op in self._ops
            if (self.plan.is_wide(op) and op not in self._routine and _computes(op))
            or (op in self.plan.shifts and op in before_wide and weights_of(op))
        )
        return list(dict.fromkeys(_described(origin) for origin in kept if origin.call))

    def _outcome(self, plan: Plan, verifier: Verifier, trial: Trial) -> Agreement:
        ((_, agreement),) = verifier.each(self._build(plan), [trial])
        return agreement

    def _functions(self) -> Iterator[Lowered]:
        return (each for part in self._parts for each in part.functions.values())

    @cached_property
    def _passed_on(self) -> set[tuple[str, str]]:
        """By function, the outputs that only later parts read, of a model that must be all fp16."""
        found: set[tuple[str, str]] = set()
        for earlier, later in itertools.combinations(() if self.may_widen else self._parts, 2):
            for name in earlier.functions.keys() & later.functions.keys():
                taken = {x.name for x in later.functions[name].function.inputs}
                given = earlier.functions[name].function.interface.outputs
                found.update((name, each.name) for each in given if each.name in taken)
        return found

    @cached_property
    def _shares(self) -> dict[Origin, float]:
        work = Counter[Origin]()
        for op in self._ops:
            work[op.origin] += arithmetic(op)
        total = work.total() or 1
        return {origin: count / total for origin, count in work.items()}

    @cached_property
    def _rungs(self) -> list[list[list[Operand]]]:
        """The values of functions that do the same at other sizes. Any may get another's inputs."""
        groups: dict[tuple, list[list[Operand]]] = {}
        for function in (x.function for x in self._functions()):
            ops = list(function.block.walk())
            form = tuple((op.type, op.origin.module, len(op.outputs)) for op in ops)
            groups.setdefault(form, []).append([x for op in ops for x in op.outputs])
        return [twins for twins in groups.values() if len(twins) > 1]

    @cached_property
    def _ops(self) -> list[Operation]:
        return [op for each in self._functions() for op in each.function.block.walk()]

    def _remedies(self) -> Iterator[tuple[Calls, Callable[[Calls], Plan]]]:
        """From the cheapest: fp32 between the layers, in them, and in their weights too."""
        plan = self.plan
        narrow = [op for op in self._ops if not plan.is_wide(op)]
        light = [op for op in narrow if not weights_of(op)]
        rounded = [op for op in self._ops if op not in plan.exact]
        for ops, field in ((light, "widened"), (narrow, "widened"), (rounded, "exact")):

            def widen(calls: Calls, ops: list[Operation] = ops, field: str = field) -> Plan:
                chosen = set(calls)
                wide = getattr(plan, field).union(op for op in ops if op.origin in chosen)
                return replace(plan, **{field: wide})

            if ops:
                yield list(dict.fromkeys(op.origin for op in ops)), widen


def _described(origin: Origin) -> str:
    places = origin.module and f"in {origin.module}", origin.source and f"({origin.source})"
    return " ".join(filter(None, (origin.call, *places)))


def _computes(op: Operation) -> bool:
    is_float = any(getattr(x.type, "dtype", None) and x.tensor.dtype.is_float for x in op.outputs)
    return is_float and op.type != "cast" and (op.type not in MOVES or bool(weights_of(op)))


def _runs(trial: Trial) -> int:
    return min(max(_SEARCH_WORK // trial.cost, _FEWEST_RUNS), _MOST_RUNS)


def _search(calls: Calls, suffices: Test, runs: int, shares: Mapping[Origin, float]) -> Calls:
    """`shares` is each call's share of the arithmetic."""
    # One stretch first, since each change of precision may be a change of processor too.
    steps = min(runs // 2, len(calls).bit_length())
    for _ in ("end", "start"):
        calls = _shortest_start(calls, suffices, steps)[::-1]
    calls = _thinned(calls, suffices, runs - 2 * steps)
    heavy = sorted(calls, key=lambda call: -shares[call])
    for call in heavy[:_FEWEST_RUNS]:
        is_costly = sum(shares[each] for each in calls) > _COSTLY and shares[call] > _COSTLY / 8
        if is_costly and (fewer := [x for x in calls if x is not call]) and suffices(fewer):
            calls = fewer
    return calls


def _shortest_start(calls: Calls, suffices: Test, steps: int) -> Calls:
    low, high = 1, len(calls)
    for _ in range(steps):
        if low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if suffices(calls[:middle]) else (middle + 1, high)
    return calls[:high]


def _thinned(calls: Calls, suffices: Test, runs: int) -> Calls:
    """By halving: a stretch of calls goes back to fp16 if the outputs allow it."""
    stretches = deque(_halves(calls))
    for _ in range(runs):
        if not stretches:
            break
        stretch = stretches.popleft()
        dropped = set(stretch)
        if (fewer := [call for call in calls if call not in dropped]) and suffices(fewer):
            calls = fewer
        else:
            stretches.extend(_halves(stretch))
    return calls


def _halves(calls: Calls) -> list[Calls]:
    middle = len(calls) // 2
    return [calls[:middle], calls[middle:]] if middle else []
