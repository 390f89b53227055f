"""Writing by index, with or without combining what was there."""

from typing import Any

from torch import ops

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.shapes import flatten, reshape, with_rank
from pippin.lowering.value import Scalar, Span, Value
from pippin.package.types import DType

aten = ops.aten

_MODES: dict[str | None, str] = {
    None: "update",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _combine(
    write: Any, x: Value, dim: int, index: Value, source: Value, reduce: str | None, keeps: bool
) -> Value:
    """`write` is `put` or `put_along`. Unless it `keeps` them, old values do not take part."""
    b, mode, data = x.builder, _MODES[reduce], with_rank(x, 1)
    zero, one = b.value(0), b.value(1)
    if not keeps:
        # Any one of the values written to a position can start its maximum or minimum.
        data = write(data, dim, index, {"add": zero, "mul": one}.get(mode, source))
    data = write(data, dim, index, source, mode)
    if reduce == "mean":
        counts = write(b.full(data.shape, int(keeps), DType.INT32), dim, index, one, "add")
        counts = b.elementwise("maximum", counts, 1)
        data = data / counts if x.dtype is DType.FP32 else data // counts
    return reshape(data, x.shape)


@lowers(aten.scatter_reduce)
def scatter_reduce(
    b: Builder,
    x: Value,
    dim: int,
    index: Value,
    source: Value | Scalar,
    reduce: str | None,
    *,
    include_self: bool,
) -> Value:
    if 0 in index.shape:
        return x
    index, source = with_rank(index, 1), b.value(source)
    if source.rank:
        source = shapes.window(source, tuple(Span(0, size) for size in index.shape))
    return _combine(indices.put_along, x, dim, index, source, reduce, include_self)


@lowers(aten.scatter)
def scatter(
    b: Builder, x: Value, dim: int, index: Value, source: Any, *, reduce: str | None = None
) -> Value:
    return scatter_reduce(b, x, dim, index, source, reduce, include_self=True)


@lowers(aten.scatter_add)
def scatter_add(b: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(b, x, dim, index, source, reduce="add")


@lowers(aten.index_reduce)
def index_reduce(
    b: Builder,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str | None,
    *,
    include_self: bool,
) -> Value:
    if 0 in index.shape:
        return x
    return _combine(indices.put, x, dim, flatten(index), source, reduce, include_self)


@lowers(aten.index_add)
def index_add(
    b: Builder, x: Value, dim: int, index: Value, source: Value, *, alpha: Scalar
) -> Value:
    scaled = source if 0 in source.shape else source * alpha
    return index_reduce(b, x, dim, index, scaled, "sum", include_self=True)


@lowers(aten.index_copy)
def index_copy(b: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return index_reduce(b, x, dim, index, source, None, include_self=True)


@lowers(aten.index_fill)
def index_fill(b: Builder, x: Value, dim: int, index: Value, value: Value | Scalar) -> Value:
    places = indices.wrap(index, with_rank(x, 1).shape[dim])
    return index_copy(b, x, dim, places, b.value(value))


@lowers(aten.put)
def put(b: Builder, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    if 0 in index.shape:
        return x
    places = indices.wrap(flatten(index), shapes.volume(x.shape))
    mode = "add" if accumulate else "update"
    return reshape(indices.put(flatten(x), 0, places, flatten(source), mode), x.shape)


@lowers(aten.masked_scatter)
def masked_scatter(b: Builder, x: Value, mask: Value, source: Value) -> Value:
    shape = b.result.shape
    x, mask = flatten(shapes.expand(x, shape)), flatten(shapes.expand(mask, shape))
    if 0 not in source.shape:
        source = flatten(source)
        if b.sizes.may_be_zero(source.shape[0]):
            # Positions that the mask leaves alone still read an entry.
            source = shapes.concat([source, b.full((1,), 0, source.dtype)], 0)
        x = b.where(mask, indices.deal(source, 0, mask), x)
    return reshape(x, shape)
