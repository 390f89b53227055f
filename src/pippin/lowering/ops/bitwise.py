"""Bitwise ops. Core ML has none, so on integers they are computed by exact arithmetic."""

import functools
from typing import Any

import torch
from torch import ops

from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.constants import INT32, too_wide
from pippin.lowering.ops.reductions import reduce
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Value
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims

_VALUE_BITS = INT32.bits - 1
_POWERS = 2 ** torch.arange(_VALUE_BITS)


@lowers(aten.bitwise_not, prims.bitwise_not)
def bitwise_not(b: Builder, x: Value) -> Value:
    return ~x if x.dtype is DType.BOOL else -1 - x


def _bitwise(logical: str, b: Builder, first: Value | Scalar, second: Value | Scalar) -> Value:
    if b.result.dtype is DType.BOOL:
        return b.elementwise(logical, first, second)
    x, y = b.promote(first, second, at_least=DType.INT32)
    both = _common_bits(*((y, x) if x.is_constant else (x, y)))
    if logical == "logical_and":
        return both
    # In this order no step leaves int32.
    return x - both + (y if logical == "logical_or" else y - both)


def _common_bits(x: Value, y: Value) -> Value:
    b = x.builder
    mask = int(y.data()) if y.is_constant and not y.rank else -1
    if 0 <= mask < INT32.max and (mask + 1).bit_count() == 1:
        return formulas.modulo(x, mask + 1)
    shape = shapes.broadcast_shapes(x.shape, y.shape)
    powers = b.constant(_POWERS)

    def bits(value: Value) -> Value:
        return formulas.modulo(shapes.unsqueeze(value, -1) // powers, 2)

    low = reduce(bits(x) * bits(y) * powers, "reduce_sum", len(shape))
    return low + b.where((x < 0) & (y < 0), INT32.min, 0)


def _register(logical: str, *targets: Any) -> None:
    lowers(*targets)(functools.partial(_bitwise, logical))


_register("logical_and", aten.bitwise_and, aten.__and__, prims.bitwise_and)
_register("logical_or", aten.bitwise_or, aten.__or__, prims.bitwise_or)
_register("logical_xor", aten.bitwise_xor, aten.__xor__, prims.bitwise_xor)


def _power_of_two(places: Value) -> Value:
    """For 0 to 30 places; others count as the nearest of these."""
    b, places = places.builder, formulas.clamp(places, 0, _VALUE_BITS - 1)
    if places.is_constant:
        return b.fold(lambda data: _POWERS[data.long()], places, shape=places.shape)
    return b.emit("gather", x=b.constant(_POWERS), indices=places, axis=0)


@lowers(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)
def shift_left(b: Builder, x: Value | Scalar, places: Value | Scalar) -> Value:
    """As in PyTorch, a negative count shifts everything out."""
    x, places = b.promote(x, places, at_least=DType.INT32)
    width = torch.iinfo(b.result.torch_dtype).bits
    is_lost = (places < 0) | (places >= width)
    is_wide = (places >= _VALUE_BITS) & ~is_lost
    if places.is_constant and is_wide.data().any():
        raise too_wide(f"a value shifted by {_VALUE_BITS} or more")
    if width < INT32.bits:
        return x * b.where(is_lost, 0, _power_of_two(b.elementwise("minimum", places, width - 1)))
    shifted = x * b.where(is_lost, 0, _power_of_two(places))
    # A further factor makes a result that cannot fit overflow, where the runtime sees it.
    return shifted * b.where(is_wide, _power_of_two(places - (_VALUE_BITS - 1)), 1)


@lowers(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)
def shift_right(b: Builder, x: Value | Scalar, places: Value | Scalar) -> Value:
    x, places = b.promote(x, places, at_least=DType.INT32)
    leaves_sign = (places < 0) | (places >= _VALUE_BITS)
    return b.where(leaves_sign, b.where(x < 0, -1, 0), x // _power_of_two(places))
