"""Diagonals, triangles, sliding windows and raw strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import ops

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.convolution import per_axis
from pippin.lowering.registry import lowers
from pippin.lowering.shapes import flatten, replaced, reshape
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Size, Value, floor_divide, is_static, plain

aten, prims = ops.aten, ops.prims


@lowers(aten.tril)
def tril(b: Builder, x: Value, diagonal: Size) -> Value:
    if is_static(diagonal) and diagonal >= 0:
        return b.emit("band_part", x=x, lower=-1, upper=diagonal)
    return _kept(x, indices.positions(x, -1) <= indices.positions(x, -2) + diagonal)


@lowers(aten.triu)
def triu(b: Builder, x: Value, diagonal: Size) -> Value:
    if is_static(diagonal) and diagonal <= 0:
        return b.emit("band_part", x=x, lower=-diagonal, upper=-1)
    return _kept(x, indices.positions(x, -1) >= indices.positions(x, -2) + diagonal)


def _kept(x: Value, mask: Value) -> Value:
    return x.builder.where(mask, x, x.builder.cast(0, x.dtype))


def _diagonal_places(b: Builder, columns: Size, offset: int, length: Size) -> Value:
    """Where a diagonal lies in its matrix, flattened."""
    start = offset if offset >= 0 else -offset * columns
    return b.iota(length) * (columns + 1) + start


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(b: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    matrices = shapes.move_axes(x, [x.axis(first), x.axis(second)], x.rank - 2)
    places = _diagonal_places(b, x.shape[second], offset, b.result.shape[-1])
    return indices.take(flatten(matrices, -2), -1, places)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    b: Builder, x: Value, part: Value, offset: int, first: int, second: int
) -> Value:
    if 0 in part.shape:
        return x
    axes = [x.axis(first), x.axis(second)]
    matrices = shapes.move_axes(x, axes, x.rank - 2)
    places = _diagonal_places(b, x.shape[second], offset, part.shape[-1])
    written = indices.put(flatten(matrices, -2), -1, places, part)
    return shapes.restore_axes(reshape(written, matrices.shape), axes, x.rank - 2)


@lowers(aten.diag_embed)
def diag_embed(b: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    return diagonal_scatter(b, b.full(b.result.shape, 0, x.dtype), x, offset, first, second)


def _window_places(b: Builder, count: Size, step: Size, size: Size, dilation: int = 1) -> Value:
    """Row `i` lists the positions in the `i`th sliding window."""
    return shapes.unsqueeze(b.iota(count) * step, 1) + b.iota(size) * dilation


@lowers(aten.unfold, aten.unfold_copy)
def unfold(b: Builder, x: Value, dim: int, size: Size, step: Size) -> Value:
    if not x.rank:
        return reshape(x, (1,))
    axis, count = x.axis(dim), b.result.shape[x.axis(dim)]
    if size == step:
        covered = shapes.narrow(x, axis, 0, plain(count * size))
        windows = reshape(covered, replaced(x.shape, axis, count, size))
    else:
        windows = indices.take(x, axis, _window_places(b, count, step, size))
    return shapes.move_axes(windows, [axis + 1], x.rank)


@lowers(aten.unfold_backward)
def unfold_backward(
    b: Builder, windows: Value, shape: list[Size], dim: int, size: Size, step: Size
) -> Value:
    """How a write through `unfold` reaches the tensor that it views."""
    if not shape:
        return reshape(windows, ())
    axis = dim % len(shape)
    if size != step or windows.shape[axis] * size != shape[axis]:
        # PyTorch's own rewrite of such a write zeroes the gaps and adds up the overlaps.
        raise Unsupported(
            "it writes in place through windows that overlap or leave gaps",
            "Clone the result of unfold before writing to it.",
        )
    return reshape(shapes.move_axes(windows, [len(shape)], axis + 1), shape)


def _patch_places(b: Builder, image: Any, kernel: Any, dilation: Any, pad: Any, step: Any) -> Value:
    """(kernel positions, patches): where each entry of each patch lies in the flat, padded image.

    Everything outside the image is one position, just past its end.
    """
    coordinates, inside = [], []
    for axis, size in enumerate(image):
        reach = dilation[axis] * (kernel[axis] - 1) + 1
        count = floor_divide(plain(size + 2 * pad[axis] - reach), step[axis]) + 1
        places = _window_places(b, kernel[axis], dilation[axis], count, step[axis]) - pad[axis]
        places = reshape(places, (kernel[0], 1, count, 1) if axis == 0 else (kernel[1], 1, count))
        coordinates.append(places)
        inside.append((places >= 0) & (places < size))
    places = indices.linear(coordinates, image)
    if any(pad):
        places = b.where(inside[0] & inside[1], places, shapes.volume(image))
    return flatten(flatten(places, 2), 0, 1)


@lowers(aten.im2col)
def im2col(b: Builder, x: Value, *window: list[int]) -> Value:
    kernel, dilation, pad, step = (per_axis(option, 2) for option in window)
    pixels = flatten(x, -2)
    if any(pad):
        pixels = shapes.concat([pixels, b.full((*x.shape[:-2], 1), 0, x.dtype)], -1)
    places = _patch_places(b, x.shape[-2:], kernel, dilation, pad, step)
    return reshape(indices.take(pixels, -1, places), b.result.shape)


@lowers(aten.col2im)
def col2im(b: Builder, x: Value, _: list[Size], *window: list[int]) -> Value:
    kernel, dilation, pad, step = (per_axis(option, 2) for option in window)
    channels, image = b.result.shape[:-2], b.result.shape[-2:]
    places = _patch_places(b, image, kernel, dilation, pad, step)
    area = shapes.volume(image)
    pixels = b.full((*channels, area + int(any(pad))), 0, x.dtype)
    summed = indices.put(pixels, -1, places, reshape(x, channels + places.shape), "add")
    return reshape(shapes.narrow(summed, -1, 0, area), b.result.shape)


def _strided_places(
    b: Builder, x: Value, shape: list[Size], strides: list[Size], offset: Size | None
) -> Value:
    """Which entry of `x`, flattened, each entry of an `as_strided` view of its memory is."""
    example = b.node.all_input_nodes[0].meta["val"]
    own_strides = [b.sizes.resolve(stride) for stride in example.stride()]
    own_offset = b.sizes.resolve(example.storage_offset())
    offset = own_offset if offset is None else offset
    if is_static(*x.shape, *own_strides, own_offset, *shape, *strides, offset):
        addresses = _addresses(x.shape, own_strides, own_offset).flatten()
        wanted = _addresses(shape, strides, offset)
        entries = torch.full((int(max(addresses.max(), wanted.max())) + 1,), -1)
        entries[addresses] = torch.arange(len(addresses))
        if (entries[wanted] >= 0).all():
            return b.constant(entries[wanted])
    elif _is_whole_storage(b, example, x):
        places = b.value(offset)
        for size, stride in zip(shape, strides, strict=True):
            places = shapes.unsqueeze(places, -1) + b.iota(size) * stride
        return places
    raise Unsupported(
        "these strides may reach memory outside the tensor that they are applied to",
        "Call .clone(memory_format=torch.contiguous_format) first, or use unfold or slices.",
    )


def _addresses(shape: Any, strides: Any, offset: int) -> torch.Tensor:
    addresses = torch.tensor(offset)
    for size, stride in zip(shape, strides, strict=True):
        addresses = addresses[..., None] + torch.arange(size) * stride
    return addresses


def _dense_strides(shape: Sequence[Size]) -> list[Size]:
    return [shapes.volume(shape[axis + 1 :]) for axis in range(len(shape))]


def _is_whole_storage(b: Builder, example: torch.Tensor, x: Value) -> bool:
    def same(number: Any, expected: Size) -> bool:
        return plain(b.sizes.resolve(number) - expected) == 0

    triples = zip(x.shape, example.stride(), _dense_strides(x.shape), strict=True)
    stored = example.untyped_storage().nbytes()
    return same(stored, shapes.volume(x.shape) * example.element_size()) and all(
        size == 1 or same(stride, dense) for size, stride, dense in triples
    )


@lowers(aten.as_strided, aten.as_strided_copy, prims.as_strided, fold=False)
def as_strided(b: Builder, x: Value, shape: Any, strides: Any, offset: Size | None) -> Value:
    return indices.take(flatten(x), 0, _strided_places(b, x, shape, strides, offset))


@lowers(aten.resize.default, aten.resize_as.default, fold=False)
def resize(b: Builder, x: Value, _: Any) -> Value:
    return as_strided(b, x, b.result.shape, _dense_strides(b.result.shape), None)


@lowers(aten.as_strided_scatter, prims.as_strided_scatter, fold=False)
def as_strided_scatter(
    b: Builder, x: Value, part: Value, shape: Any, strides: Any, offset: Size | None
) -> Value:
    if 0 in part.shape:
        return x
    places = _strided_places(b, x, shape, strides, offset)
    return reshape(indices.put(flatten(x), 0, places, part), x.shape)
