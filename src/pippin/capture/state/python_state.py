"""Refuses a model whose calls change Python objects in a way that later calls depend on."""

import functools
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import torch

from pippin.capture import nesting
from pippin.capture.nodes import is_draw
from pippin.capture.origins import origin_of, refusal_at
from pippin.capture.state.buffers import AS_BUFFER
from pippin.capture.state.objects import GENERATORS
from pippin.capture.state.places import ByValue, Change, Items, Place
from pippin.capture.state.unchanged import unchanged
from pippin.capture.trace.comparison import are_equivalent, is_close
from pippin.capture.trace.result import Trace, TraceError
from pippin.capture.trace.tracer import Tracer
from pippin.errors import Refused, summary
from pippin.package.program import Origin
from pippin.quiet import quietly
from pippin.sources.mapping import InFloat32

_MANY_CALLS = 1024
_AS_INPUT = "Draw the numbers with torch, as by torch.rand, or pass them as an input."


def require_no_python_state(tracer: Tracer, trace: Trace) -> None:
    """Refuses a model whose second call, or one long after, traces otherwise than its first."""
    if not trace.changes:
        return
    suspects, effect = trace.changes, "the next call then computes something else"
    try:
        first: list[Change] = []
        second = tracer.trace(again=first.extend)
        if _remembers_sizes(tracer, trace):
            effect = "a call at other sizes then computes something else"
        elif are_equivalent(trace, second):
            suspects, effect = _drifting(first, second.changes), "later calls depend on it"
            age = functools.partial(_age, suspects)
            # What is known only by its value, such as an array, cannot be aged.
            can_age = not any(isinstance(change.place, ByValue) for change in suspects)
            if not suspects or (can_age and are_equivalent(trace, tracer.trace(again=age))):
                return
    except TraceError as failed:
        if suspects is trace.changes:
            effect = f"the next call then cannot be traced ({summary(failed.cause)})"
    paths = list(dict.fromkeys(each.path for each in suspects))[:4]
    reason = f"a call changes this in Python, and {effect}"
    place = origin_of(trace.outputs[0]) if trace.outputs else Origin()
    owner = paths[0].rpartition(".")[0]
    module = owner if owner in tracer.objects.modules.values() else ""
    cure = _AS_INPUT if paths[0] in GENERATORS else AS_BUFFER
    place = replace(place, module=module)
    raise Refused([refusal_at(place, ", ".join(paths), reason, cure, "python-state")])


def _remembers_sizes(tracer: Tracer, trace: Trace) -> bool:
    """Whether what a real call gives depends on the sizes of the call before it."""
    source, nodes = tracer.source, trace.module.graph.nodes
    if not source.dims.flexible or trace.updates or any(map(is_draw, nodes)):
        return False
    usual = {name: dim.example for name, dim in source.dims.flexible.items()}
    others = {name: dim.next_to(dim.example) for name, dim in source.dims.flexible.items()}

    def last_result(*all_sizes: Mapping[str, int]) -> list[torch.Tensor]:
        with quietly(), unchanged(source.owner), torch.no_grad(), InFloat32():
            results = [
                source.function(*args, **kwargs) for args, kwargs in map(source.at, all_sizes)
            ]
            return [x.clone() for x in nesting.leaves(results[-1]) if torch.is_tensor(x)]

    for first, second in ((usual, others), (others, usual)):
        with suppress(Exception):  # Where PyTorch fails, a package is not wrong.
            if not all(map(is_close, last_result(first, second), last_result(second))):
                return True
    return False


def _drifting(first: list[Change], second: list[Change]) -> list[Change]:
    """What the second call leaves otherwise than the first did, tensors and generators aside."""
    before = {(change.place, change.path): change.outline() for change in first}

    def drifts(change: Change) -> bool:
        where = change.place, change.path
        return where not in before or change.outline() != before[where]

    return [change for change in second if change.path not in GENERATORS and drifts(change)]


def _age(drifting: list[Change], changes: list[Change]) -> None:
    """Makes it as if many calls had been made: values are unknown, and containers far longer."""
    now = {(change.place, change.key) for change in changes}
    growth: Counter[Place] = Counter()
    for change in drifting:
        if (change.place, change.key) in now or not change.is_addition():
            change.place.put(change.key, _AnyNumber())
        else:
            growth[change.place] += 1
    for place, count in growth.items():
        if isinstance(place, Items):
            place.container.extend(list(place.container)[-count:] * _MANY_CALLS)
        else:
            for index in range(_MANY_CALLS):
                place.put(f"entry {index}", _AnyNumber())


class _AnyNumber:
    """An unknown value. It can be counted on from and printed, and any other use fails."""

    def _stay(self, _: object) -> "_AnyNumber":
        return self

    def _fail(self, *_: object) -> NoReturn:
        raise TypeError("its value is not known")

    def __format__(self, _: str) -> str:
        return "(a number)"

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _stay
    __truediv__ = __rtruediv__ = __mod__ = _stay
    __bool__ = __eq__ = _fail
