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
from pippin.lowering.passes.scaling import shifted_parameters
from pippin.package.flow import MOVES, Flow
from pippin.package.metadata import Loading
from pippin.package.program import Block, Model, Operand, Operation, Variable
from pippin.package.types import DType
from pippin.runtime import Observer
from pippin.runtime.neural_engine import largest_result
from pippin.verification.agreement import Kind

# A shifted layer gets this much more room than a value must have.
_EXTRA_ROOM = 2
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

    def __init__(self, watched: Mapping[Operation, float] = {}, sees_all: bool = True) -> None:
        """`watched` gives the share of float16's range that each op's results may take.

        With `sees_all` the other ops are measured too, where nothing is emulated.
        """
        self._watched, self.sees_all = watched, sees_all
        self._fullest = 0.0
        self._cached: set[Operand] = set()
        self.peaks: dict[Operand, float] = {}
        self.faint: set[Operand] = set()
        """Those that were, on some natural sample, too small for float16 throughout."""

    @staticmethod
    def of_growth(models: Sequence[Model], sees_all: bool) -> "Gauge":
        """Watches only the float16 ops that can give more than they take. Masks are left out."""
        shares = _shares(models).items()
        watched = {op: share for op, share in shares if op.type not in _NEVER_GROW or share < 1}
        return Gauge(watched, sees_all)

    @property
    def is_crowded(self) -> bool:
        return self._fullest > LARGEST_HALF

    @property
    def has_overflowed(self) -> bool:
        return self._fullest == math.inf

    def clear(self) -> None:
        self._fullest = 0.0
        self.peaks.clear()

    def observer(self, kind: Kind, is_emulated: bool = False) -> Observer:
        sees_all = self.sees_all and not is_emulated

        def observe(operation: Operation, values: tuple[Any, ...]) -> None:
            # A cache is large, and what it holds was measured on its way in.
            source = operation.inputs.get("x", (None,))[0] if operation.type in MOVES else None
            if operation.type == "read_state" or source in self._cached:
                self._cached.update(operation.outputs)
            elif (share := self._watched.get(operation, 0)) or sees_all:
                for output, value in zip(operation.outputs, values, strict=False):
                    if isinstance(value, Tensor) and value.is_floating_point():
                        self._record(output, value, kind, share)

        return observe

    def _record(self, output: Variable, value: Tensor, kind: Kind, share: float) -> None:
        peak = _peak(value, counts_infinity=bool(share))
        self.peaks[output] = max(self.peaks.get(output, 0), peak * kind.room)
        if share:
            self._fullest = max(self._fullest, peak * kind.room / share)
        if 0 < peak < SMALLEST_HALF and kind.is_natural:
            self.faint.add(output)


class PeakRecorder:
    """An observer that records the largest magnitude of each float16 op. Masks are left out."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.limits = {op: share * LARGEST_HALF for op, share in _shares(models).items()}
        self.peaks: dict[Operation, float] = {}

    def __call__(self, operation: Operation, values: tuple[Any, ...]) -> None:
        # A cache is large, and what it holds was measured on its way in.
        if operation in self.limits and operation.type not in ("read_state", "slice_update"):
            found = (_peak(x, counts_infinity=True) for x in values if x.is_floating_point())
            self.peaks[operation] = max(self.peaks.get(operation, 0), *found, 0)

    def beside(self, other: Observer) -> Observer:
        def observe(operation: Operation, values: tuple[Any, ...]) -> None:
            self(operation, values)
            other(operation, values)

        return observe


def _shares(models: Sequence[Model]) -> dict[Operation, float]:
    """For each float16 op outside the masks, the share of that range which it may take."""
    shares: dict[Operation, float] = {}
    has_cliffs = allows_neural_engine(models)
    for function in (function for model in models for function in model.programs().values()):
        flow = Flow(function.block)
        masking = masking_operations(flow)
        halves = (op for op in flow.ops if _gives_half(op) and op not in masking)
        shares |= {op: _share(op, has_cliffs) for op in halves}
    return shares


def allows_neural_engine(models: Sequence[Model]) -> bool:
    """Whether the compute units that they recommend include it."""
    return any(Loading.units(model) in ("all", "cpu_and_ne") for model in models)


def with_room(
    plan: Plan, block: Block, gauge: Gauge, *, has_cliffs: bool, may_widen: bool, may_shift: bool
) -> Plan:
    """The plan, with a shift or fp32 for each op that makes or uses a value unfit for fp16.

    With `has_cliffs`, the Neural Engine's lower limits apply.
    """
    flow = Flow(block)
    masking = masking_operations(flow)
    peaks = _with_streams(flow, gauge.peaks, masking)
    large = {x for x, peak in peaks.items() if peak > LARGEST_HALF / 2}
    widened, shifts, top_level = set(), dict(plan.shifts), set(block.operations)
    # A lookup gives no more than its table holds, and to shift it would copy the table.
    lookups = {op for op in flow.ops if op.type == "gather" and weights_of(op)}
    for op in (op for op in flow.ops if not plan.is_wide(op) and op not in lookups):
        values = [x for x in (*op.operands(), *op.outputs) if isinstance(x, Variable)]
        # What a mask adds is made finite in any case.
        scores = (x for x in values if op not in masking or flow.producer(x) not in masking)
        share = _share(op, has_cliffs and op not in masking)
        peak = max((peaks.get(x, 0) / (share if x in op.outputs else 1) for x in scores), default=0)
        if not gauge.faint.isdisjoint(values):
            widened.add(op)
        elif peak > LARGEST_HALF / 2:
            shift = math.ceil(math.log2(peak * _EXTRA_ROOM / LARGEST_HALF))
            divided = (
                shifted_parameters(op)
                if may_shift and op in top_level and op not in masking
                else []
            )
            others = (x for name, xs in op.inputs.items() if name not in divided for x in xs)
            if divided and large.isdisjoint(others) and (shift <= _LARGEST_SHIFT or not may_widen):
                shifts[op] = max(shift, shifts.get(op, 0))
            else:
                widened.add(op)
    if not may_widen:
        return replace(plan, shifts=shifts)
    # Large scores stay so until their softmax.
    widened |= flow.descendants(widened & masking, masking.__contains__) & masking
    return replace(plan, widened=plan.widened | widened, shifts=shifts, large=plan.large | large)


def feeding_steep_ops(block: Block, peaks: Mapping[Operand, float]) -> set[Operation]:
    """All that leads to a large operand of an op whose result turns on its last digits.

    Few elements are near where such an op is steep, so that samples rarely show the error.
    """
    flow = Flow(block)
    masking = masking_operations(flow)

    def only_offsets(op: Operation) -> bool:
        """A mask or a constant makes a value large, and does not magnify its error."""
        is_offset = op.type in ("add", "sub") and len(flow.before(op)) == 1
        return op in masking or is_offset

    def largest_operand(op: Operation) -> float:
        sources = flow.ancestors([op], only_offsets)
        found = (
            x for each in sources if not only_offsets(each) and each is not op for x in each.outputs
        )
        return max((peaks.get(x, 0) for x in found), default=0)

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


def _share(op: Operation, has_cliffs: bool) -> float:
    return ((has_cliffs and largest_result(op)) or LARGEST_HALF) / LARGEST_HALF


def _gives_half(op: Operation) -> bool:
    return any(getattr(output.type, "dtype", None) is DType.FP16 for output in op.outputs)


def _peak(tensor: Tensor, counts_infinity: bool = False) -> float:
    """The largest finite magnitude, or with `counts_infinity` inf if any is not finite."""
    if not tensor.numel():
        return 0.0
    if not tensor.is_contiguous():  # In the order of its memory, it is read without a copy.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    low, high = (extreme.item() for extreme in tensor.aminmax())
    if math.isfinite(high - low):
        return max(-low, high)
    return math.inf if counts_infinity else tensor.abs().nan_to_num(0, 0).max().item()
