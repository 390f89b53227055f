"""PyTorch's integer types in int32: narrow ones wrap as they do there, and int64 never does."""

from typing import Any

import torch

from pippin.lowering.constants import INT32, too_wide
from pippin.lowering.value import Value
from pippin.package.types import DType

aten = torch.ops.aten

_NARROW = (torch.uint8, torch.int8, torch.int16, torch.uint16)
_CASTS = (aten.to, aten.type_as, aten.view_copy)
# Besides views, these give only values that they were given.
_SELECTIONS = {
    *(aten.cat, aten.stack, aten.clone, aten.flip, aten.repeat, aten.index, aten.index_select),
    *(aten.gather, aten.amax, aten.amin, aten.max, aten.min, aten._unsafe_view),
}


def wrap(x: Value, dtype: torch.dtype) -> Value:
    """`x` as `dtype` would hold it."""
    if dtype not in _NARROW:
        return x
    if x.is_constant:
        return x.builder.fold(lambda data: data.to(dtype), x, shape=x.shape)
    if (inputs := x.made_by("cast")) and inputs["x"].dtype is DType.BOOL:
        return x
    limits = torch.iinfo(dtype)
    period = 1 << limits.bits
    return x - (x - limits.min) // period * period


def as_integer(x: Value, dtype: torch.dtype, op: Any) -> Value:
    """The result of `op`, computed in int32, as a tensor of `dtype`."""
    if dtype == torch.int64:
        _require_room(x)
    if dtype not in _NARROW or not isinstance(op, torch._ops.OpOverload):
        return x
    is_view = op.is_view and op.overloadpacket not in _CASTS and op is not aten.view.dtype
    return x if is_view or op.overloadpacket in _SELECTIONS else wrap(x, dtype)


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
