"""Ops that make a tensor from nothing, or from a number."""

from typing import Any

from torch import ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Size, Value
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims


def _filled(b: Builder, value: Value | Scalar) -> Value:
    return b.full(b.result.shape, value, b.result.dtype)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, fold=False)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_permuted, fold=False)
@lowers(aten.empty_strided, aten.new_empty_strided, prims.empty_strided, fold=False)
def zeros(b: Builder, *_: Any) -> Value:
    return _filled(b, 0)


@lowers(aten.ones, aten.ones_like, aten.new_ones, fold=False)
def ones(b: Builder, *_: Any) -> Value:
    return _filled(b, 1)


@lowers(aten.full, aten.full_like, aten.fill, prims.full, prims.fill, fold=False)
def full(b: Builder, _: Any, value: Value | Scalar) -> Value:
    return _filled(b, value)


@lowers(aten.new_full, fold=False)
def new_full(b: Builder, _: Value, size: Any, value: Scalar) -> Value:
    return _filled(b, value)


@lowers(aten.scalar_tensor, prims.scalar_tensor)
def scalar_tensor(b: Builder, value: Scalar) -> Value:
    return _filled(b, value)


@lowers(aten.arange.default)
def arange_to(b: Builder, end: Scalar) -> Value:
    return arange(b, 0, end)


@lowers(aten.arange.start, aten.arange.start_step)
def arange(b: Builder, start: Scalar, end: Scalar, step: Scalar = 1) -> Value:
    if b.result.dtype is DType.INT32 and all(
        b.value(n).dtype is DType.INT32 for n in (start, end, step)
    ):
        return b.emit("range_1d", start=start, end=end, step=step)
    # A float range drifts on devices, so count in integers and scale.
    (length,) = b.result.shape
    with b.exact():
        return b.iota(length) * step + start


@lowers(prims.iota)
def iota(b: Builder, length: Size, *, start: Size, step: Size) -> Value:
    return b.iota(length) * step + start


@lowers(aten.eye)
def eye(b: Builder, *_: Size) -> Value:
    rows, columns = map(b.iota, b.result.shape)
    return b.elementwise("equal", shapes.unsqueeze(rows, 1), columns)


@lowers(aten.item, aten._local_scalar_dense)
def item(b: Builder, x: Value) -> Value:
    return shapes.reshape(x, ())
