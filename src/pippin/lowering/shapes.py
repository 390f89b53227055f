"""Rearranging tensors, in the fewest ops. Constants are folded."""

from collections.abc import Sequence

import torch
from torch.utils._sympy.functions import FloorDiv

from pippin.lowering.value import Shape, Size, Value, is_static, plain
from pippin.package.types import MAX_RANK

# Broadcasts and other growth of constants are stored up to this size, and computed beyond it.
MOST_GROWN_CONSTANT = 1 << 22


def floor_divide(size: Size, divisor: Size) -> Size:
    return size // divisor if is_static(size, divisor) else plain(FloorDiv(size, divisor))


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """`shape` has every size spelled out: no -1."""
    b, shape = x.builder, tuple(map(plain, shape))
    if x.shape == shape:
        return x
    if inputs := x.made_by("reshape", "expand_dims", "squeeze"):
        return reshape(inputs["x"], shape)
    if x.is_constant and is_static(*shape):
        return b.fold(lambda data: data.reshape(shape), x, shape=shape)

    flexible = sum(not is_static(size) for size in shape)
    if (flexible > 1 or not x.rank or not shape) and max(x.rank, len(shape)) <= MAX_RANK:
        # These two need no sizes computed, and take rank 0.
        if added := _extra_unit_axes(shape, x.shape):
            return b.emit("expand_dims", x=x, axes=added)
        if removed := _extra_unit_axes(x.shape, shape):
            return b.emit("squeeze", x=x, axes=removed)
    written = [size if is_static(size) or flexible > 1 else -1 for size in shape]
    return b.emit("reshape", x=x, shape=written, sized=shape)


def _extra_unit_axes(longer: Shape, shorter: Shape) -> list[int]:
    """The axes of size 1 whose removal turns `longer` into `shorter`; none if that cannot."""
    remaining, extra = list(shorter), []
    for axis, size in enumerate(longer):
        if remaining and size == remaining[0]:
            remaining.pop(0)
        elif size == 1:
            extra.append(axis)
        else:
            return []
    return [] if remaining else extra


def unsqueeze(x: Value, axis: int) -> Value:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axis: int) -> Value:
    axis = x.axis(axis)
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def with_rank(x: Value, rank: int) -> Value:
    """`x` with leading axes of size 1, up to `rank`."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def per_channel(vector: Value, rank: int) -> Value:
    """`vector` in the shape that broadcasts along axis 1 of a tensor of this rank."""
    return reshape(vector, (*vector.shape, *[1] * (rank - 2)))


def permute(x: Value, order: Sequence[int]) -> Value:
    order = [x.axis(axis) for axis in order]
    if inputs := x.made_by("transpose"):
        return permute(inputs["x"], [inputs["perm"][axis] for axis in order])
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved) and (shape == x.shape or sum(not is_static(s) for s in shape) < 2):
        return reshape(x, shape)
    if x.is_constant:
        return x.builder.fold(lambda data: data.permute(order), x, shape=shape)
    return x.builder.emit("transpose", x=x, perm=order)


def transpose(x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, order)


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """Broadcasts. Elementwise ops look through the result, so it often costs nothing."""
    b, shape = x.builder, tuple(map(plain, shape))
    if x.shape == shape:
        return x
    source = x if x.unexpanded is None else x.unexpanded
    padded = with_rank(source, len(shape))
    if padded.shape == shape:
        return padded
    if (
        source.is_constant
        and is_static(*shape)
        and torch.Size(shape).numel() <= MOST_GROWN_CONSTANT
    ):
        whole = b.fold(lambda data: data.expand(shape), padded, shape=shape)
    elif source.is_constant and set(source.shape) <= {1}:
        whole = b.emit("fill", shape=shape, value=reshape(source, ()), sized=shape)
    else:
        repeats = [new if old == 1 else 1 for old, new in zip(padded.shape, shape, strict=True)]
        whole = b.emit("tile", x=padded, reps=repeats, sized=shape)
    whole.unexpanded = source
    return whole


def narrow(x: Value, axis: int, start: Size, stop: Size, step: int = 1) -> Value:
    """A slice whose bounds are in range and not negative."""
    b, axis = x.builder, x.axis(axis)
    from_start, to_end = start == 0, stop == x.shape[axis]
    if from_start and to_end and step == 1:
        return x
    length = floor_divide(plain(stop - start + step - 1), step)
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    if x.is_constant and is_static(start, stop):
        where = (slice(None),) * axis + (slice(start, stop, step),)
        return b.fold(lambda data: data[where], x, shape=shape)

    def at_axis(entry: object, elsewhere: object) -> list[object]:
        return [entry if index == axis else elsewhere for index in range(x.rank)]

    sliced = b.emit(
        "slice_by_index",
        x=x,
        begin=at_axis(start, 0),
        end=at_axis(0 if to_end else stop, 0),
        stride=at_axis(step, 1),
        begin_mask=at_axis(from_start, True),
        end_mask=at_axis(to_end, True),
        squeeze_mask=[False] * x.rank,
    )
    return settle(sliced, shape)


def concat(values: Sequence[Value], axis: int) -> Value:
    b = values[0].builder
    # Core ML fails on an empty operand.
    parts = [value for value in b.promote(*values) if 0 not in value.shape] or [values[0]]
    if len(parts) == 1:
        return parts[0]
    axis = parts[0].axis(axis)
    length = plain(sum(part.shape[axis] for part in parts))
    shape = (*parts[0].shape[:axis], length, *parts[0].shape[axis + 1 :])
    if all(part.is_constant for part in parts):
        return b.fold(lambda *data: torch.cat(data, axis), *parts, shape=shape)
    return settle(b.emit("concat", values=parts, axis=axis), shape)


def settle(x: Value, shape: Sequence[Size]) -> Value:
    """`x`, whose shape the caller knows better than Apple's type inference does."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    pairs = list(zip(x.shape, shape, strict=False))
    if x.rank != len(shape) or any(is_static(old, new) and old != new for old, new in pairs):
        raise AssertionError(f"lowered to shape {x.shape}, but expected {shape}")
    shape = tuple(old if is_static(old) else new for old, new in pairs)
    if any(is_static(new) and not is_static(old) for old, new in pairs):
        # A declared type must be what a device would infer, so a reshape states the lost size.
        return x.builder.emit("reshape", x=x, shape=shape, sized=shape)
    x.shape = shape
    x.builder.sizes.learn(x)
    return x
