"""Ops known to be unsafe in fp16 without running them."""

from collections.abc import Container, Iterator

import numpy as np

from pippin.lowering.passes.flow import HALF, Users
from pippin.package.constant import Constant
from pippin.package.program import Block, Operation, Variable, tensor_type
from pippin.package.types import DType

_SUMS = ("reduce_mean", "reduce_sum", "reduce_sum_square")
_ROOTS = ("rsqrt", "sqrt")
_LAYERS = ("linear", "conv", "conv_transpose", "lstm")
# Their weights are not read before they are written, and are checked then.
_WEIGHTED = (*_LAYERS, "matmul", "gather")


def unsafe_in_half(block: Block, users: Users, masking: Container[Operation]) -> set[Operation]:
    unsafe = {*_hand_written_norms(block, users), *_arithmetic_on_integers(block, masking)}
    for operation in block.walk():
        if operation.type not in _WEIGHTED and _has_unfit_constant(operation, operation in masking):
            unsafe.add(operation)
    return unsafe


def _hand_written_norms(block: Block, users: Users) -> Iterator[Operation]:
    """A square overflows above 256, so fp32 lasts until the root is taken."""

    def following(operation: Operation, *types: str) -> list[Operation]:
        return [user for user in users[operation.outputs[0]] if user.type in types]

    for square in filter(_is_square, block.walk()):
        for total in following(square, *_SUMS):
            for before_root in (total, *following(total, "add", "maximum", "clip")):
                for root in following(before_root, *_ROOTS):
                    yield from (square, total, before_root, root)


def _arithmetic_on_integers(block: Block, masking: Container[Operation]) -> Iterator[Operation]:
    """fp16 holds no odd number above 2048, so ids and positions are fp32 until they meet data."""
    derived = set()
    for operation in block.walk():
        if operation.type == "cast" and tensor_type(operation.operand("x")).dtype is DType.INT32:
            derived.update(operation.outputs)
        elif operation.type not in _LAYERS and operation not in masking:
            floats = [
                operand
                for operand in operation.operands()
                if isinstance(operand, Variable) and operand.tensor.dtype.is_float
            ]
            if floats and derived.issuperset(floats):
                derived.update(operation.outputs)
                yield operation


def _is_square(operation: Operation) -> bool:
    if operation.type == "mul":
        return operation.operand("x") is operation.operand("y")
    return operation.type == "square"


def _has_unfit_constant(operation: Operation, is_masking: bool) -> bool:
    for operand in operation.operands():
        if not isinstance(operand, Constant) or tensor_type(operand).dtype is not DType.FP32:
            continue
        values = operand.array()
        finite = values[np.isfinite(values)]
        # A bound of `clip` beyond fp16 acts like infinity.
        if operation.type != "clip" and finite.max(initial=0) > HALF.max:
            return True
        if operation.type != "clip" and not is_masking and finite.min(initial=0) < HALF.min:
            return True
        is_factor = operation.type in ("mul", "real_div")
        if is_factor and 0 < np.abs(finite).max(initial=0) < HALF.smallest_normal:
            return True
    return False
