"""A rough count of the arithmetic in an op, to weigh ops against each other."""

import math

from pippin.checker.graph import (
    ATTENTION,
    is_constexpr,
    operand_type,
    result_type,
    size_of,
    tensor,
    word,
)
from pippin.package.flow import MOVES
from pippin.package.program import Operation
from pippin.package.types import TensorType

_FREE = {
    *MOVES, "cast", "pad", "fill", "fill_like", "range_1d", "shape", "read_state", "write_state",
    "cond", "while_loop",
}  # fmt: skip


def arithmetic(op: Operation) -> int:
    """Operations for one run of a well-formed op, without its nested blocks.

    A multiply-add counts as two, moving data as nothing, and a run-time size as 1.
    """
    if op.type in _FREE or is_constexpr(op):
        return 0
    results = _elements(result_type(op))
    match op.type:
        case "linear":
            return 2 * results * _size(op, "weight", -1)
        case "matmul":
            return 2 * results * _size(op, "x", -2 if word(op, "transpose_x") else -1)
        case "conv" | "conv_quantized":
            return 2 * results * _elements(operand_type(op, "weight"), start=1)
        case "conv_transpose":
            return 2 * _elements(operand_type(op)) * _elements(operand_type(op, "weight"), start=1)
        case "einsum":
            return 2 * results * _size(op, "values", -1)
        case "gru" | "lstm" | "rnn":
            weights = (operand_type(op, name) for name in op.inputs if name.startswith("weight"))
            return 2 * _elements(operand_type(op), stop=2) * sum(map(_elements, weights))
        case kind if kind == ATTENTION:
            return 2 * attention_scores(op) * (_size(op, "query", -1) + _size(op, "value", -1))
    return max([results, *(_elements(tensor(operand)) for operand in op.operands())])


def attention_scores(op: Operation) -> int:
    return _elements(operand_type(op, "query"), stop=-1) * _size(op, "key", -2)


def _elements(of: TensorType, start: int = 0, stop: int | None = None) -> int:
    return math.prod(size for size in of.shape[start:stop] if size is not None)


def _size(op: Operation, parameter: str, axis: int) -> int:
    return size_of(operand_type(op, parameter), axis) or 1
