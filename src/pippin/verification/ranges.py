"""Measures how much of float16's range each value takes, and cures those that take too much."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pippin.lowering.bounds import AVERAGING, SELECTING
from pippin.lowering.passes.masks import masking_operations
from pippin.lowering.passes.plan import LARGEST_HALF, SMALLEST_HALF, Plan, weights_of
from pippin.lowering.passes.scaling import can_shift
from pippin.package.flow import MOVES, Flow
from pippin.package.program import Block, Model, Operand, Operation, Variable
from pippin.package.types import DType
from pippin.runtime import Observer
from pippin.verification.agreement import Kind

# A shifted layer gets this much more room than a value must have.
_EXTRA_ROOM = 4
# Past this shift, an ordinary value beside the largest would underflow.
_LARGEST_SHIFT = 10
# A layer that gives this share of a residual stream's peak may give all of it on another input.
_LARGE_SHARE = 1 / 16
_STEEP = ("sigmoid", "tanh", "erf", "softmax", "sin", "cos", "sigmoid_hard")
# From here up, float16's steps are an eighth or more.
_COARSE = 128
_NEVER_GROW = {
    *SELECTING, *AVERAGING, "relu", "gelu", "silu", "sigmoid", "tanh", "softmax", "layer_norm",
    "scaled_dot_product_attention", "read_state",
}  # fmt: skip


class Gauge:
    """Records the largest magnitude of each value, times the room that its sample must leave."""

    def __init__(self, watched: Container[Operation] | None = None) -> None:
        self._watched = watched
        self.peaks: dict[Operand, float] = {}
        self.faint: set[Operand] = set()
        """Those that were, on some natural sample, too small for float16 throughout."""

    @staticmethod
    def of_growth(models: Sequence[Model]) -> "Gauge":
        """Watches only the float16 ops that can give more than they take. Masks are left out."""
        watched: set[Operation] = set()
        for function in (function for model in models for function in model.functions.values()):
            flow = Flow(function.block)
            masking = masking_operations(flow)
            watched.update(
                op
                for op in flow.ops
                if op.type not in _NEVER_GROW and op not in masking and _gives_half(op)
            )
        return Gauge(watched)

    @property
    def is_crowded(self) -> bool:
        return max(self.peaks.values(), default=0) > LARGEST_HALF

    def observer(self, kind: Kind) -> Observer:
        def observe(operation: Operation, values: tuple[Any, ...]) -> None:
            if self._watched is None or operation in self._watched:
                for output, value in zip(operation.outputs, values, strict=False):
                    if isinstance(value, Tensor) and value.is_floating_point():
                        self._record(output, value, kind)

        return observe

    def _record(self, output: Variable, value: Tensor, kind: Kind) -> None:
        peak = _peak(value, counts_infinity=self._watched is not None)
        self.peaks[output] = max(self.peaks.get(output, 0), peak * kind.room)
        if 0 < peak < SMALLEST_HALF and kind.is_natural:
            self.faint.add(output)


def with_room(
    plan: Plan, block: Block, peaks: Mapping[Operand, float], faint: Container[Operand]
) -> Plan:
    """The plan, with a shift or fp32 for each op that makes or uses a value unfit for fp16."""
    flow = Flow(block)
    masking = masking_operations(flow)
    peaks = _with_streams(flow, peaks, masking)
    widened, shifts, top_level = set(plan.widened), dict(plan.shifts), set(block.operations)
    for op in flow.ops:
        values = [x for x in (*op.operands(), *op.outputs) if isinstance(x, Variable)]
        # What a mask adds is made finite in any case.
        scores = (x for x in values if op not in masking or flow.producer(x) not in masking)
        peak = max((peaks.get(x, 0) for x in scores), default=0)
        if any(x in faint for x in values):
            widened.add(op)
        elif peak > LARGEST_HALF / 2 and not plan.is_wide(op):
            shift = math.ceil(math.log2(peak * _EXTRA_ROOM / LARGEST_HALF))
            if can_shift(op) and op in top_level and shift <= _LARGEST_SHIFT:
                shifts[op] = max(shift, shifts.get(op, 0))
            else:
                widened.add(op)
    # Large scores stay so until their softmax.
    scoring = flow.descendants((widened & masking) - plan.widened, masking.__contains__)
    return replace(plan, widened=frozenset(widened | (scoring & masking)), shifts=shifts)


def feeding_steep_ops(block: Block, peaks: Mapping[Operand, float]) -> set[Operation]:
    """All that leads to a large operand of an op whose result turns on its last digits.

    Few elements are near where such an op is steep, so that samples rarely show the error.
    """
    flow = Flow(block)
    masking = masking_operations(flow)

    def largest_operand(op: Operation) -> float:
        before_masks = flow.ancestors([op], masking.__contains__) if op in masking else {op}
        operands = (x for each in before_masks & {op, *masking} for x in each.operands())
        return max(
            (peaks.get(x, 0) for x in operands if flow.producer(x) not in masking), default=0
        )

    return flow.ancestors(
        op for op in flow.ops if op.type in _STEEP and largest_operand(op) > _COARSE
    )


def unfit_weights(block: Block) -> set[Operation]:
    """The ops with a weight or bias that float16 cannot hold. It reads them all."""
    return {
        op
        for op in block.walk()
        if weights_of(op)
        for constant in op.operands()
        if not isinstance(constant, Variable) and constant.dtype is DType.FP32
        if any(_peak(torch.tensor(chunk)) > LARGEST_HALF for chunk in constant.chunks())
    }


def _with_streams(
    flow: Flow, peaks: Mapping[Operand, float], masking: Container[Operation]
) -> dict[Operand, float]:
    """Treats each residual stream as one value: which layer makes it large depends on the input."""

    def is_link(op: Operation) -> bool:
        is_sum = op.type == "add" and all(isinstance(x, Variable) for x in op.operands())
        return op not in masking and (is_sum or op.type in (*MOVES, "clip", "cast"))

    raised, seen = dict(peaks), set[Operation]()
    for last in reversed(flow.ops):
        if last.type != "add" or last in seen or not is_link(last):
            continue
        stream = flow.ancestors([last], is_link)
        seen |= stream
        values = [x for op in stream for x in op.outputs if x in peaks]
        top = max((peaks[x] for x in values), default=0)
        raised.update({x: max(top, raised[x]) for x in values if peaks[x] >= top * _LARGE_SHARE})
    return raised


def _gives_half(op: Operation) -> bool:
    return any(getattr(output.type, "dtype", None) is DType.FP16 for output in op.outputs)


def _peak(tensor: Tensor, counts_infinity: bool = False) -> float:
    """The largest finite magnitude, or with `counts_infinity` inf if any is not finite."""
    if not tensor.numel():
        return 0.0
    low, high = (extreme.item() for extreme in tensor.aminmax())
    if math.isfinite(high - low):
        return max(-low, high)
    return math.inf if counts_infinity else tensor.abs().nan_to_num(0, 0).max().item()
