"""Reading and writing at computed positions.

Core ML leaves a negative index undefined, so all but `wrap` take indices that are in range.
`gather_nd` and `scatter_nd` are not used: Apple's own test of `scatter_nd` fails, and one index
into merged axes does the same work.
"""

from collections.abc import Sequence

import torch

from pippin.lowering import shapes
from pippin.lowering.shapes import replaced, reshape
from pippin.lowering.value import Size, Span, Value, is_static
from pippin.package.types import MAX_RANK, DType

_POSITIONS = ("reduce_argmax", "reduce_argmin", "argsort", "non_zero", "shape")
# These give no negative number unless one of the named operands has one.
_KEEP_SIGN = {
    **dict.fromkeys(("reshape", "expand_dims", "squeeze", "transpose", "tile", "cast"), ("x",)),
    **dict.fromkeys(("slice_by_index", "gather", "gather_along_axis", "cumsum"), ("x",)),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "split", "reverse"), ("x",)),
    **dict.fromkeys(("add", "mul", "floor_div", "minimum"), ("x", "y")),
    "select": ("a", "b"),
    "range_1d": ("start", "step"),
}


def is_never_negative(item: Value | Size, depth: int = 8) -> bool:
    """Whether a look back over a few ops proves that no entry is negative."""
    if not isinstance(item, Value):
        return item >= 0 if isinstance(item, int) else bool(getattr(item, "is_nonnegative", False))
    if item.is_constant:
        return bool((item.data() >= 0).all())
    if item.dtype is DType.BOOL or item.made_by(*_POSITIONS):
        return True
    if item.producer is None or item.inputs is None or depth == 0:
        return False
    kind, inputs = item.producer.type, item.inputs
    if kind == "topk":
        return item.operand is item.producer.outputs[1]
    if kind == "maximum":
        return any(is_never_negative(inputs[name], depth - 1) for name in ("x", "y"))
    return kind in _KEEP_SIGN and all(
        is_never_negative(inputs[name], depth - 1) for name in _KEEP_SIGN[kind]
    )


def wrap(index: Value, size: Size) -> Value:
    """Counts negative indices from the end, as Python does."""
    b = index.builder
    if is_never_negative(index):
        return index
    if index.is_constant and is_static(size):
        return b.fold(lambda data: data.long() % size, index, shape=index.shape)
    return b.where(index < 0, index + size, index)


def linear(indices: Sequence[Value], sizes: Sequence[Size]) -> Value:
    """Indices into several axes, broadcast together, as one index into those axes merged."""
    merged = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        merged = merged * size + index
    return merged


def positions(x: Value, axis: int) -> Value:
    """0, 1, 2... along one axis of `x`, shaped to broadcast against it."""
    axis = x.axis(axis)
    counted = x.builder.iota(x.shape[axis])
    return reshape(counted, counted.shape + (1,) * (x.rank - 1 - axis))


def take(x: Value, axis: int, index: Value) -> Value:
    """Whole slices of `x`: the axes of `index` take the place of `axis`."""
    b, axis = x.builder, x.axis(axis)
    shape = replaced(x.shape, axis, *index.shape)
    if index.is_constant:
        if span := _as_span(index):
            return reshape(shapes.narrow(x, axis, *span), shape)
        if x.is_constant and shapes.volume(shape) <= shapes.MOST_GROWN_CONSTANT:
            before = (slice(None),) * axis
            return b.fold(lambda data, at: data[(*before, at.long())], x, index, shape=shape)
    if x.rank >= MAX_RANK and not index.rank:
        # Rank-5 data with a rank-0 index crashes devices.
        index = reshape(index, (1,))
    (data,) = b.promote(x, at_least=DType.INT32)
    found = b.emit("gather", x=data, indices=index, axis=axis)
    return reshape(b.cast(found, x.dtype), shape)


def _as_span(index: Value) -> Span | None:
    """The slice that constant indices amount to, if any. The Neural Engine can run a slice."""
    places = index.data().flatten().long()
    start = int(places[0])
    step = int(places[1]) - start if len(places) > 1 else 1
    if step > 0 and torch.equal(places, torch.arange(len(places)) * step + start):
        return Span(start, int(places[-1]) + 1, step)
    return None


def take_along(x: Value, axis: int, index: Value) -> Value:
    """`torch.gather`. On the other axes `index` may be shorter than `x`."""
    b, axis = x.builder, x.axis(axis)
    x = shapes.window(x, tuple(Span(0, n) for n in replaced(index.shape, axis, x.shape[axis])))
    if index.unexpanded is not None:
        row = shapes.with_rank(index.unexpanded, index.rank)
        if shapes.volume(row.shape) == index.shape[axis] == row.shape[axis]:
            return take(x, axis, shapes.flatten(row))
    (data,) = b.promote(x, at_least=DType.INT32)
    found = b.emit("gather_along_axis", x=data, indices=index, axis=axis)
    return b.cast(shapes.settle(found, index.shape), x.dtype)


def put(x: Value, axis: int, index: Value, updates: Value, mode: str = "update") -> Value:
    """Writes what `take` reads. `mode` is update, add, mul, max or min; `updates` broadcast."""
    b, axis = x.builder, x.axis(axis)
    if 0 in index.shape:
        return x
    updates = shapes.expand(b.cast(updates, x.dtype), replaced(x.shape, axis, *index.shape))
    places = shapes.flatten(index)
    updates = reshape(updates, replaced(x.shape, axis, *places.shape))
    if mode == "update" and places.is_constant and (span := _as_span(places)):
        return shapes.update(x, axis, span.start, span.stop, updates, span.step)
    data, updates = b.promote(x, updates, at_least=DType.INT32)
    written = b.emit("scatter", data=data, indices=places, updates=updates, axis=axis, mode=mode)
    return b.cast(written, x.dtype)


def put_along(x: Value, axis: int, index: Value, updates: Value, mode: str = "update") -> Value:
    """Writes what `take_along` reads."""
    b, axis = x.builder, x.axis(axis)
    if 0 in index.shape:
        return x
    updates = shapes.expand(b.cast(updates, x.dtype), index.shape)
    others = replaced(x.shape, axis)
    # Apple's type check wants the other sizes equal, which it cannot tell of flexible ones.
    if others == replaced(index.shape, axis) and is_static(*others):
        data, updates = b.promote(x, updates, at_least=DType.INT32)
        written = b.emit(
            "scatter_along_axis", data=data, indices=index, updates=updates, axis=axis, mode=mode
        )
        return b.cast(written, x.dtype)
    coordinates = [index if dim == axis else positions(index, dim) for dim in range(x.rank)]
    return reshape(put(shapes.flatten(x), 0, linear(coordinates, x.shape), updates, mode), x.shape)


def count(mask: Value, axis: int) -> Value:
    """How many entries along `axis` are true."""
    b, axis = mask.builder, mask.axis(axis)
    if mask.is_constant:
        shape = replaced(mask.shape, axis)
        return b.fold(lambda data: data.sum(axis), mask, shape=shape, dtype=DType.INT32)
    return b.emit("reduce_sum", x=b.cast(mask, DType.INT32), axes=[axis], keep_dims=False)


def running_count(mask: Value) -> Value:
    """How many entries of a flat mask are true, up to and including each."""
    b = mask.builder
    if mask.is_constant:
        return b.fold(lambda data: data.cumsum(0), mask, shape=mask.shape, dtype=DType.INT32)
    return b.emit("cumsum", x=b.cast(mask, DType.INT32), axis=0)


def deal(values: Value, axis: int, mask: Value) -> Value:
    """Gives each true position of a flat mask the next of `values` along `axis`."""
    if values.shape[axis] == 1:
        return values
    return take(values, axis, mask.builder.elementwise("maximum", running_count(mask) - 1, 0))


def true_first(mask: Value) -> Value:
    """Every position of a flat mask: the true ones in order, and then the rest."""
    b, (size,) = mask.builder, mask.shape
    keys = b.where(mask, b.iota(size), b.iota(size) + size)
    return b.emit("argsort", x=keys, axis=0, ascending=True)


def true_positions(mask: Value) -> Value:
    """Where a mask, read as flat, is true. The size depends on the data unless it is constant."""
    b, flat = mask.builder, shapes.flatten(mask)
    if flat.is_constant:
        return b.constant(flat.data().nonzero()[:, 0])
    found = b.emit("non_zero", x=flat)
    b.sizes.allow_zero(found.shape[0])
    return shapes.squeeze(found, 1)


def unravel(places: Value, shape: Sequence[Size]) -> list[Value]:
    """The inverse of `linear`."""
    coordinates = []
    for size in reversed(shape[1:]):
        quotient = places // size
        coordinates.append(places - quotient * size)
        places = quotient
    return [places, *reversed(coordinates)]
