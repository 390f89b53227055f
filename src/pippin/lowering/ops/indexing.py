"""Reading by index, and PyTorch's advanced indexing in both directions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import ops

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.high_rank import ELEMENTWISE
from pippin.lowering.registry import lowers
from pippin.lowering.shapes import flatten, replaced, reshape
from pippin.lowering.value import Shape, Size, Value
from pippin.package.types import DType

aten = ops.aten

# An integer division could meet a zero that a mask was there to keep out.
_SAFE_EVERYWHERE = [op_type for op_type in ELEMENTWISE if op_type not in ("floor_div", "mod")]


@lowers(aten.embedding)
def embedding(b: Builder, table: Value, ids: Value, *_: Any) -> Value:
    return indices.take(table, 0, ids)


@lowers(aten.index_select)
def index_select(b: Builder, x: Value, dim: int, index: Value) -> Value:
    found = indices.take(shapes.with_rank(x, 1), dim, flatten(index))
    return found if x.rank else reshape(found, ())


@lowers(aten.gather)
def gather(b: Builder, x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    found = indices.take_along(shapes.with_rank(x, 1), dim, shapes.with_rank(index, 1))
    return reshape(found, index.shape)


@lowers(aten.take_along_dim)
def take_along_dim(b: Builder, x: Value, index: Value, dim: int | None) -> Value:
    if dim is None or not x.rank:
        return reshape(take(b, x, flatten(index)), b.result.shape)
    axis, shape = x.axis(dim), b.result.shape
    x = shapes.expand(x, replaced(shape, axis, x.shape[axis]))
    return indices.take_along(x, axis, shapes.expand(indices.wrap(index, x.shape[axis]), shape))


@lowers(aten.take)
def take(b: Builder, x: Value, index: Value) -> Value:
    return indices.take(flatten(x), 0, indices.wrap(index, shapes.volume(x.shape)))


@dataclass(frozen=True)
class Subscript:
    """`x[..., i, :, j]`, seen as one index into one axis: the indexed axes, moved and merged."""

    shape: Shape
    axes: list[int]
    parts: list[Value]
    """One for each index tensor. A mask is flat, and integers are not negative."""
    sizes: list[Size]
    """How many positions each part chooses from."""

    @classmethod
    def of(cls, b: Builder, x: Value, given: Sequence[Value | None]) -> "Subscript":
        nodes: Any = b.node.args[1]
        axes: list[int] = []
        parts, sizes, axis = [], [], 0
        for index, node in zip(given, nodes, strict=True):
            if index is None:
                axis += 1
                continue
            # PyTorch takes uint8 for a mask too.
            is_mask = node.meta["val"].dtype.itemsize == 1
            covered = range(axis, axis + (index.rank if is_mask else 1))
            size = shapes.volume([x.shape[dim] for dim in covered])
            mask = flatten(b.cast(index, DType.BOOL)) if is_mask else None
            parts.append(indices.wrap(index, size) if mask is None else mask)
            sizes.append(size)
            axes += covered
            axis = covered.stop
        return cls(x.shape, axes, parts, sizes)

    @property
    def place(self) -> int:
        """Where PyTorch puts the axes of the index: in front, unless the indexed axes adjoin."""
        adjoin = self.axes and self.axes[-1] - self.axes[0] == len(self.axes) - 1
        return self.axes[0] if adjoin else 0

    @property
    def masks(self) -> list[Value]:
        return [part for part in self.parts if part.dtype is DType.BOOL]

    def index(self) -> Value:
        return indices.linear(self.parts, self.sizes)

    def with_masks_as(self, convert: Callable[[Value], Value]) -> "Subscript":
        parts = [convert(part) if part.dtype is DType.BOOL else part for part in self.parts]
        return replace(self, parts=parts)

    def rows(self, x: Value) -> Value:
        moved = shapes.move_axes(x, self.axes, self.place)
        after = moved.shape[self.place + len(self.axes) :]
        return reshape(moved, (*moved.shape[: self.place], shapes.volume(self.sizes), *after))

    def restore(self, rows: Value) -> Value:
        indexed = [self.shape[axis] for axis in self.axes]
        moved = reshape(rows, replaced(rows.shape, self.place, *indexed))
        return shapes.restore_axes(moved, self.axes, self.place)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Builder, x: Value, given: list[Value | None]) -> Value:
    subscript = Subscript.of(b, x, given).with_masks_as(indices.true_positions)
    if any(0 in part.shape for part in subscript.parts):
        return b.empty(x.dtype, [size if b.sizes.knows(size) else 0 for size in b.result.shape])
    return indices.take(subscript.rows(x), subscript.place, subscript.index())


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(
    b: Builder, x: Value, given: list[Value | None], values: Value, accumulate: bool
) -> Value:
    subscript = Subscript.of(b, x, given).with_masks_as(
        lambda mask: indices.true_positions(mask) if mask.is_constant and len(given) > 1 else mask
    )
    if any(0 in value.shape for value in (values, *subscript.parts)):
        return x
    rows, axis = subscript.rows(x), subscript.place
    rank = rows.rank - 1 + max(part.rank for part in subscript.parts)
    values = b.cast(values, x.dtype)
    values = reshape(values, ((1,) * rank + values.shape)[values.rank :])
    mode = "add" if accumulate else "update"
    if not subscript.masks:
        return subscript.restore(indices.put(rows, axis, subscript.index(), values, mode))
    mask, *others = subscript.parts
    spread = None if others else _spread(values, axis, mask)
    if spread is None:
        return subscript.restore(_put_beside_masks(b, rows, subscript, values, mode))
    mask = reshape(mask, mask.shape + (1,) * (rows.rank - 1 - axis))
    return subscript.restore(b.where(mask, rows + spread if accumulate else spread, rows))


def _spread(values: Value, axis: int, mask: Value) -> Value | None:
    """`values` laid out along all of a flat mask, with no size left to the data."""
    if not values.builder.sizes.may_be_zero(values.shape[axis]):
        return indices.deal(values, axis, mask)
    everywhere = _unselected(values, indices.true_positions(mask))
    if everywhere is None:
        return None
    everywhere = shapes.with_rank(everywhere, values.rank)
    return everywhere if everywhere.shape[axis] in (1, *mask.shape) else None


def _unselected(value: Value, places: Value) -> Value | None:
    """`f(x)`, if `value` is `f(x[mask])` for an elementwise `f`, as in `x[mask] += 1`."""
    b = value.builder
    if not any(map(b.sizes.may_be_zero, value.shape)):
        return value
    if value.unexpanded is not None:
        return _unselected(value.unexpanded, places)
    if (inputs := value.made_by("gather")) and inputs["indices"] is places:
        return inputs["x"]
    inputs = value.made_by(*_SAFE_EVERYWHERE)
    if not inputs or not value.producer:
        return None
    operands: dict[str, Any] = {
        name: _unselected(item, places) for name, item in inputs.items() if isinstance(item, Value)
    }
    if any(operand is None for operand in operands.values()):
        return None
    if value.made_by("select"):
        return b.where(operands["cond"], operands["a"], operands["b"])
    return b.emit(value.producer.type, **inputs | operands)


def _put_beside_masks(
    b: Builder, rows: Value, subscript: Subscript, values: Value, mode: str
) -> Value:
    """`index_put` with masks among the indices. Each stands for its true positions."""
    axis = subscript.place
    integers = [part for part in subscript.parts if part.dtype is not DType.BOOL]
    last = axis + max(part.rank for part in subscript.parts) - 1
    (length,) = shapes.broadcast_shapes([values.shape[last]], *(i.shape[-1:] for i in integers))
    # If nothing else says how long the list is, there is a slot for each position of the mask.
    slots = length
    if length == 1:
        slots = functools.reduce(b.sizes.maximum, (mask.shape[0] for mask in subscript.masks))
    turns = b.iota(slots)

    def listed(mask: Value) -> Value:
        # A list of one broadcasts.
        final = b.elementwise("maximum", indices.count(mask, 0) - 1, 0)
        return indices.take(indices.true_first(mask), 0, b.elementwise("minimum", turns, final))

    places = subscript.with_masks_as(listed).index()
    if length != 1:
        return indices.put(rows, axis, places, values, mode)

    counts = [indices.count(mask, 0) for mask in subscript.masks]
    most, least = (
        functools.reduce(functools.partial(b.elementwise, op), counts)
        for op in ("maximum", "minimum")
    )
    # Unused slots write to a spare row, which is then cut off.
    size = rows.shape[axis]
    places = b.where((turns < most) & (least > 0), places, size)
    padded = shapes.concat([rows, shapes.narrow(rows, axis, 0, 1)], axis)
    return shapes.narrow(indices.put(padded, axis, places, values, mode), axis, 0, size)
