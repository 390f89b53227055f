"""Attention masks in fp16, where float32's minimum would turn into minus infinity and then NaN."""

import numpy as np

from pippin.package.constant import ArrayConstant, Constant
from pippin.package.flow import MOVES, Flow
from pippin.package.program import Operation
from pippin.package.types import DType

MASKED = -3e4
"""Stands for minus infinity. Two of them and a score still add up to a finite number."""

_CARRIES_MASKS = {*MOVES, "add", "mul", "select", "fill", "band_part", "cast", "maximum", "minimum"}


def masking_operations(flow: Flow) -> set[Operation]:
    """The ops whose results reach nothing but a softmax, where any very low value acts alike."""
    masking = set()
    for op in reversed(flow.ops):
        if op.type in ("softmax", "scaled_dot_product_attention"):
            masking.add(op)
        elif op.type in _CARRIES_MASKS and flow.returned.isdisjoint(op.outputs):
            is_only_masking = all(
                user in masking or user.type == "shape" for user in flow.after(op)
            )
            if is_only_masking and not _rescales(op):
                masking.add(op)
    return masking


def _rescales(op: Operation) -> bool:
    """A temperature after the mask would make `MASKED` overflow, or no longer low enough."""
    constants = (x for x in op.operands() if isinstance(x, Constant) and x.size == 1)
    factors = [abs(x.array().item()) for x in constants] if op.type == "mul" else []
    return any(1 < factor < 1e3 or 0 < factor < 1e-2 for factor in factors)


def saturated(constant: Constant, dtype: DType) -> Constant:
    values = constant.array()
    if not values.size or values.min() >= MASKED:
        return constant
    return ArrayConstant(np.maximum(values, MASKED), dtype, constant.name)
