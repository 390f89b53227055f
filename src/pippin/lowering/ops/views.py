"""Ops that rearrange or copy a tensor."""

from typing import Any

from torch import ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Size, Value, is_static, plain

aten, prims = ops.aten, ops.prims


@lowers(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.lift_fresh_copy, fold=False)
@lowers(aten.alias_copy, aten.detach_copy, aten.lift_fresh, aten.positive, fold=False)
@lowers(aten.resolve_conj, aten.resolve_neg, prims.view_of, fold=False)
def same(b: Builder, x: Value) -> Value:
    return x


@lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.reshape)
@lowers(aten.view_as, aten.reshape_as, aten._reshape_alias, aten.flatten, aten.unflatten)
@lowers(aten.unsqueeze, aten.unsqueeze_copy, aten.squeeze, aten.squeeze_copy, aten.ravel)
@lowers(prims.collapse_view, prims.split_dim, prims.squeeze, prims.reshape)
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
    return b.emit("tile", x=x, reps=repeats, sized=b.result.shape)


@lowers(aten.permute, aten.permute_copy, prims.transpose)
def permute(b: Builder, x: Value, dims: list[int]) -> Value:
    return shapes.permute(x, dims)


@lowers(aten.transpose, aten.transpose_copy, aten.swapaxes, aten.swapdims, aten.t, aten.t_copy)
def transpose(b: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    return shapes.transpose(x, first, second)


@lowers(aten.cat, aten.concat, aten.concatenate, prims.cat)
def cat(b: Builder, tensors: list[Value], dim: int) -> Value:
    return shapes.concat(tensors, dim)


@lowers(aten.stack)
def stack(b: Builder, tensors: list[Value], dim: int) -> Value:
    return b.emit("stack", values=b.promote(*tensors), axis=dim % len(b.result.shape))


@lowers(aten.flip, prims.rev)
def flip(b: Builder, x: Value, dims: list[int]) -> Value:
    return b.emit("reverse", x=x, axes=sorted(map(x.axis, dims))) if dims and x.rank else x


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


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(b: Builder, x: Value, dim: int, start: Size | None, end: Size | None, step: int) -> Any:
    if not is_static(step):
        return NotImplemented
    size, length = x.shape[dim], b.result.shape[dim]
    if length == size and step == 1:
        return x
    first = slice_bound(b, start, size, 0)
    # PyTorch has often proved a simpler length than clamping would give.
    is_known = step == 1 and b.sizes.knows(length)
    last = plain(first + length) if is_known else slice_bound(b, end, size, size)
    return shapes.narrow(x, dim, first, last, step)


@lowers(aten.select.int, aten.select_copy.int)
def select(b: Builder, x: Value, dim: int, index: Size) -> Value:
    start = slice_bound(b, index, x.shape[dim], 0)
    picked = shapes.narrow(x, dim, start, plain(start + 1))
    return shapes.reshape(picked, b.result.shape)


@lowers(aten.split, aten.split_with_sizes, aten.chunk, aten.unsafe_split, aten.unsafe_chunk)
@lowers(aten.split_copy, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes)
def split(b: Builder, x: Value, _: Any, dim: int) -> list[Value]:
    return _split(b, x, x.axis(dim), [result.shape[dim] for result in b.results])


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
