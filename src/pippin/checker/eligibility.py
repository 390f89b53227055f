"""Which ops are eligible for the Neural Engine. Only a device can say which run there."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pippin.checker.arithmetic import arithmetic
from pippin.checker.graph import (
    ATTENTION,
    Graph,
    is_constexpr,
    operand_type,
    result_type,
    tensor,
    variables,
)
from pippin.package.flow import GATHERS, SCATTERS
from pippin.package.program import Operand, Operation
from pippin.package.types import DType

LONGEST_AXIS = 16384

_CPU_OPS = (
    {*GATHERS, *SCATTERS, "reduce_argmax", "reduce_argmin", "argsort", "topk"}
    | {"gru", "lstm", "rnn", "cond", "while_loop"}
    | {"classify", "non_maximum_suppression", "non_zero"}
)
_ATTENTION_AND_CACHE_OPS = (ATTENTION, "matmul", "softmax", "read_state", "slice_update")


class Obstacle(NamedTuple):
    rule: str
    reason: str


INTEGERS = Obstacle("N-FP16", "integer or bool values")


@dataclass(slots=True)
class Verdict:
    op: Operation
    arithmetic: int
    obstacle: Obstacle | None
    splits: bool = False
    """Whether it has an obstacle, and eligible arithmetic both before and after it."""


@dataclass(frozen=True)
class Exit:
    """Ops of one type and source line that are not eligible, for one reason."""

    op: str
    name: str
    """The first one's result."""
    source: str
    rule: str
    reason: str
    count: int
    arithmetic: int
    splits: bool
    """Whether the graph would leave the Neural Engine here and come back. False at its edge."""


@dataclass(frozen=True)
class Eligibility:
    """How much of one function is eligible for the Neural Engine."""

    part: str
    function: str
    ops: int
    eligible_ops: int
    arithmetic: int
    eligible_arithmetic: int
    op_share: float
    arithmetic_share: float
    exits: list[Exit]


def eligibility(graph: Graph) -> Eligibility:
    judged = verdicts(graph)
    eligible = [each for each in judged if not each.obstacle]
    total, reached = (sum(each.arithmetic for each in some) for some in (judged, eligible))
    op_share = len(eligible) / len(judged) if judged else 0.0
    return Eligibility(
        part=graph.part,
        function=graph.name,
        ops=len(judged),
        eligible_ops=len(eligible),
        arithmetic=total,
        eligible_arithmetic=reached,
        op_share=op_share,
        arithmetic_share=reached / total if total else op_share,
        exits=_exits(judged),
    )


def _exits(judged: list[Verdict]) -> list[Exit]:
    alike = defaultdict(list)
    for each in judged:
        if each.obstacle:
            alike[each.op.type, each.op.origin.source, each.obstacle, each.splits].append(each)
    exits = [
        Exit(
            op_type,
            group[0].op.name,
            source,
            *obstacle,
            count=len(group),
            arithmetic=sum(each.arithmetic for each in group),
            splits=splits,
        )
        for (op_type, source, obstacle, splits), group in alike.items()
    ]
    return sorted(exits, key=lambda each: (not each.splits, -each.arithmetic))


_verdicts: WeakKeyDictionary[Graph, list[Verdict]] = WeakKeyDictionary()


def verdicts(graph: Graph) -> list[Verdict]:
    """A verdict on each op that runs at prediction, in order."""
    if graph not in _verdicts:
        complete, whole = set(graph.complete), whole_graph_obstacle(graph)
        judged = _verdicts[graph] = [
            Verdict(op, arithmetic(op), whole or _obstacle(graph, op))
            if op in complete
            else Verdict(op, 0, Obstacle("N-OPS", "a custom or malformed op"))
            for op in graph.ops
            if not is_constexpr(op)
        ]
        _mark_splits(judged)
    return _verdicts[graph]


def whole_graph_obstacle(graph: Graph) -> Obstacle | None:
    """What is reported to keep every op of a function off the Neural Engine."""
    if graph.range_inputs:
        return Obstacle("N-SHAPE", "an input with a range")
    if graph.enumerated_inputs and graph.computes_with_sizes:
        return Obstacle("N-SHAPE", "enumerated shapes with arithmetic on sizes")
    return None


def _obstacle(graph: Graph, op: Operation) -> Obstacle | None:
    if op.type in _CPU_OPS:
        return Obstacle("N-OPS", "an op for the CPU")
    types = [tensor(each) for each in variables(op)]
    dtypes = [each.dtype for each in types]
    if DType.FP32 in dtypes:
        return Obstacle("N-FP16", "fp32")
    result = result_type(op).dtype
    if result is DType.INT32 or (DType.FP16 not in dtypes and op.type != "quantize"):
        return INTEGERS
    sizes = [size for each in types for size in each.shape]
    if None in sizes and not graph.enumerated_inputs:
        return Obstacle("N-SHAPE", "a size that data decides")
    if op.type in _ATTENTION_AND_CACHE_OPS and any(len(each.shape) > 4 for each in types):
        return Obstacle("N-RANK5", "rank 5")
    if max(filter(None, sizes), default=0) > LONGEST_AXIS:
        return Obstacle("N-DIM", f"an axis longer than {LONGEST_AXIS}")
    for operand in op.operands():
        if reason := _unfit_weights(graph, operand):
            return Obstacle("N-WEIGHTS", reason)
    return None


def _unfit_weights(graph: Graph, operand: Operand) -> str:
    if scaled := graph.producer(operand, "constexpr_blockwise_shift_scale"):
        if graph.producer(scaled.operand("data"), "constexpr_lut_to_dense"):
            return "a lookup table followed by scales"
        scales, data = (operand_type(scaled, name).shape for name in ("scale", "data"))
        varying = [(count, size) for count, size in zip(scales, data, strict=False) if count != 1]
        if len(varying) > 1 or any(count != size for count, size in varying):
            return "scales per block"
    if looked_up := graph.producer(operand, "constexpr_lut_to_dense"):
        tables = operand_type(looked_up, "lut").shape[:-2]
        if sum(count != 1 for count in tables) > 1:
            return "a lookup table per row and block"
    return ""


def _mark_splits(judged: list[Verdict]) -> None:
    downstream: set[Operand] = set()
    for each in judged:
        follows = not downstream.isdisjoint(each.op.operands())
        each.splits = follows and each.obstacle is not None
        if follows or (each.arithmetic and not each.obstacle):
            downstream.update(each.op.outputs)
    upstream: set[Operand] = set()
    for each in reversed(judged):
        precedes = not upstream.isdisjoint(each.op.outputs)
        each.splits &= precedes
        if precedes or (each.arithmetic and not each.obstacle):
            upstream.update(each.op.operands())
