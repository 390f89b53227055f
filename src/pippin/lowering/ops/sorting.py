"""Sorting, order statistics and searching."""

import math

from torch import ops

from pippin.lowering import formulas, indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.reductions import reduce
from pippin.lowering.registry import lowers, uses_only_first
from pippin.lowering.shapes import flatten, reshape, with_rank
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Scalar, Size, Value, floor_divide, is_static, plain
from pippin.package.types import DType

aten = ops.aten

# A stable sort's keys reach the square of the length, and must fit int32.
_LONGEST_STABLE = math.isqrt(2**31 - 1)
# Up to this many boundaries, comparing with them all beats the several ops per step of bisection.
_MOST_COMPARED = 128


def _sortable(x: Value) -> Value:
    return with_rank(x.builder.promote(x, at_least=DType.INT32)[0], 1)


def run_starts(ordered: Value, axis: int) -> Value:
    """Whether each entry differs from the one before it. The first does not."""
    b = ordered.builder
    before = b.elementwise("maximum", b.iota(ordered.shape[axis]) - 1, 0)
    return b.elementwise("not_equal", ordered, indices.take(ordered, axis, before))


def order_of(x: Value, axis: int, *, descending: bool = False, stable: bool = False) -> Value:
    b, size = x.builder, x.shape[axis]
    order = b.emit("argsort", x=x, axis=axis, ascending=not descending)
    if not stable:
        return order
    if b.sizes.bounds(size)[1] > _LONGEST_STABLE:
        raise Unsupported(
            f"Core ML's sort is not stable, and is made so only up to {_LONGEST_STABLE} entries",
            "Sort fewer entries, or pass stable=False.",
        )
    # Core ML leaves the order of ties open, so sort again, by run of equal values and by position.
    starts = run_starts(indices.take_along(x, axis, order), axis)
    runs = b.emit("cumsum", x=b.cast(starts, DType.INT32), axis=axis)
    return indices.take_along(order, axis, order_of(runs * size + order, axis))


@lowers(aten.sort.default)
def sort(b: Builder, x: Value, dim: int, descending: bool, stable: bool = False) -> list[Value]:
    data, axis = _sortable(x), x.axis(dim)
    order = order_of(data, axis, descending=descending, stable=stable)
    return [reshape(found, x.shape) for found in (indices.take_along(data, axis, order), order)]


@lowers(aten.sort.stable)
def stable_sort(b: Builder, x: Value, *, stable: bool, dim: int, descending: bool) -> list[Value]:
    return sort(b, x, dim, descending, stable)


@lowers(aten.argsort.default)
def argsort(b: Builder, x: Value, dim: int, descending: bool) -> Value:
    return sort(b, x, dim, descending)[1]


@lowers(aten.argsort.stable)
def stable_argsort(b: Builder, x: Value, *, stable: bool, dim: int, descending: bool) -> Value:
    return sort(b, x, dim, descending, stable)[1]


@lowers(aten.topk)
def topk(b: Builder, x: Value, k: Size, dim: int, largest: bool, _sorted: bool) -> list[Value]:
    data, axis = _sortable(x), x.axis(dim)
    if is_static(k):
        found = b.emit_several("topk", x=data, k=k, axis=axis, ascending=not largest)
    else:
        order = shapes.narrow(order_of(data, axis, descending=largest), axis, 0, k)
        found = [indices.take_along(data, axis, order), order]
    return [part if x.rank else reshape(part, ()) for part in found]


def _ranked(x: Value, axis: int, rank: Value, *, stable: bool) -> list[Value]:
    """The entries that a sort puts at `rank`, and where they were. The axis is kept."""
    order = order_of(x, axis, stable=stable)
    rank = shapes.expand(rank, shapes.replaced(x.shape, axis, 1))
    place = indices.take_along(order, axis, rank)
    return [indices.take_along(x, axis, place), place]


def _as_results(b: Builder, found: list[Value]) -> list[Value]:
    return [reshape(part, b.result.shape) for part in found]


@lowers(aten.kthvalue.default)
def kthvalue(b: Builder, x: Value, k: Size, dim: int, keepdim: bool) -> list[Value]:
    return _as_results(b, _ranked(_sortable(x), x.axis(dim), b.value(k - 1), stable=False))


def _median(x: Value, axis: int, *, skips_nan: bool, stable: bool) -> list[Value]:
    b, size = x.builder, x.shape[axis]
    middle = b.value(floor_divide(plain(size - 1), 2))
    if x.dtype is not DType.FP32:
        return _ranked(x, axis, middle, stable=stable)
    # Core ML does not say where NaN sorts, so it is sorted as infinity.
    is_nan = formulas.isnan(x)
    numbers = shapes.unsqueeze(size - indices.count(is_nan, axis), axis)
    if skips_nan:
        rank = b.elementwise("maximum", numbers - 1, 0) // 2
    else:
        rank = b.where(numbers < size, numbers, middle)
    _, place = _ranked(b.where(is_nan, math.inf, x), axis, rank, stable=stable)
    return [indices.take_along(x, axis, place), place]


@lowers(aten.median.default, aten.nanmedian.default)
def median(b: Builder, x: Value) -> Value:
    skips_nan = b.node.target is aten.nanmedian.default
    return reshape(_median(flatten(_sortable(x)), 0, skips_nan=skips_nan, stable=False)[0], ())


@lowers(aten.median.dim, aten.nanmedian.dim)
def median_along(b: Builder, x: Value, dim: int, keepdim: bool) -> list[Value]:
    data, axis = _sortable(x), x.axis(dim)
    skips_nan = b.node.target is aten.nanmedian.dim
    return _as_results(
        b, _median(data, axis, skips_nan=skips_nan, stable=not uses_only_first(b.node))
    )


@lowers(aten.mode.default)
def mode(b: Builder, x: Value, dim: int, keepdim: bool) -> list[Value]:
    """The least of the commonest values, and the last place that it is at."""
    data, axis = _sortable(x), x.axis(dim)
    order = order_of(data, axis, stable=not uses_only_first(b.node))
    ordered = indices.take_along(data, axis, order)
    runs = b.emit("cumsum", x=b.cast(run_starts(ordered, axis), DType.INT32), axis=axis)
    lengths = indices.put_along(b.full(data.shape, 0, DType.INT32), axis, runs, b.value(1), "add")

    def greatest(values: Value) -> Value:
        return reduce(values, "reduce_max", [axis], keepdim=True)

    size, places = data.shape[axis], indices.positions(data, axis)
    chosen = size - greatest(b.where(lengths >= greatest(lengths), size - places, 0))
    last = greatest(b.where(runs <= chosen, places, 0))
    return _as_results(b, [indices.take_along(part, axis, last) for part in (ordered, order)])


def search(boundaries: Value, x: Value, *, right: bool) -> Value:
    """How many of the sorted `boundaries` come before each entry of `x`.

    Boundaries of rank 1 serve all of `x`; otherwise each row of `x` has its own.
    """
    b, size = x.builder, boundaries.shape[-1]
    if size == 0:
        return b.full(x.shape, 0, DType.INT32)

    def precedes(boundary: Value, value: Value) -> Value:
        # Negated, so that NaN comes after everything.
        return ~(boundary > value if right else boundary >= value)

    most = b.sizes.bounds(size)[1]
    if most <= _MOST_COMPARED or most == math.inf:
        rows = boundaries if boundaries.rank == 1 else shapes.unsqueeze(boundaries, -2)
        return indices.count(precedes(rows, shapes.unsqueeze(x, -1)), -1)
    read = indices.take if boundaries.rank == 1 else indices.take_along
    found = b.full(x.shape, 0, DType.INT32)
    for bit in reversed(range(int(most).bit_length())):
        tried = b.elementwise("minimum", found + (1 << bit), size)
        found = b.where(precedes(read(boundaries, -1, tried - 1), x), tried, found)
    return found


@lowers(aten.searchsorted)
def searchsorted(
    b: Builder,
    boundaries: Value,
    x: Value | Scalar,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Value | None,
) -> Value:
    if sorter is not None and 0 not in sorter.shape:
        boundaries = indices.take_along(boundaries, -1, sorter)
    return search(boundaries, b.value(x), right=right or side == "right")


@lowers(aten.bucketize)
def bucketize(
    b: Builder, x: Value | Scalar, boundaries: Value, *, out_int32: bool, right: bool
) -> Value:
    return search(boundaries, b.value(x), right=right)
