"""`precision="auto"`: finds the few calls that must stay in fp32 for the package to match."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from pippin.lowering.passes.flow import HALF
from pippin.package.constant import Constant
from pippin.package.program import Model, Operation, Origin
from pippin.runtime import from_model
from pippin.verification.agreement import HALF_TOLERANCE
from pippin.verification.reference import Reference

# Room for inputs that the samples do not show.
_LARGEST_SAFE = float(HALF.max) / 2
_SMALLEST_SAFE = float(HALF.smallest_normal)
_SEARCH_TOLERANCE = HALF_TOLERANCE / 2
_MOST_TRIALS = 48

Build = Callable[[Collection[Origin] | None], Model]
"""Makes the model with these calls in fp32; with None, all of it."""


def calls_to_keep(build: Build, reference: Reference) -> set[Origin] | None:
    """None if nothing less than fp32 throughout will do."""
    full = build(None)
    out_of_range = _out_of_range(full, reference)

    def suffices(calls: Collection[Origin], tolerance: float = _SEARCH_TOLERANCE) -> bool:
        package = from_model(build(calls), ops=reference.ops)
        return reference.judge(package, tolerance, stop_early=True).matches

    if out_of_range and suffices(out_of_range, HALF_TOLERANCE):
        return out_of_range
    everything = list(dict.fromkeys(op.origin for op in _operations(full)))
    if not suffices(everything, HALF_TOLERANCE):
        return None

    # What drifts is found by halving: a run of calls goes to fp16 if the outputs allow it.
    kept = set(everything)
    runs = deque(_halves([call for call in everything if call not in out_of_range]))
    for _ in range(_MOST_TRIALS):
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


def _out_of_range(full: Model, reference: Reference) -> set[Origin]:
    """The calls that make or use a value too large or too small for fp16."""
    unfit: set[Any] = set()

    def observe(operation: Operation, values: tuple[Any, ...]) -> None:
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
    return {
        op.origin for op in _operations(full) if not unfit.isdisjoint((*op.outputs, *op.operands()))
    }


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
