"""Makes one graph of all the ways through a model whose Python tests sizes from the data.

A way that raises becomes an assertion. One that computes what the usual way would there, as an
early return of nothing does, is left out. Any other is kept, as a branch.
"""

import traceback
from collections.abc import Callable
from dataclasses import replace

import sympy

from pippin.capture.nodes import SYMBOLIC
from pippin.capture.origins import refusal_at
from pippin.capture.trace.assumptions import Guard
from pippin.capture.trace.comparison import are_equivalent
from pippin.capture.trace.forks import DATA_DEPENDENT, Fork, Way
from pippin.capture.trace.merging import Unmergeable, with_branch
from pippin.capture.trace.result import Trace, TraceError
from pippin.errors import Refused

_MOST_WAYS = 40
_CURE = (
    "Treat all sizes alike, with masks; or, if it always goes one way, say so with torch._check."
)

Outcome = Trace | TraceError


class Ways:
    def __init__(self, trace_way: Callable[[Way], Trace]) -> None:
        self._trace_way, self._count = trace_way, 0

    def joined(self) -> Trace:
        outcome = self._explore(Way())
        if isinstance(outcome, TraceError):
            raise outcome
        return outcome

    def _explore(self, way: Way) -> Outcome:
        """The graph for all the ways that begin as this one does."""
        self._count += 1
        outcome: Outcome
        try:
            outcome = self._trace_way(way)
        except TraceError as failed:
            if failed.is_from_tracing or failed.obstacles:
                raise
            outcome = failed
        forks = outcome.forks
        for at in reversed(range(len(way.answers), len(forks))):
            if forks[at].is_of_earlier_call and isinstance(outcome, Trace):
                continue
            if self._count >= _MOST_WAYS:
                raise _refused(forks[at], f"there are over {_MOST_WAYS} ways through such tests")
            other = way._replace(answers=(*(fork.is_typical for fork in forks[:at]), False))
            outcome = self._join(outcome, forks[at], other)
        return outcome

    def _join(self, usual: Outcome, fork: Fork, way: Way) -> Outcome:
        other, opposite = self._explore(way), fork._replace(condition=~fork.condition)
        if isinstance(other, TraceError):
            return usual if isinstance(usual, TraceError) else _asserting(usual, fork, other)
        if isinstance(usual, TraceError):
            if way.pins and not opposite.pins.keys() <= _items(other):
                # A tensor that was taken to have some size would fail, where it should give NaN.
                unpinned = self._explore(way._replace(pins=False))
                other = unpinned if isinstance(unpinned, Trace) else other
            return _asserting(other, opposite, usual)
        if _python_effects(usual) != _python_effects(other):
            raise _refused(fork, "its ways change Python objects differently")
        if not _stands_for(usual, other, opposite):
            if way.pins and opposite.pins:
                # A branch shares the calls before it, whose sizes must then have their names.
                other = self._explore(way._replace(pins=False))
            try:
                if isinstance(other, TraceError):
                    raise Unmergeable("one of its ways cannot be traced")
                usual = with_branch(usual, other, fork)
            except Unmergeable as why:
                raise _refused(fork, str(why)) from None
        guards = list(dict.fromkeys([*usual.guards, *other.guards]))
        return replace(usual, guards=guards, read=usual.read | other.read)


def _stands_for(usual: Trace, other: Trace, opposite: Fork) -> bool:
    """Whether the usual way's graph is also right where the other way is taken."""
    pins, env = opposite.pins, usual.shape_env
    is_narrowed = any(
        env.replace(symbol) != other.shape_env.replace(symbol) and env.replace(symbol) != symbol
        for symbol in opposite.condition.free_symbols
    ) or any(value not in env.var_to_range[symbol] for symbol, value in pins.items())
    fails = any(guard.condition.xreplace(pins) == sympy.false for guard in usual.assertions)
    return not is_narrowed and not fails and are_equivalent(usual, other, pins)


def _asserting(trace: Trace, fork: Fork, failed: TraceError) -> Trace:
    """The trace, with the assertion that the way which raises is not taken."""
    if not failed.is_deliberate:
        why = traceback.format_exception_only(failed.cause)[0].strip().partition("\n")[0]
        raise _refused(fork, f"one of its ways cannot be traced ({why})")
    if fork.is_of_earlier_call:
        return trace
    return replace(trace, assertions=[*trace.assertions, Guard(fork.condition, fork.place, True)])


def _items(trace: Trace) -> set[sympy.Symbol]:
    """The symbols that stand for a tensor's value, and not for its size."""
    reads = (x for x in trace.module.graph.nodes if isinstance(x.meta.get("val"), SYMBOLIC))
    return {symbol for node in reads for symbol in node.meta.get("unbacked_bindings") or ()}


def _python_effects(trace: Trace) -> list[tuple[str, object]]:
    return [(change.path, change.outline()) for change in trace.changes]


def _refused(fork: Fork, why: str) -> TraceError:
    reason = f"this tests a size that comes from the data, and {why}"
    refusal = refusal_at(fork.place, DATA_DEPENDENT, reason, _CURE, "data-dependent")
    return TraceError(Refused([refusal]), [])
