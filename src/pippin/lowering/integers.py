"""PyTorch's integer types in int32: narrow ones wrap as they do there, and int64 never does."""

from typing import Any

import torch
from torch import fx

from pippin.capture.movement import CASTS, REARRANGEMENTS
from pippin.capture.nodes import operator_of
from pippin.capture.trace.internals import (
    ELEMENTWISE_TYPE_PROMOTION_KIND,
    OpOverload,
    elementwise_dtypes,
)
from pippin.lowering.builder import Builder
from pippin.lowering.constants import INT32, too_wide
from pippin.lowering.indices import is_never_negative
from pippin.lowering.value import Value
from pippin.package.types import DType

aten = torch.ops.aten

_NARROW = (torch.uint8, torch.int8, torch.int16, torch.uint16)
_CODES = {torch.int8: DType.INT8, torch.uint8: DType.UINT8}
_WIDE_UNSIGNED = (torch.uint32, torch.uint64)
_CASTS = CASTS | {aten.view_copy}
# Besides views, these give only values that they were given.
_SELECTIONS = REARRANGEMENTS | {aten.amax, aten.amin, aten.max, aten.min}
# Wrapping their result is not the same as wrapping their operands, as it is for a sum or product.
_SENSITIVE_TO_WRAPPING = {
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.maximum, aten.minimum),
    *(aten.max.other, aten.min.other, aten.fmax, aten.fmin, aten.clamp, aten.clip, aten.gcd),
    *(aten.clamp_min, aten.clamp_max, aten.floor_divide, aten.remainder, aten.fmod),
    *(aten.div.Tensor_mode, aten.div.Scalar_mode),
}


def wrap(x: Value, dtype: torch.dtype) -> Value:
    """`x` as `dtype` would hold it."""
    if dtype not in _NARROW:
        return x
    if x.is_constant:
        return x.builder.fold(lambda data: data.to(dtype), x, shape=x.shape)
    if (inputs := x.made_by("cast")) and inputs["x"].dtype in (DType.BOOL, _CODES.get(dtype)):
        return x
    limits = torch.iinfo(dtype)
    period = 1 << limits.bits
    return x - (x - limits.min) // period * period


def in_common_type(b: Builder, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Casts operands to one type, as PyTorch does: 300 beside a uint8 tensor counts as 44."""
    if _SENSITIVE_TO_WRAPPING.isdisjoint((b.node.target, operator_of(b.node))):
        return args
    if b.result.dtype is DType.FP32:
        return args
    examples = [arg.meta["val"] if isinstance(arg, fx.Node) else arg for arg in b.node.args]
    _, common = elementwise_dtypes(
        *examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    )
    if common not in _NARROW:
        return args
    return tuple(
        arg
        if arg is None or getattr(example, "dtype", None) == common
        else wrap(b.cast(arg, DType.INT32), common)
        for arg, example in zip(args, examples, strict=True)
    )


def as_integer(x: Value, dtype: torch.dtype, op: Any) -> Value:
    """The result of `op`, computed in int32, as a tensor of `dtype`."""
    if dtype == torch.int64:
        _require_room(x)
    if dtype not in (*_NARROW, *_WIDE_UNSIGNED) or not isinstance(op, OpOverload):
        return x
    is_view = op.is_view and op.overloadpacket not in _CASTS
    if (is_view or op.overloadpacket in _SELECTIONS) and op is not aten.view.dtype:
        return x
    if dtype in _WIDE_UNSIGNED and not is_never_negative(x):
        raise too_wide(f"a negative value held as {dtype}")
    return wrap(x, dtype)


def _require_room(x: Value) -> None:
    """Refuses a product whose constant factors alone overflow, as a hash's do."""
    factor = 1
    inputs = x.made_by("mul")
    while inputs:
        if x.made_by("mul") and inputs["y"].is_constant and not inputs["y"].rank:
            factor *= int(inputs["y"].data())
        if abs(factor) > -INT32.min:
            raise too_wide(f"a value multiplied by {factor}")
        x = inputs["x"]
        inputs = x.made_by("mul", "add")
