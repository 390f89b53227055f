"""Attention masks in fp16, where float32's minimum would turn into minus infinity and then NaN."""

import numpy as np

from pippin.lowering.passes.flow import MOVES, Users
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.program import Block, Operation
from pippin.package.types import DType

MASKED = -3e4
"""Stands for minus infinity. Two of them and a score still add up to a finite number."""

_CARRIES_MASKS = {*MOVES, "add", "mul", "select", "fill", "band_part", "cast", "maximum", "minimum"}


def masking_operations(block: Block, users: Users) -> set[Operation]:
    """The ops whose results reach nothing but a softmax, where any very low value acts alike."""
    returned = {
        output
        for operation in block.walk()
        for nested in operation.blocks
        for output in nested.outputs
    }
    returned.update(block.outputs)
    masking = set()
    for operation in reversed(list(block.walk())):
        if operation.type in ("softmax", "scaled_dot_product_attention"):
            masking.add(operation)
        elif operation.type in _CARRIES_MASKS and returned.isdisjoint(operation.outputs):
            after = [user for output in operation.outputs for user in users[output]]
            if all(user in masking or user.type == "shape" for user in after):
                masking.add(operation)
    return masking


def saturated(constant: Constant, dtype: DType) -> Constant:
    values = constant.array()
    if not values.size or values.min() >= MASKED:
        return constant
    return ArrayConstant(np.maximum(values, MASKED), dtype, constant.name)
