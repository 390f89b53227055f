"""Sums, products, extremes and their positions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import ops

from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.constants import INT32
from pippin.lowering.indices import positions
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Value, plain
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims

Dims: TypeAlias = int | Sequence[int] | None

_MOST_MEMBERS = 256
_OF_NOTHING = {"reduce_prod": 1, "reduce_mean": math.nan}
_ON_CONSTANTS: dict[str, Any] = {
    "reduce_sum": aten.sum,
    "reduce_max": aten.amax,
    "reduce_min": aten.amin,
}
_REDUCTIONS = {
    "reduce_sum": (aten.sum, prims.sum),
    "reduce_prod": (aten.prod, prims.prod),
    "reduce_mean": (aten.mean,),
    "reduce_max": (aten.amax, aten.max.default, prims.amax),
    "reduce_min": (aten.amin, aten.min.default, prims.amin),
}


def axes_of(x: Value, dims: Dims) -> list[int]:
    """The axes to reduce. No dims stand for all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.axis, listed)) if x.rank else []


def reduce(x: Value, op_type: str, dims: Dims = None, keepdim: bool = False) -> Value:
    """A MIL reduction on any dtype and rank. Bools count as 0 and 1."""
    b, axes = x.builder, axes_of(x, dims)
    (x,) = b.promote(x, at_least=DType.INT32)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    shape = [size for axis, size in enumerate(kept) if keepdim or axis not in axes]
    if 0 in x.shape:
        return b.full(shape, _OF_NOTHING.get(op_type, 0), x.dtype)
    if x.is_constant and axes and op_type in _ON_CONSTANTS:
        return b.fold(lambda data: _ON_CONSTANTS[op_type](data, axes, keepdim), x, shape=shape)
    if op_type in ("reduce_max", "reduce_min"):
        # Core ML does not define the extreme of nothing, which Python may have gone round.
        far = math.inf if x.dtype is DType.FP32 else INT32.max
        x = _never_empty(x, axes, far if op_type == "reduce_min" else -far)
    return b.emit(op_type, x=x, axes=axes, keep_dims=keepdim) if axes else x


def _never_empty(x: Value, axes: Sequence[int], filler: Scalar) -> Value:
    b = x.builder
    for axis in axes:
        if b.sizes.may_be_zero(x.shape[axis]):
            x = shapes.concat([x, b.full(shapes.replaced(x.shape, axis, 1), filler, x.dtype)], axis)
    return x


def largest(x: Value, dims: Dims, keepdim: bool, least: Scalar) -> Value:
    """The maximum of entries that are `least` or more, and `least` of none."""
    return reduce(_never_empty(x, axes_of(x, dims), least), "reduce_max", dims, keepdim)


def _reduction(
    op_type: str, b: Builder, x: Value, dims: Dims = None, keepdim: bool = False
) -> Value:
    # Unlike ATen, prims takes no dims for none.
    if str(b.node.target).startswith("prims.") and not dims:
        return x
    return reduce(x, op_type, dims, keepdim)


for _op_type, _targets in _REDUCTIONS.items():
    lowers(*_targets, promote=True)(functools.partial(_reduction, _op_type))


@lowers(aten.any, aten._is_any_true)
def any_(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    flags = b.cast(x, DType.BOOL)
    return flags if dims == [] else largest(flags, dims, keepdim, False)


@lowers(aten.all, aten._is_all_true)
def all_(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    flags = b.cast(x, DType.BOOL)
    if any(b.sizes.may_be_zero(x.shape[axis]) for axis in axes_of(x, dims)):
        return ~any_(b, ~flags, dims, keepdim)
    return flags if dims == [] else reduce(flags, "reduce_min", dims, keepdim)


@lowers(aten.isin)
def isin(
    b: Builder, x: Value | Scalar, members: Value | Scalar, *, assume_unique: bool, invert: bool
) -> Value:
    """Compares every pair if that is small enough. PyTorch's decomposition sorts instead."""
    x, members = b.value(x), shapes.flatten(b.value(members))
    if not b.sizes.is_at_most(members.shape[0], _MOST_MEMBERS):
        return NotImplemented
    if 0 in members.shape:
        return b.full(x.shape, invert, DType.BOOL)
    found = any_(b, formulas.equal(shapes.unsqueeze(x, -1), members), -1)
    return ~found if invert else found


def first_extreme(x: Value, op_type: str, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """An extreme and its index. PyTorch promises the first of equals; Core ML's argmax does not."""
    extreme = reduce(x, op_type, dim, keepdim=True)
    is_extreme = formulas.equal(x, extreme) | formulas.isnan(x)
    places = x.builder.where(is_extreme, positions(x, dim), plain(x.shape[dim] - 1))
    index = reduce(places, "reduce_min", dim, keepdim)
    return shapes.reshape(extreme, index.shape), index


def _extreme(op_type: str, b: Builder, x: Value, dim: int | None, keepdim: bool) -> list[Value]:
    if dim is None or not x.rank:
        x, dim = shapes.flatten(x), 0
    found = first_extreme(x, op_type, dim, keepdim and bool(b.result.shape))
    return [shapes.reshape(result, b.result.shape) for result in found]


def _index(op_type: str, b: Builder, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _extreme(op_type, b, x, dim, keepdim)[1]


lowers(aten.max.dim)(functools.partial(_extreme, "reduce_max"))
lowers(aten.min.dim)(functools.partial(_extreme, "reduce_min"))
lowers(aten.argmax)(functools.partial(_index, "reduce_max"))
lowers(aten.argmin)(functools.partial(_index, "reduce_min"))
