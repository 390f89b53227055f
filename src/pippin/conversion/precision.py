"""`precision="auto"`: finds the few calls that must stay in fp32 for the package to match."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch

from pippin.lowering.passes.flow import HALF
from pippin.package.constant import Constant
from pippin.package.program import Model, Operation, Origin
from pippin.runtime import from_model
from pippin.verification.agreement import HALF_TOLERANCE, Agreement
from pippin.verification.reference import Reference

# Room for inputs that the samples do not show.
_LARGEST_SAFE = float(HALF.max) / 2
_SMALLEST_SAFE = float(HALF.smallest_normal)
_SEARCH_TOLERANCE = HALF_TOLERANCE / 2
_FEWEST_TRIALS, _MOST_TRIALS = 10, 64
# The search may compute about this many values, which takes some seconds.
_SEARCH_WORK = 1 << 30

Build = Callable[[Collection[Origin] | None], Model]
"""Makes the model with these calls in fp32; with None, all of it."""
Test = Callable[[Collection[Origin]], bool]


def calls_to_keep(build: Build, reference: Reference, failed: Agreement) -> set[Origin] | None:
    """None if nothing less than fp32 throughout will do. `failed` is how fp16 fared."""
    full = build(None)
    out_of_range, work = _survey(full, reference)

    def suffices(judge: Reference, tolerance: float, calls: Collection[Origin]) -> bool:
        package = from_model(build({*out_of_range, *calls}), ops=reference.ops)
        return judge.judge(package, tolerance, stop_early=True).matches

    if out_of_range and suffices(reference, HALF_TOLERANCE, ()):
        return out_of_range
    everything = dict.fromkeys(op.origin for op in _operations(full))
    others = [call for call in everything if call not in out_of_range]
    trials = min(max(_SEARCH_WORK // max(work, 1), _FEWEST_TRIALS), _MOST_TRIALS)
    has_state = any(function.interface.states for function in full.functions.values())
    # What mends one small call mostly mends them all, and is far quicker to find.
    judges = [reference]
    if len(reference.trials) > 1 and not has_state:
        judges.insert(0, reference.of_smallest_failure(failed))
    for judge in judges:
        kept = _search(others, partial(suffices, judge, _SEARCH_TOLERANCE), trials)
        if suffices(reference, HALF_TOLERANCE, kept):
            return out_of_range | kept
    return None


def _search(calls: list[Origin], suffices: Test, trials: int) -> set[Origin]:
    # One stretch first, since each change of precision may be a change of processor too.
    steps = min(trials // 2, len(calls).bit_length())
    for _ in ("end", "start"):
        calls = _shortest_start(calls, suffices, steps)[::-1]
    return _thinned(calls, suffices, trials - 2 * steps)


def _shortest_start(calls: list[Origin], suffices: Test, steps: int) -> list[Origin]:
    low, high = 0, len(calls)
    for _ in range(steps):
        if low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if suffices(calls[:middle]) else (middle + 1, high)
    return calls[:high]


def _thinned(calls: list[Origin], suffices: Test, trials: int) -> set[Origin]:
    """By halving: a run of calls goes to fp16 if the outputs allow it."""
    kept, runs = set(calls), deque(_halves(calls))
    for _ in range(trials):
        if not runs:
            break
        run = runs.popleft()
        if suffices(fewer := kept.difference(run)):
            kept = fewer
        else:
            runs.extend(_halves(run))
    return kept


def _halves(calls: list[Origin]) -> list[list[Origin]]:
    middle = len(calls) // 2
    return [calls[:middle], calls[middle:]] if middle else []


def _operations(model: Model) -> Iterator[Operation]:
    for function in model.functions.values():
        yield from function.block.walk()


def _survey(full: Model, reference: Reference) -> tuple[set[Origin], int]:
    """The calls that make or use a value unfit for fp16, and how many values a trial handles."""
    unfit: set[Any] = set()
    work = 0

    def observe(operation: Operation, values: tuple[Any, ...]) -> None:
        nonlocal work
        work += sum(value.numel() for value in values if isinstance(value, torch.Tensor))
        pairs = zip(operation.outputs, values, strict=False)
        unfit.update(variable for variable, value in pairs if _is_unfit(value))

    reference.observe(from_model(full, ops=reference.ops), observe)
    given = {
        name
        for call, _ in reference.trials
        for name, value in call.inputs().items()
        if _is_unfit(value)
    }
    for function in full.functions.values():
        unfit.update(argument for argument in function.inputs if argument.name in given)
    constants = {
        item for op in _operations(full) for item in op.operands() if isinstance(item, Constant)
    }
    unfit.update(
        constant
        for constant in constants
        if constant.dtype.is_float and _peak(torch.as_tensor(constant.array())) > _LARGEST_SAFE
    )
    touching = (op for op in _operations(full) if unfit & {*op.outputs, *op.operands()})
    return {op.origin for op in touching}, work + sum(constant.size for constant in constants)


def _is_unfit(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    peak = _peak(value)
    return peak > _LARGEST_SAFE or 0 < peak < _SMALLEST_SAFE


def _peak(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    if not tensor.numel():
        return 0.0
    peak = max(abs(extreme.item()) for extreme in tensor.aminmax())
    return peak if math.isfinite(peak) else tensor.abs().nan_to_num(0, 0).max().item()
