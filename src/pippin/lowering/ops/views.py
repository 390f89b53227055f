"""Ops that rearrange or copy a whole tensor."""

from typing import Any

import numpy as np
from torch import ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Size, Value, is_static
from pippin.package.constant import ArrayConstant
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims


@lowers(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.lift_fresh_copy, fold=False)
@lowers(aten.alias_copy, aten.detach_copy, aten.lift_fresh, aten.positive, fold=False)
@lowers(aten.resolve_conj, aten.resolve_neg, prims.view_of, fold=False)
def same(b: Builder, x: Value) -> Value:
    return x


# Not folded by the op itself: a constant need not have the strides that `view` asks for.
@lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.reshape, fold=False)
@lowers(aten.view_as, aten.reshape_as, aten._reshape_alias, aten.ravel, fold=False)
@lowers(aten.flatten, aten.unflatten, aten.unsqueeze, aten.unsqueeze_copy, fold=False)
@lowers(aten.squeeze, aten.squeeze_copy, prims.squeeze, fold=False)
@lowers(prims.collapse_view, prims.split_dim, prims.reshape, fold=False)
def reshape(b: Builder, x: Value, *_: Any) -> Value:
    return shapes.reshape(x, b.result.shape)


@lowers(aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to, fold=False)
def expand(b: Builder, x: Value, _: Any) -> Value:
    return shapes.expand(x, b.result.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(b: Builder, x: Value, shape: list[Size], axes: list[int]) -> Value:
    placed = dict(zip(axes, x.shape, strict=True))
    return shapes.expand(shapes.reshape(x, [placed.get(i, 1) for i in range(len(shape))]), shape)


@lowers(aten.copy.default, fold=False)
def copy(b: Builder, destination: Value, source: Value) -> Value:
    surplus = max(0, source.rank - destination.rank)
    return shapes.expand(shapes.reshape(source, source.shape[surplus:]), destination.shape)


@lowers(aten.repeat)
def repeat(b: Builder, x: Value, repeats: list[Size]) -> Value:
    x = shapes.with_rank(x, len(repeats))
    if all(count == 1 or size == 1 for count, size in zip(repeats, x.shape, strict=True)):
        return shapes.expand(x, b.result.shape)
    return shapes.tile(x, repeats)


@lowers(aten.permute, aten.permute_copy, prims.transpose)
def permute(b: Builder, x: Value, dims: list[int]) -> Value:
    return shapes.permute(x, dims)


@lowers(aten.transpose, aten.transpose_copy, aten.swapaxes, aten.swapdims, aten.t, aten.t_copy)
def transpose(b: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    return shapes.transpose(x, first, second)


@lowers(aten.mT)
def matrix_transpose(b: Builder, x: Value) -> Value:
    return shapes.transpose(x, -2, -1)


@lowers(aten.repeat_interleave.self_int)
def repeat_interleave(
    b: Builder, x: Value, count: Size, dim: int | None, *, output_size: Size | None
) -> Value:
    x = shapes.flatten(x) if dim is None or not x.rank else x
    axis = x.axis(dim or 0) + 1
    column = shapes.unsqueeze(x, axis)
    return shapes.reshape(
        shapes.expand(column, shapes.replaced(column.shape, axis, count)), b.result.shape
    )


@lowers(aten.flip, prims.rev)
def flip(b: Builder, x: Value, dims: list[int]) -> Value:
    axes = sorted(axis for axis in map(x.axis, dims) if x.rank and x.shape[axis] != 1)
    return b.emit("reverse", x=x, axes=axes) if axes else x


@lowers(aten.pixel_shuffle)
def pixel_shuffle(b: Builder, x: Value, factor: int) -> Value:
    if x.rank == 4 and x.dtype is DType.FP32 and is_static(x.shape[1]):
        return b.emit("pixel_shuffle", x=x, upscale_factor=factor)
    blocks = shapes.reshape(x, (*b.result.shape[:-2], factor, factor, *x.shape[-2:]))
    first = x.rank - 2
    order = [*range(first), *(first + axis for axis in (2, 0, 3, 1))]
    return shapes.reshape(shapes.permute(blocks, order), b.result.shape)


@lowers(aten.pixel_unshuffle)
def pixel_unshuffle(b: Builder, x: Value, factor: int) -> Value:
    if x.rank == 4 and x.dtype is DType.FP32 and is_static(*x.shape[1:]):
        unsigned = Value(b, ArrayConstant(np.array(factor, np.uint32)), DType.UINT32, ())
        return b.emit("pixel_unshuffle", x=x, downscale_factor=unsigned)
    height, width = b.result.shape[-2:]
    blocks = shapes.reshape(x, (*x.shape[:-2], height, factor, width, factor))
    first = x.rank - 2
    order = [*range(first), *(first + axis for axis in (1, 3, 0, 2))]
    return shapes.reshape(shapes.permute(blocks, order), b.result.shape)
