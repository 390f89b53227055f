"""Rearranging tensors, in the fewest ops. Constants are folded."""

import math
from collections.abc import Sequence

import sympy
import torch

from pippin.lowering import regions
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Region, Shape, Size, Span, Value, is_static, plain
from pippin.package.program import Operation
from pippin.package.types import MAX_RANK, DType, Target

# Broadcasts and other growth of constants are stored up to this size, and computed beyond it.
MOST_GROWN_CONSTANT = 1 << 22
_MOST_INTERLEAVED = 16


def volume(shape: Sequence[Size]) -> Size:
    return plain(math.prod(shape))


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    """`shape` with any number of sizes in the place of one."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def unreshaped(x: Value) -> Value:
    inputs = x.made_by("reshape", "expand_dims", "squeeze")
    return unreshaped(inputs["x"]) if inputs else x


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """Reshapes to sizes that are all spelled out: no -1."""
    b, shape = x.builder, tuple(map(plain, shape))
    if x.shape == shape:
        return x
    if (source := unreshaped(x)) is not x:
        return reshape(source, shape)
    if (uniform := _uniform(x)) is not None:
        return expand(uniform, shape)
    if x.is_constant and is_static(*shape):
        return b.fold(lambda data: data.reshape(shape), x, shape=shape)
    if (woven := _interleaved(x, shape)) is not None:
        return woven
    if len(shape) > MAX_RANK:
        return seen_as(x, shape)

    flexible = sum(not is_static(size) for size in shape)
    if (flexible > 1 or not x.rank or not shape) and x.rank <= MAX_RANK:
        # These two need no sizes computed, and take rank 0.
        if added := _extra_unit_axes(shape, x.shape):
            return b.emit("expand_dims", x=x, axes=added)
        if removed := _extra_unit_axes(x.shape, shape):
            return b.emit("squeeze", x=x, axes=removed)
    return _emit_reshape(x, shape)


def _interleaved(x: Value, shape: Shape) -> Value | None:
    """One concat for a broadcast axis merged into the one before it, as for repeated key heads."""
    inputs = x.made_by("tile")
    if not inputs or x.unexpanded is None or x.dtype is not DType.FP32:
        return None
    axis, *others = (axis for axis, count in enumerate(inputs["reps"]) if count != 1)
    copies, single = x.shape[axis], replaced(x.shape, axis)
    if others or not axis or copies not in range(_MOST_INTERLEAVED + 1):
        return None
    if shape != replaced(single, axis - 1, plain(single[axis - 1] * copies)):
        return None
    part = reshape(x.unexpanded, single)
    if single[axis - 1] == 1:
        return expand(part, shape)
    woven = x.builder.emit("concat", values=[part] * copies, axis=axis - 1, interleave=True)
    return settle(woven, shape)


def seen_as(x: Value, shape: Sequence[Size]) -> Value:
    """A reshape to a rank that Core ML lacks. Its users look through it, and leave it dead."""
    (result,) = x.builder.append(Operation("reshape", {"x": (x.operand,)}, []), [(x.dtype, shape)])
    result.inputs = {"x": x}
    return result


def _emit_reshape(x: Value, shape: Shape) -> Value:
    """Writes -1 for the size that is dearest to compute, or that may be 0.

    Core ML reads a 0 as "copy this size from the input".
    """
    b = x.builder
    flexible = [axis for axis, size in enumerate(shape) if not is_static(size)]
    vanishing = [axis for axis in flexible if b.sizes.may_be_zero(shape[axis])]
    if len(vanishing) > 1:
        raise Unsupported(
            "it reshapes a tensor with several axes that can be empty at run time",
            "Raise the minimum of the Dim, or give these axes fixed sizes.",
        )
    written = shape
    if flexible:
        inferred = max(vanishing or flexible, key=lambda axis: sympy.count_ops(shape[axis]))
        written = replaced(shape, inferred, -1)
    return b.emit("reshape", x=x, shape=written, sized=shape)


def _uniform(x: Value) -> Value | None:
    """The one constant that `x` is a broadcast of, if it is."""
    source = x.unexpanded
    if source is None or not source.is_constant or volume(source.shape) != 1 or x.shape == ():
        return None
    return reshape(source, ()) if volume(x.shape) != 1 else None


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
    return reshape(x, replaced(x.shape, x.axis(axis)))


def with_rank(x: Value, rank: int) -> Value:
    """`x` with leading axes of size 1, up to `rank`."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def per_channel(vector: Value, rank: int) -> Value:
    """`vector` in the shape that broadcasts along axis 1 of a tensor of this rank."""
    return reshape(vector, (*vector.shape, *[1] * (rank - 2)))


def flatten(x: Value, first: int = 0, last: int = -1) -> Value:
    first, last = x.axis(first), x.axis(last) + 1
    return reshape(x, (*x.shape[:first], volume(x.shape[first:last]), *x.shape[last:]))


def around(x: Value, axis: int) -> Value:
    """`x` at rank 3: all that is before `axis`, the axis, and all that is after it."""
    return reshape(x, (volume(x.shape[:axis]), x.shape[axis], volume(x.shape[axis + 1 :])))


def permute(x: Value, order: Sequence[int]) -> Value:
    order = [x.axis(axis) for axis in order]
    if inputs := x.made_by("transpose"):
        return permute(inputs["x"], [inputs["perm"][axis] for axis in order])
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    keeps_order = moved == sorted(moved)
    if keeps_order and (shape == x.shape or sum(not is_static(size) for size in shape) < 2):
        return reshape(x, shape)
    if _uniform(x) is not None:
        return reshape(x, shape)
    if x.is_constant:
        return x.builder.fold(lambda data: data.permute(order), x, shape=shape)
    return x.builder.emit("transpose", x=x, perm=order)


def transpose(x: Value, first: int, second: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, order)


def move_axes(x: Value, axes: Sequence[int], place: int) -> Value:
    """Brings `axes` together, in the order given, with the first of them at `place`."""
    others = [axis for axis in range(x.rank) if axis not in axes]
    return permute(x, [*others[:place], *axes, *others[place:]])


def restore_axes(x: Value, axes: Sequence[int], place: int) -> Value:
    """Undoes `move_axes`."""
    others = [axis for axis in range(x.rank) if axis not in axes]
    order = [*others[:place], *axes, *others[place:]]
    return permute(x, [order.index(axis) for axis in range(x.rank)])


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """Broadcasts. Elementwise ops look through the result, so it often costs nothing."""
    b, shape = x.builder, tuple(map(plain, shape))
    if x.shape == shape:
        return x
    source = x if x.unexpanded is None else x.unexpanded
    padded = with_rank(source, len(shape))
    if padded.shape == shape:
        return padded
    if source.is_constant and is_static(*shape) and volume(shape) <= MOST_GROWN_CONSTANT:
        whole = b.fold(lambda data: data.expand(shape), padded, shape=shape)
    elif source.is_constant and volume(source.shape) == 1:
        # PyTorch's formula for the length of a slice of an empty axis can be negative.
        sizes = [b.sizes.maximum(size, 0) if b.sizes.may_be_zero(size) else size for size in shape]
        whole = b.emit("fill", shape=sizes, value=reshape(source, ()), sized=shape)
    else:
        repeats = [new if old == 1 else 1 for old, new in zip(padded.shape, shape, strict=True)]
        whole = tile(padded, repeats)
    whole.unexpanded = source
    return whole


def tile(x: Value, repeats: Sequence[Size]) -> Value:
    b = x.builder
    if all(count == 1 for count in repeats):
        return x
    # Core ML repeats at least once, so a count that may be 0 is made good by slicing.
    counts = [
        b.sizes.maximum(count, 1) if b.sizes.may_be_zero(count) else count for count in repeats
    ]
    shape = [plain(size * count) for size, count in zip(x.shape, counts, strict=True)]
    wanted = [plain(size * count) for size, count in zip(x.shape, repeats, strict=True)]
    tiled = b.emit("tile", x=x, reps=counts, sized=shape)
    return window(tiled, tuple(Span(0, size) for size in wanted))


def narrow(x: Value, axis: int, start: Size, stop: Size, step: int = 1) -> Value:
    """A slice whose bounds are in range and not negative."""
    return window(x, regions.along(x.shape, x.axis(axis), Span(start, stop, step)))


def pick(x: Value, axis: int, index: Size) -> Value:
    """One entry along `axis`, which is dropped. The index is in range and not negative."""
    axis = x.axis(axis)
    region = regions.along(x.shape, axis, Span(index, plain(index + 1)))
    # The result needs a reshape anyway, so an earlier one can be looked through for free.
    picked = window(*(_in_source(unreshaped(x), region, x.shape) or (x, region)))
    return reshape(picked, replaced(x.shape, axis))


def window(x: Value, region: Region) -> Value:
    b, cut, shape = x.builder, regions.cut_axes(region, x.shape), regions.shape_of(region)
    if not cut:
        return x
    if 0 in shape:
        return b.empty(x.dtype, shape)
    if (uniform := _uniform(x)) is not None:
        return expand(uniform, shape)
    if x.is_constant and all(is_static(*span) for span in region):
        return b.fold(lambda data: data[tuple(slice(*span) for span in region)], x, shape=shape)
    if x.rank > MAX_RANK:
        for axis in cut:
            part = narrow(around(x, axis), 1, *region[axis])
            x = reshape(part, replaced(x.shape, axis, shape[axis]))
        return x
    if (inputs := x.made_by("slice_update")) and x.region == region:
        return inputs["update"]
    if outer := _in_source(x, region, x.shape) or _in_one_part(x, region):
        return reshape(window(*outer), shape)
    if single := [axis for axis in cut if x.shape[axis] == 1 and not is_static(shape[axis])]:
        # Apple's type inference takes any slice of an axis of size 1 to have size 1.
        x = tile(x, [2 if axis in single else 1 for axis in range(x.rank)])
    sliced = b.emit("slice_by_index", x=x, **regions.parameters(region, x.shape, from_end=True))
    sliced.region = region
    return settle(sliced, shape)


def _in_source(x: Value, region: Region, shape: Shape) -> tuple[Value, Region] | None:
    """If `x` is a slice: what it is cut from, and where `region` of it, seen as `shape`, lies."""
    inputs = x.made_by("slice_by_index")
    combined = regions.nested(x.region, region, shape) if inputs and x.region else None
    return (inputs["x"], combined) if inputs and combined else None


def _in_one_part(x: Value, region: Region) -> tuple[Value, Region] | None:
    """If `x` is a concatenation: the part that holds all of `region`, and where in it that is."""
    inputs = x.made_by("concat")
    if not inputs or inputs.get("interleave") or not inputs["values"][0].rank:
        return None
    axis, offset = x.axis(inputs["axis"]), 0
    for part in inputs["values"]:
        start, stop = (plain(bound - offset) for bound in region[axis][:2])
        room = plain(part.shape[axis] - stop)
        if is_static(start, room) and min(start, room) >= 0:
            return part, (*region[:axis], Span(start, stop, region[axis].step), *region[axis + 1 :])
        offset += part.shape[axis]
    return None


def update(x: Value, axis: int, start: Size, stop: Size, part: Value, step: int = 1) -> Value:
    """`x` with `part` written over a slice whose bounds are in range and not negative."""
    return overwrite(x, regions.along(x.shape, x.axis(axis), Span(start, stop, step)), part)


def overwrite(x: Value, region: Region, part: Value) -> Value:
    b, cut, shape = x.builder, regions.cut_axes(region, x.shape), regions.shape_of(region)
    if 0 in shape:
        return x
    part = expand(b.cast(part, x.dtype), shape)
    if not cut:
        return part
    # Apple's tests of slice_update with a stride fail.
    is_dense = all(span.step == 1 for span in region)
    if b.target >= Target.IOS18 and x.rank <= MAX_RANK and is_dense:
        return _slice_update(x, region, part)

    axis, span = cut[0], region[cut[0]]
    if len(cut) > 1:
        inner = (*region[:axis], Span(0, span.length), *region[axis + 1 :])
        part = overwrite(narrow(x, axis, *span), inner, part)
    if x.rank > MAX_RANK:
        merged = update(around(x, axis), 1, span.start, span.stop, around(part, axis), span.step)
        return reshape(merged, x.shape)
    if is_dense and is_static(*span, *x.shape):
        before, after = narrow(x, axis, 0, span.start), narrow(x, axis, span.stop, x.shape[axis])
        return concat([before, part, after], axis)
    data, updates = b.promote(x, part, at_least=DType.INT32)
    places = b.iota(span.length) * span.step + span.start
    written = b.emit(
        "scatter", data=data, indices=places, updates=updates, axis=axis, mode="update"
    )
    return b.cast(written, x.dtype)


def _slice_update(x: Value, region: Region, part: Value) -> Value:
    """Emits `slice_update`. One within another, from `x[i][:, a:b] = v`, becomes a single op."""
    inner = unreshaped(part)
    if (inputs := inner.made_by("slice_update")) and inner.region and inputs["x"].rank:
        old = unreshaped(inputs["x"])
        source = old.made_by("slice_by_index")
        is_same_part = source and source["x"] is x and old.region == region
        if is_same_part and (combined := regions.nested(region, inner.region, inner.shape)):
            return _slice_update(x, combined, reshape(inputs["update"], regions.shape_of(combined)))
    bounds = regions.parameters(region, x.shape, from_end=False)
    result = x.builder.emit("slice_update", x=x, update=part, **bounds)
    result.region = region
    return result


def concat(values: Sequence[Value], axis: int) -> Value:
    b = values[0].builder
    # Core ML fails on an empty operand.
    parts = [value for value in b.promote(*values) if 0 not in value.shape] or [values[0]]
    if len(parts) == 1:
        return parts[0]
    axis = parts[0].axis(axis)
    shape = replaced(parts[0].shape, axis, plain(sum(part.shape[axis] for part in parts)))
    if all(part.is_constant for part in parts):
        return b.fold(lambda *data: torch.cat(data, axis), *parts, shape=shape)
    if not any(b.sizes.may_be_zero(size) for part in parts for size in part.shape):
        return settle(b.emit("concat", values=parts, axis=axis), shape)
    joined, start = b.full(shape, 0, parts[0].dtype), 0
    for part in parts:
        stop = plain(start + part.shape[axis])
        joined, start = update(joined, axis, start, stop, part), stop
    return joined


def stack(values: Sequence[Value], axis: int) -> Value:
    b = values[0].builder
    parts = b.promote(*values)
    axis %= parts[0].rank + 1
    is_constant = all(part.is_constant for part in parts)
    if len(parts) == 1 or is_constant or any(map(b.sizes.may_be_zero, parts[0].shape)):
        return concat([unsqueeze(part, axis) for part in parts], axis)
    shape = (*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:])
    return settle(b.emit("stack", values=parts, axis=axis), shape)


def settle(x: Value, shape: Sequence[Size]) -> Value:
    """Gives `x` a shape that the caller knows better than Apple's type inference does."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    pairs = list(zip(x.shape, shape, strict=False))
    if x.rank != len(shape) or any(is_static(old, new) and old != new for old, new in pairs):
        raise AssertionError(f"lowered to shape {x.shape}, but expected {shape}")
    shape = tuple(old if is_static(old) else new for old, new in pairs)
    if x.rank <= MAX_RANK and any(is_static(new) and not is_static(old) for old, new in pairs):
        # A declared type must be what a device would infer, so a reshape states the lost size.
        known = [
            new if x.builder.sizes.knows(new) else old
            for old, new in zip(x.shape, shape, strict=True)
        ]
        x = _emit_reshape(x, tuple(known))
    x.shape = shape
    x.builder.sizes.learn(x)
    return x
