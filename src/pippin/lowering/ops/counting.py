"""Histograms, segments, and ops whose result has a size that depends on the data.

Such a size needs no special type in Core ML, but it keeps what follows off the Neural Engine, and
`check` warns of it.
"""

from typing import Any

from torch import ops

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.sorting import order_of, run_starts, search
from pippin.lowering.registry import lowers
from pippin.lowering.shapes import flatten, reshape
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Scalar, Size, Value
from pippin.package.types import DType

aten = ops.aten


def _length(b: Builder, axis: int, computed: Any) -> Size:
    """A size of the result. If only the data gives it, `computed()` is how."""
    size = b.result.shape[axis]
    if not b.sizes.knows(size):
        b.sizes.bind(size, computed())
    return size


def _extreme(op_type: str, x: Value) -> Value:
    return x.builder.emit(op_type, x=flatten(x), axes=[0], keep_dims=False)


def _tally(length: Size, places: Value, weights: Value) -> Value:
    zeros = places.builder.full((length,), 0, weights.dtype)
    return indices.put(zeros, 0, places, weights, "add")


@lowers(aten.one_hot)
def one_hot(b: Builder, x: Value, classes: Size) -> Value:
    classes = _length(b, -1, lambda: _extreme("reduce_max", x) + 1)
    return b.elementwise("equal", shapes.unsqueeze(x, -1), b.iota(classes))


@lowers(aten.bincount)
def bincount(b: Builder, x: Value, weights: Value | None, least: Size) -> Value:
    length = _length(b, 0, lambda: b.elementwise("maximum", _extreme("reduce_max", x) + 1, least))
    return _tally(length, x, b.value(1) if weights is None else weights)


@lowers(aten.histc)
def histc(b: Builder, x: Value, bins: int, least: Scalar, most: Scalar) -> Value:
    with b.exact():
        x = b.cast(flatten(x), DType.FP32)
        low, high = b.value(least), b.value(most)
        if least == most:
            low, high = _extreme("reduce_min", x), _extreme("reduce_max", x)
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
    if not x.rank:
        raise Unsupported("its result has no columns", "Give the tensor an axis first.")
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
    """Of each run of equal entries: its value; then each entry's run; then each run's length."""
    starts = run_starts(x, 0)
    firsts = indices.true_positions(starts | (b.iota(x.shape[0]) < 1))
    runs = indices.running_count(starts)
    return [indices.take(x, 0, firsts), runs, _tally(firsts.shape[0], runs, b.value(1))]


def _asked_for(b: Builder, found: list[Value], shape: Any) -> list[Value]:
    values, runs, counts = found
    return [values, reshape(runs, shape), counts][: len(b.results)]


@lowers(aten.unique_consecutive)
def unique_consecutive(b: Builder, x: Value, _inverse: bool, _counts: bool, dim: Any) -> Any:
    if dim is not None and x.rank > 1:
        return NotImplemented
    return _asked_for(b, _runs(b, flatten(x)), x.shape)


@lowers(aten._unique2, aten._unique)
def unique(b: Builder, x: Value, *_: bool) -> list[Value]:
    (flat,) = b.promote(flatten(x), at_least=DType.INT32)
    order = order_of(flat, 0)
    values, runs, counts = _runs(b, indices.take(flat, 0, order))
    return _asked_for(b, [values, indices.put(runs, 0, order, runs), counts], x.shape)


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
