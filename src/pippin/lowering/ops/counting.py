"""Histograms, segments, and ops whose result has a size that depends on the data.

Such a size needs no special type in Core ML, but it keeps what follows off the Neural Engine, and
`check` warns of it.
"""

from typing import Any

from torch import Tensor, ops

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.reductions import largest, reduce
from pippin.lowering.ops.sorting import order_of, run_starts, search
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.shapes import flatten, reshape
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Scalar, Size, Value, plain
from pippin.package.types import DType

aten = ops.aten

_MOST_COMPARISONS = 1 << 24


def _length(b: Builder, axis: int, computed: Any) -> Size:
    """A size of the result. If only the data gives it, `computed()` is how."""
    size = b.result.shape[axis]
    if not b.sizes.knows(size):
        b.sizes.bind(size, computed())
    return size


def _tally(length: Size, places: Value, weights: Value) -> Value:
    zeros = places.builder.full((length,), 0, weights.dtype)
    return indices.put(zeros, 0, places, weights, "add")


@lowers(aten.one_hot)
def one_hot(b: Builder, x: Value, classes: Size) -> Value:
    classes = _length(b, -1, lambda: reduce(x, "reduce_max") + 1)
    return b.elementwise("equal", shapes.unsqueeze(x, -1), b.iota(classes))


@lowers(aten.bincount)
def bincount(b: Builder, x: Value, weights: Value | None, least: Size) -> Value:
    length = _length(b, 0, lambda: b.elementwise("maximum", largest(x, None, False, -1) + 1, least))
    return _tally(length, x, b.value(1) if weights is None else weights)


@lowers(aten.histc)
def histc(b: Builder, x: Value, bins: int, least: Scalar, most: Scalar) -> Value:
    with b.exact():
        x = b.cast(flatten(x), DType.FP32)
        low, high = b.value(least), b.value(most)
        if least == most:
            low, high = reduce(x, "reduce_min"), reduce(x, "reduce_max")
            is_point = low >= high
            low, high = low - is_point, high + is_point
        is_inside = (x >= low) & (x <= high)
        scaled = b.where(is_inside, (x - low) * bins / (high - low), 0.0)
        places = b.elementwise("minimum", b.cast(scaled, DType.INT32), bins - 1)
    return _tally(bins, places, b.cast(is_inside, DType.INT32))


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(b: Builder, repeats: Value, *, output_size: Size | None) -> Value:
    ends = b.emit("cumsum", x=repeats, axis=0)
    length = _length(b, 0, lambda: shapes.pick(ends, 0, ends.shape[0] - 1))
    return search(ends, b.iota(length), right=True)


@lowers(aten.nonzero)
def nonzero(b: Builder, x: Value) -> Value:
    found = b.emit("non_zero", x=b.cast(x, DType.BOOL))
    b.sizes.allow_zero(found.shape[0])
    return found


@lowers(aten.nonzero_static)
def nonzero_static(b: Builder, x: Value, *, size: Size, fill_value: int) -> Value:
    if 0 in x.shape:
        return b.full(b.result.shape, fill_value, DType.INT32)
    mask, turns = flatten(b.cast(x, DType.BOOL)), b.iota(size)
    within = b.elementwise("minimum", turns, mask.shape[0] - 1)
    places = indices.take(indices.true_first(mask), 0, within)
    is_found = shapes.unsqueeze(turns < indices.count(mask, 0), 1)
    return b.where(is_found, shapes.stack(indices.unravel(places, x.shape), 1), fill_value)


@lowers(aten.masked_select)
def masked_select(b: Builder, x: Value, mask: Value) -> Value:
    shape = shapes.broadcast_shapes(x.shape, mask.shape)
    places = indices.true_positions(shapes.expand(mask, shape))
    return indices.take(flatten(shapes.expand(x, shape)), 0, places)


def _runs(b: Builder, x: Value) -> list[Value]:
    """For runs of equal rows: the row of each run, the run of each row, and each run's length."""
    starts = run_starts(x, 0)
    if x.rank > 1:
        starts = indices.count(flatten(starts, 1), 1) > 0
    firsts = indices.true_positions(starts | (b.iota(x.shape[0]) < 1))
    runs = indices.running_count(starts)
    return [indices.take(x, 0, firsts), runs, _tally(firsts.shape[0], runs, b.value(1))]


def _row_order(b: Builder, x: Value) -> Value:
    """Sorts rows as words are sorted: by the first column in which two differ."""
    (rows,) = b.promote(x, at_least=DType.INT32)
    if x.rank == 1:
        return order_of(rows, 0)
    rows = flatten(rows, 1)
    count, width = rows.shape
    if b.sizes.bounds(plain(count * count * width))[1] > _MOST_COMPARISONS:
        raise Unsupported("it has too many rows to compare in pairs", "Find them on the host.")
    is_less = shapes.unsqueeze(rows, 1) < rows
    first_less = reduce(b.where(is_less, b.iota(width), width), "reduce_min", [2])
    return order_of(indices.count(first_less > shapes.transpose(first_less, 0, 1), 1), 0)


def _unique(b: Builder, x: Value, dim: int | None, *, sorts: bool) -> list[Value]:
    if dim is not None and dim < 0:
        raise Unsupported("export gets its shape wrong for a negative dim", "Count dim from 0.")
    rows = flatten(x) if dim is None else shapes.move_axes(shapes.with_rank(x, 1), [dim], 0)
    if sorts:
        order = _row_order(b, rows)
        values, runs, counts = _runs(b, indices.take(rows, 0, order))
        runs = indices.put(runs, 0, order, runs)
    else:
        values, runs, counts = _runs(b, rows)
    if dim is None:
        return [values, reshape(runs, x.shape), counts]
    return [shapes.restore_axes(values, [dim], 0), runs, counts]


@lowers(aten.unique_consecutive)
def unique_consecutive(b: Builder, x: Value, _inverse: bool, _counts: bool, dim: int | None) -> Any:
    return _unique(b, x, dim, sorts=False)


@lowers(aten._unique2, aten._unique)
def unique(b: Builder, x: Value, *_: bool) -> list[Value]:
    return _unique(b, x, None, sorts=True)


@lowers(aten.unique_dim)
def unique_rows(b: Builder, x: Value, dim: int, *_: bool) -> list[Value]:
    return _unique(b, x, dim, sorts=True)


@decomposes(aten.embedding_renorm)
def embedding_renorm(table: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """`max_norm` shortens the rows that are about to be read."""
    rows = table[ids]
    norms = rows.norm(norm_type, -1, keepdim=True)
    return table.index_put([ids], rows.where(norms <= max_norm, rows * max_norm / (norms + 1e-7)))


@lowers(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    b: Builder,
    table: Value,
    ids: Value,
    offsets: Value,
    _scale_gradients: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding: int | None = None,
) -> list[Value | None]:
    for_gradients = [None] * 3
    if 0 in ids.shape:
        return [b.full(b.result.shape, 0, table.dtype), *for_gradients]
    bags, width = b.result.shape
    rows = indices.take(table, 0, flatten(ids))
    if weights is not None:
        rows = rows * reshape(weights, (rows.shape[0], 1))
    # Padding, and ids past a last offset, go to a spare bag.
    bag = search(offsets, b.iota(rows.shape[0]), right=True) - 1
    if padding is not None and (padding >= 0 or b.node.target is aten.embedding_bag.padding_idx):
        bag = b.where(b.elementwise("equal", ids, padding % table.shape[0]), bags, bag)
    pooled = b.full((bags + 1, width), 0, table.dtype)
    is_mean, is_max = mode == 1, mode == 2
    if is_max:
        pooled = indices.put(pooled, 0, bag, rows)
    pooled = indices.put(pooled, 0, bag, rows, "max" if is_max else "add")
    if is_mean:
        counts = b.elementwise("maximum", _tally(bags + 1, bag, b.value(1)), 1)
        pooled = pooled / shapes.unsqueeze(counts, 1)
    return [shapes.narrow(pooled, 0, 0, bags), *for_gradients]
