"""`grid_sample` of images and volumes."""

import enum
import functools
import itertools
import operator

from torch import ops

from pippin.lowering import formulas, indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.resizing import CUBIC, LINEAR
from pippin.lowering.registry import lowers
from pippin.lowering.value import Size, Value, plain
from pippin.package.types import DType

aten = ops.aten

# In the order of PyTorch's codes.
Mode = enum.IntEnum("Mode", ["BILINEAR", "NEAREST", "BICUBIC"], start=0)
Padding = enum.IntEnum("Padding", ["ZEROS", "BORDER", "REFLECTION"], start=0)


@lowers(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(b: Builder, x: Value, grid: Value, mode: int, padding: int, align: bool) -> Value:
    # Core ML does not say how `resample` rounds a tie, nor how far out it reflects.
    if x.rank == 4 and mode == Mode.BILINEAR and padding != Padding.REFLECTION:
        return b.emit(
            "resample",
            x=x,
            coordinates=grid,
            sampling_mode="bilinear",
            padding_mode="constant" if padding == Padding.ZEROS else "border",
            padding_value=0.0,
            coordinates_mode="normalized_minus_one_to_one",
            align_corners=align,
        )
    sizes, points = x.shape[2:], shapes.flatten(grid, 1, -2)
    with b.exact():
        # The grid lists the innermost axis first.
        taps = [
            _taps(shapes.pick(points, 2, len(sizes) - 1 - axis), size, mode, padding, align)
            for axis, size in enumerate(sizes)
        ]
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        flat = indices.linear(places, sizes)
        found = b.emit("gather", x=shapes.flatten(x, 2), indices=flat, axis=2, batch_dims=1)
        weight = functools.reduce(operator.mul, weights)
        terms.append(found * (shapes.unsqueeze(weight, 1) if weight.rank else weight))
    return shapes.reshape(functools.reduce(operator.add, terms), b.result.shape)


def _taps(
    normalized: Value, size: Size, mode: int, padding: int, align: bool
) -> list[tuple[Value, Value]]:
    """The place and weight of each neighbour along one axis."""
    b, last = normalized.builder, plain(size - 1)
    centre = (normalized + 1) / 2 * last if align else ((normalized + 1) * size - 1) / 2
    if mode != Mode.BICUBIC:
        centre = _brought_inside(centre, size, padding, align)
    if mode == Mode.NEAREST:
        neighbours = [(formulas.round_to_even(centre), b.value(1.0))]
    else:
        kind = CUBIC if mode == Mode.BICUBIC else LINEAR
        below = b.unary("floor", centre)
        around = [below + (tap + 1 - kind.taps // 2) for tap in range(kind.taps)]
        neighbours = [(place, kind.weight(abs(place - centre))) for place in around]
    taps = []
    for place, weight in neighbours:
        if mode == Mode.BICUBIC:
            place = _brought_inside(place, size, padding, align)
        inside = formulas.clamp(place, 0, last)
        if padding == Padding.ZEROS:
            weight = weight * formulas.equal(place, inside)
        taps.append((b.cast(inside, DType.INT32), weight))
    return taps


def _brought_inside(place: Value, size: Size, padding: int, align: bool) -> Value:
    b, last = place.builder, plain(size - 1)
    if padding == Padding.REFLECTION:
        edge, span = (0, b.sizes.maximum(last, 1)) if align else (-0.5, size)
        distance, period = abs(place - edge), plain(2 * span)
        phase = distance - b.unary("floor", distance / period) * period
        place = b.elementwise("minimum", phase, b.value(period) - phase) + edge
    return place if padding == Padding.ZEROS else formulas.clamp(place, 0, last)
