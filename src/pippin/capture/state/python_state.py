"""Refuses a model whose calls change Python objects in a way that later calls depend on."""

import functools
from collections import Counter
from typing import Any, NoReturn

import torch

from pippin.capture.origins import origin_of
from pippin.capture.state.buffers import AS_BUFFER
from pippin.capture.state.objects import GENERATORS
from pippin.capture.state.places import Change, Items
from pippin.capture.trace.comparison import are_equivalent
from pippin.capture.trace.failures import summary
from pippin.capture.trace.tracer import Trace, Tracer
from pippin.errors import Refusal, Refused

_MANY_CALLS = 1024
_AS_INPUT = "Draw random numbers outside the model, and pass them as an input."


def require_no_python_state(tracer: Tracer, trace: Trace) -> None:
    """Compares the first call with the second, and with one long after."""
    if not trace.changes:
        return
    suspects, effect = trace.changes, "the next call then computes something else"
    try:
        second = tracer.trace(again=lambda _: None)
        if are_equivalent(trace, second):
            suspects, effect = _drifting(trace.changes, second.changes), "later calls depend on it"
            age = functools.partial(_age, suspects)
            if not suspects or are_equivalent(trace, tracer.trace(again=age)):
                return
    except Exception as error:  # The model's own code may raise anything.
        if suspects is trace.changes:
            effect = f"the next call then cannot be traced ({summary(error)})"
    paths = list(dict.fromkeys(each.path for each in suspects))[:4]
    reason = f"a call changes this in Python, and {effect}"
    source = origin_of(trace.outputs[0]).source if trace.outputs else ""
    owner = paths[0].rpartition(".")[0]
    module = owner if owner in tracer.objects.modules.values() else ""
    cure = _AS_INPUT if paths[0] in GENERATORS else AS_BUFFER
    raise Refused([Refusal(", ".join(paths), reason, source, module, cure)])


def _drifting(first: list[Change], second: list[Change]) -> list[Change]:
    """The numbers and lists that the second call takes further than the first did."""
    before = {(change.place, change.key): change.new for change in first}

    def drifts(change: Change) -> bool:
        where = change.place, change.key
        if where not in before:
            return isinstance(change.place, Items)
        is_number = type(change.new) in (int, float, torch.SymInt)
        return is_number and str(change.new) != str(before[where])

    return list(filter(drifts, second))


def _age(drifting: list[Change], changes: list[Change]) -> None:
    """Makes it as if many calls had been made."""
    now = {(change.place, change.key) for change in changes}
    growth: Counter[Any] = Counter()
    for change in drifting:
        if (change.place, change.key) in now:
            change.place.put(change.key, _AnyNumber())
        else:
            growth[change.place] += 1
    for place, count in growth.items():
        place.container.extend(list(place.container)[-count:] * _MANY_CALLS)


class _AnyNumber:
    """It can be counted on from and printed. Any other use fails."""

    def _stay(self, _: object) -> "_AnyNumber":
        return self

    def _fail(self, *_: object) -> NoReturn:
        raise TypeError("its value is not known")

    def __format__(self, _: str) -> str:
        return "(a number)"

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _stay
    __truediv__ = __rtruediv__ = __mod__ = _stay
    __bool__ = __eq__ = _fail
