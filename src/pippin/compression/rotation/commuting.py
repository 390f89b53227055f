"""Which ops commute with a rotation of each block of the last axis."""

from collections.abc import Iterable
from typing import NamedTuple

from pippin.package.flow import RESHAPES, Flow
from pippin.package.program import Function, Operand, Operation, Variable
from pippin.package.types import StateType, TensorType

_SUMS = ("reduce_mean", "reduce_sum")
_LENGTHS = ("reduce_sum_square", "reduce_l2_norm")


class Commutation(NamedTuple):
    """Rotating these operands of an op rotates its results, or else leaves them as they are."""

    parameters: tuple[str, ...]
    rotates: bool = True
    offset: int = 0
    """Where it cuts the last axis. A block must divide this, as it must each width."""


def width(operand: Operand) -> int:
    """The size of a float variable's last axis; 0 for anything else, or if it is not fixed."""
    kind = operand.type
    if isinstance(operand, Variable) and isinstance(kind, TensorType) and kind.dtype.is_float:
        return (kind.shape[-1] or 0) if kind.shape else 0
    return 0


def commutation(op: Operation, flow: Flow) -> Commutation | None:
    found = _commutation(op, flow)
    if not found:
        return None
    values = [operand for name in found.parameters for operand in op.inputs[name]]
    if found.rotates:
        # What a function gives must not change.
        if not flow.returned.isdisjoint(op.outputs):
            return None
        values += op.outputs
    return found if all(width(value) > 1 for value in values) else None


def is_over_last_axis(op: Operation) -> bool:
    return op.literal("axes") in ([-1], [_rank(op.operand("x")) - 1])


def _commutation(op: Operation, flow: Flow) -> Commutation | None:
    if not op.outputs or not all(isinstance(x.type, TensorType) for x in op.outputs):
        return None
    last = len(op.outputs[0].tensor.shape) - 1
    match op.type:
        case kind if kind in (*RESHAPES, "cast", "split", "tile"):
            return Commutation(("x",))
        case "transpose" if op.literal("perm", [0])[-1] in (-1, last):
            return Commutation(("x",))
        case "concat" if not op.literal("interleave", False):
            return Commutation(("values",))
        case "slice_by_index" if _steps_through_last_axis(op):
            if width(op.operand("x")) == width(op.outputs[0]) or _flag(op, "begin_mask", -1):
                return Commutation(("x",))
            begin = op.literal("begin")
            return begin and Commutation(("x",), offset=begin[-1])
        case "slice_update" if _spans(op, op.operand("update")):
            return Commutation(("x", "update"))
        case "mul" | "square" if len(set(op.operands())) == 1:
            (square,) = op.outputs
            is_summed = (x.type in _SUMS and is_over_last_axis(x) for x in flow.users[square])
            if all(is_summed) and square not in flow.returned:
                return Commutation(tuple(op.inputs), rotates=False)
        case "add" | "sub" | "mul" | "real_div":
            # The rotation keeps a row of equal values as it is.
            varying = tuple(name for name in ("x", "y") if not _is_level(op.operand(name)))
            allowed = {"mul": [("x",), ("y",)], "real_div": [("x",)]}.get(op.type)
            return Commutation(varying) if varying and (not allowed or varying in allowed) else None
        case kind if kind in _LENGTHS and is_over_last_axis(op):
            return Commutation(("x",), rotates=False)
        case "layer_norm" if is_over_last_axis(op) and op.inputs.keys().isdisjoint(
            ("gamma", "beta")
        ):
            return Commutation(("x",))
        case "scaled_dot_product_attention":
            return Commutation(("value",))
        case "matmul" if op.literal("transpose_y") is False and _rank(op.operand("y")) > 1:
            return Commutation(("y",))
    return None


def cache_rows(functions: Iterable[tuple[Function, Flow]]) -> dict[Operation, tuple[str, int]]:
    """For each op that reads or writes within one row of a state, that row.

    A state that any function uses in another way is left out.
    """
    rows: dict[Operation, tuple[str, int]] = {}
    opaque: set[str] = set()
    for function, flow in functions:
        states: dict[Operand, str] = {
            each: each.name for each in function.inputs if isinstance(each.type, StateType)
        }
        for op in flow.ops:
            used = [states[operand] for operand in op.operands() if operand in states]
            if op.type == "read_state" and used:
                states[op.outputs[0]] = used[0]
            elif op.type == "write_state" and len(used) == 2 and used[0] == used[1]:
                continue
            elif (
                len(used) == 1 and (row := _row(op, flow)) is not None and op.operand("x") in states
            ):
                rows[op] = used[0], row
                if op.type == "slice_update":
                    states[op.outputs[0]] = used[0]
            else:
                opaque.update(used)
        opaque.update(states[each] for each in flow.returned if each in states)
    return {op: row for op, row in rows.items() if row[0] not in opaque}


def _row(op: Operation, flow: Flow) -> int | None:
    """The one index of the first axis that a slice or an update takes, with all of the last."""
    if op.type not in ("slice_by_index", "slice_update") or _rank(op.operand("x")) < 2:
        return None
    piece = op.operand("update") if op.type == "slice_update" else op.outputs[0]
    if piece in flow.returned or not _spans(op, piece):
        return None
    begin, end = (_first(op.operand(name), flow) for name in ("begin", "end"))
    is_masked = _flag(op, "begin_mask", 0) or _flag(op, "end_mask", 0)
    return (
        begin if begin is not None and begin >= 0 and end == begin + 1 and not is_masked else None
    )


def _first(indices: Operand, flow: Flow) -> int | None:
    if joined := flow.producer(indices, "concat"):
        indices = joined.operand("values")
    return None if isinstance(indices, Variable) else int(indices.array().flat[0])


def _spans(op: Operation, piece: Operand) -> bool:
    return _steps_through_last_axis(op) and width(piece) == width(op.operand("x")) > 1


def _steps_through_last_axis(op: Operation) -> bool:
    stride = op.literal("stride", [0] if "stride" in op.inputs else [1])
    return stride[-1] == 1 and not _flag(op, "squeeze_mask", -1)


def _flag(op: Operation, mask: str, axis: int) -> bool:
    return op.literal(mask, [False])[axis]


def _rank(operand: Operand) -> int:
    return len(operand.type.shape) if isinstance(operand.type, TensorType) else 0


def _is_level(operand: Operand) -> bool:
    """Whether it is broadcast along the last axis."""
    kind = operand.type
    return isinstance(kind, TensorType) and kind.ranked and kind.shape[-1:] in ((), (1,))
