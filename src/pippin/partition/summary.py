"""What a partition leaves on the CPU, for people to read."""

import logging
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, fx

from pippin.capture import origins
from pippin.capture.program import shape_at
from pippin.errors import Refusal
from pippin.partition import values
from pippin.partition.result import Partition, Segment

_LOG = logging.getLogger("pippin.partition")
_MOST_LISTED = 6


@dataclass(frozen=True)
class StepSummary:
    entry: str
    runs_on: str
    calls: dict[str, int]
    """Counts by op."""
    arithmetic: int
    inputs: list[str]
    outputs: list[str]

    def __str__(self) -> str:
        ops = [op if count == 1 else f"{op} x{count}" for op, count in self.calls.items()]
        listed = ", ".join(ops[:_MOST_LISTED]) + ", ..." * (len(ops) > _MOST_LISTED)
        return f"{self.runs_on:8} {', '.join(self.inputs)} -> {', '.join(self.outputs)}: {listed}"


@dataclass(frozen=True)
class Split:
    """How a model is shared between Core ML and the CPU. Arithmetic is a rough count."""

    steps: list[StepSummary]
    refusals: list[Refusal]
    segments: int
    share_of_ops: float
    share_of_arithmetic: float

    @staticmethod
    def of(cuts: dict[str, Partition]) -> "Split":
        steps = [step for entry, cut in cuts.items() for step in _steps(entry, cut)]
        segments = [step for step in steps if step.runs_on != "CPU"]

        def share(amounts: Iterable[int], of: Iterable[int]) -> float:
            return sum(amounts) / total if (total := sum(of)) else float(bool(segments))

        return Split(
            steps,
            list(dict.fromkeys(each for cut in cuts.values() for each in cut.refusals.values())),
            len(segments),
            share(*((sum(s.calls.values()) for s in some) for some in (segments, steps))),
            share(*((step.arithmetic for step in some) for some in (segments, steps))),
        )

    def __str__(self) -> str:
        return (
            f"{self.segments} segment{'s' * (self.segments != 1)} in Core ML, with"
            f" {_percent(self.share_of_ops)} of the ops and"
            f" {_percent(self.share_of_arithmetic)} of the arithmetic"
        )

    def listing(self) -> str:
        has_several = len({step.entry for step in self.steps}) > 1
        return "\n".join(f"  {f'{step.entry}: ' * has_several}{step}" for step in self.steps)


def log_refusals(refusals: Iterable[Refusal]) -> None:
    for refusal in refusals:
        where = f" in {refusal.place}" if refusal.place else ""
        _LOG.warning("%s%s runs on the CPU: %s.", refusal.op, where, refusal.reason)


def op_name(call: fx.Node) -> str:
    is_op = hasattr(call.target, "_schema")
    name = str(call.target) if is_op else getattr(call.target, "__name__", str(call.target))
    return name.removesuffix(".default")


def refusal_at(call: fx.Node, reason: str) -> Refusal:
    return origins.refusal_at(origins.origin_of(call), op_name(call), reason, "")


def computes(call: fx.Node) -> bool:
    """Whether a node is an op on tensors, and not just bookkeeping."""
    is_call = call.op == "call_function" and call.target is not operator.getitem
    return is_call and isinstance(call.meta.get("val"), Tensor | list | tuple)


def _percent(share: float) -> str:
    """Formats a share. Only the whole is 100%."""
    return f"{share if share == 1 else min(share, 0.99):.0%}"


def _steps(entry: str, cut: Partition) -> Iterable[StepSummary]:
    for step in cut.steps:
        calls = list(filter(computes, step.calls))
        is_segment = isinstance(step, Segment)
        yield StepSummary(
            entry,
            "Core ML" if is_segment else "CPU",
            dict(Counter(map(op_name, calls))),
            step.arithmetic() if isinstance(step, Segment) else sum(map(_arithmetic, calls)),
            [cut.names[node] for node in step.inputs],
            [cut.names[node] for node in step.outputs],
        )


def _arithmetic(call: fx.Node) -> int:
    """Estimates the work of a CPU call: an op for each element, or each element and column."""
    if getattr(call.target, "is_view", False):
        return 0
    largest = max([call, *call.all_input_nodes], key=values.elements)
    is_cubic = any(word in op_name(call) for word in ("linalg", "svd", "mm", "matmul", "cholesky"))
    columns = min(shape_at(largest, {})[-2:], default=1) if is_cubic else 1
    return values.elements(largest) * columns
