"""Reading and writing slices, and cutting and joining tensors."""

from typing import Any

from torch import ops

from pippin.lowering import formulas, indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Size, Span, Value, is_static, plain

aten, prims = ops.aten, ops.prims


def slice_bound(b: Builder, bound: Size | None, size: Size, default: Size) -> Size:
    """Python's reading of a slice bound, between 0 and `size`."""
    if bound is None:
        return default
    least, most = b.sizes.bounds(bound)
    if least >= 0:
        return size if least >= 1 << 31 else b.sizes.minimum(bound, size)
    if most < 0:
        return b.sizes.maximum(plain(bound + size), 0)
    # The sign is known only at run time. The factor is 1 for a negative bound, and 0 otherwise.
    is_negative = b.sizes.minimum(b.sizes.maximum(-bound, 0), 1)
    return b.sizes.minimum(b.sizes.maximum(bound + is_negative * size, 0), size)


def _span(
    b: Builder, size: Size, start: Size | None, end: Size | None, step: Size, length: Size
) -> Span:
    """A slice's span. `length` is PyTorch's, which is often simpler than clamping would give."""
    if not isinstance(step, int):
        raise Unsupported("the step of the slice depends on a flexible size", "Use a fixed step.")
    if length == size and step == 1:
        return Span(0, size)
    first = slice_bound(b, start, size, 0)
    room = plain(size - first - (length - 1) * step)
    if is_static(length, start or 0, end or 0) and b.sizes.may_be_zero(room):
        # Export takes a flexible size to be 2 or more.
        raise Unsupported(
            f"the slice was captured with {length} entries, but its flexible axis can be shorter",
            "Raise the minimum of the Dim.",
        )
    last = slice_bound(b, end, size, size)
    if step == 1 and b.sizes.knows(length) and (is_static(length) or last != size):
        return Span(first, plain(first + length))
    return Span(first, last if last == size else b.sizes.maximum(first, last), step)


def _position(b: Builder, index: Size, size: Size) -> Size:
    """An index counted from the front. It is in range, so unlike a bound it needs no clamping."""
    least, most = b.sizes.bounds(index)
    if least >= 0:
        return index
    return plain(index + size) if most < 0 else slice_bound(b, index, size, 0)


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(b: Builder, x: Value, dim: int, start: Size | None, end: Size | None, step: int) -> Any:
    return shapes.narrow(x, dim, *_span(b, x.shape[dim], start, end, step, b.result.shape[dim]))


@lowers(aten.narrow.default, aten.narrow_copy.default)
def narrow(b: Builder, x: Value, dim: int, start: Size, length: Size) -> Value:
    first = _position(b, start, x.shape[dim])
    return shapes.narrow(x, dim, first, plain(first + length))


@lowers(aten.select.int, aten.select_copy.int)
def select(b: Builder, x: Value, dim: int, index: Size) -> Value:
    return shapes.pick(x, dim, _position(b, index, x.shape[dim]))


@lowers(aten.slice_scatter)
def slice_scatter(
    b: Builder, x: Value, part: Value, dim: int, start: Size | None, end: Size | None, step: int
) -> Value:
    if 0 in part.shape:
        return x
    span = _span(b, x.shape[dim], start, end, step, part.shape[dim])
    part = shapes.settle(part, shapes.replaced(x.shape, x.axis(dim), span.length))
    return shapes.update(x, dim, span.start, span.stop, part, span.step)


@lowers(aten.select_scatter)
def select_scatter(b: Builder, x: Value, part: Value, dim: int, index: Size) -> Value:
    start = _position(b, index, x.shape[dim])
    return shapes.update(x, dim, start, plain(start + 1), shapes.unsqueeze(part, x.axis(dim)))


@lowers(aten.cat, aten.concat, aten.concatenate, prims.cat)
def cat(b: Builder, tensors: list[Value], dim: int) -> Value:
    return shapes.concat(tensors, dim)


@lowers(aten.stack)
def stack(b: Builder, tensors: list[Value], dim: int) -> Value:
    return shapes.stack(tensors, dim)


@lowers(aten.split, aten.split_with_sizes, aten.chunk, aten.unsafe_split, aten.unsafe_chunk)
@lowers(aten.split_copy, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes)
def split(b: Builder, x: Value, sizes: Any, dim: int) -> list[Value]:
    lengths = [result.shape[dim] for result in b.results]
    is_listed = isinstance(sizes, list | tuple)
    if not is_listed and len(lengths) > 1 and b.sizes.may_be_zero(lengths[-1]):
        raise Unsupported(
            f"it gives fewer than {len(lengths)} pieces when its flexible axis is short",
            "Raise the minimum of the Dim.",
        )
    return _split(b, x, x.axis(dim), lengths)


@lowers(aten.unbind, aten.unbind_copy)
def unbind(b: Builder, x: Value, dim: int) -> list[Value]:
    pieces = _split(b, x, x.axis(dim), [1] * len(b.results))
    return [shapes.squeeze(piece, dim) for piece in pieces]


def _split(b: Builder, x: Value, axis: int, lengths: list[Size]) -> list[Value]:
    if len(lengths) > 1 and is_static(x.shape[axis], *lengths) and all(lengths):
        return b.emit_several("split", x=x, split_sizes=lengths, axis=axis)
    pieces, start = [], 0
    for length in lengths:
        pieces.append(shapes.narrow(x, axis, start, plain(start + length)))
        start = plain(start + length)
    return pieces


@lowers(aten.roll)
def roll(b: Builder, x: Value, shifts: list[Size], dims: list[int]) -> Value:
    if not dims or not x.rank:
        return shapes.reshape(roll(b, shapes.flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        if is_static(size, shift):
            shift %= size
        if is_static(shift) and not b.sizes.may_be_zero(plain(size - abs(shift))):
            cut = plain(size - shift) if shift >= 0 else -shift
            x = shapes.concat(
                [shapes.narrow(x, dim, cut, size), shapes.narrow(x, dim, 0, cut)], dim
            )
        else:
            x = indices.take(x, dim, formulas.modulo(b.iota(size) - shift, size))
    return x
