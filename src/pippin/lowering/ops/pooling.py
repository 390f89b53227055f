"""Pooling: Core ML's ops where they mean the same as PyTorch's, and gathered windows elsewhere."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import ops

from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.constants import INT32
from pippin.lowering.ops import windows
from pippin.lowering.ops.convolution import padding_options, per_axis, unbatched
from pippin.lowering.ops.padding import Margins, pad_constant
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Size, Value, floor_divide, is_static, plain
from pippin.package.types import DType

aten = ops.aten


class Window(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def overhang(self, size: Size, count: Size, ceil_mode: bool) -> int:
        """How far past the padding the last window may reach. That is all `ceil_mode` does."""
        if not ceil_mode:
            return 0
        if is_static(size, count):
            return max(0, (count - 1) * self.stride + self.taps - size - 2 * self.padding)
        return min(self.stride - 1, self.taps - 1 - self.padding)

    def places(self, b: Builder, size: Size, count: Size) -> Value:
        """A tap that falls outside the input repeats the nearest one inside it."""
        start = windows.column(b, count) * self.stride - self.padding
        first = (b.elementwise("maximum", -start, 0) + (self.dilation - 1)) // self.dilation
        last = (plain(size - 1) - start) // self.dilation
        return start + formulas.clamp(b.iota(self.taps), first, last) * self.dilation


def _windows(axes: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[Window]:
    options = (per_axis(option, axes) for option in (kernel, stride or kernel, padding, dilation))
    return [Window(*entries) for entries in zip(*options, strict=True)]


def _overhangs(b: Builder, x: Value, moves: Sequence[Window], ceil_mode: bool) -> list[int]:
    return [
        window.overhang(x.shape[axis], b.result.shape[axis], ceil_mode)
        for axis, window in enumerate(moves, -len(moves))
    ]


def _pool(
    op_type: str, x: Value, moves: Sequence[Window], margins: Margins, **options: Any
) -> Value:
    b = x.builder
    pooled = b.emit(
        op_type,
        x=shapes.with_rank(x, len(moves) + 2),
        kernel_sizes=[window.taps for window in moves],
        strides=[window.stride for window in moves],
        **padding_options(margins),
        **options,
    )
    return unbatched(pooled, b.result.shape)


def avg_pool(
    axes: int,
    b: Builder,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    if x.dtype is not DType.FP32:
        raise Unsupported("Core ML averages only floats", "Cast the input to float.")
    moves = _windows(axes, kernel, stride, padding)
    overhangs = _overhangs(b, x, moves, ceil_mode)
    paddings = [window.padding for window in moves]
    exclude = divisor is None and (not count_padding or any(overhangs))
    if exclude and count_padding:
        # PyTorch counts the padding but not the overhang, and Core ML both or neither.
        x, paddings = pad_constant(x, [(n, n) for n in paddings]), [0] * axes
    margins = [(n, n + overhang) for n, overhang in zip(paddings, overhangs, strict=True)]
    mean = _pool("avg_pool", x, moves, margins, exclude_padding_from_average=exclude)
    return mean * (math.prod(window.taps for window in moves) / divisor) if divisor else mean


def max_pool(axes: int, b: Builder, x: Value, *options: Any) -> Value | list[Value]:
    *sizes, ceil_mode = options
    moves = _windows(axes, *sizes)
    pooled = None
    if x.dtype is DType.FP32 and all(window.dilation == 1 for window in moves):
        overhangs = _overhangs(b, x, moves, ceil_mode)
        margins = [(w.padding, w.padding + n) for w, n in zip(moves, overhangs, strict=True)]
        pooled = _pool("max_pool", x, moves, margins)
    return _maxima(
        x, axes, pooled, lambda axis: moves[axis].places(b, x.shape[axis], b.result.shape[axis])
    )


def adaptive_avg_pool(axes: int, b: Builder, x: Value, _: Any) -> Value:
    counts = b.result.shape[-axes:]
    if set(counts) != {1} and (moves := _even_windows(x, counts)):
        return _pool("avg_pool", x, moves, [(0, 0)] * axes)
    x = _reduce_whole_axes("reduce_mean", x, counts)
    for axis, count in enumerate(counts, -axes):
        if x.shape[axis] != count:
            with b.exact():
                places, start, stop = _adaptive_places(b, x.shape[axis], count)
                is_inside = b.iota(places.shape[1]) < stop - start
                weights = is_inside / (stop - start)
            x = windows.weighted_sum(x, axis, places, weights)
    return x


def adaptive_max_pool(axes: int, b: Builder, x: Value, _: Any) -> Value | list[Value]:
    counts = b.result.shape[-axes:]
    pooled = None
    if set(counts) == {1}:
        pooled = _reduce_whole_axes("reduce_max", x, counts)
    elif moves := _even_windows(x, counts):
        pooled = _pool("max_pool", x, moves, [(0, 0)] * axes)
    return _maxima(
        x, axes, pooled, lambda axis: _adaptive_places(b, x.shape[axis], counts[axis])[0]
    )


def _reduce_whole_axes(op_type: str, x: Value, counts: Sequence[Size]) -> Value:
    axes = [axis for axis, count in enumerate(counts, -len(counts)) if count == 1 != x.shape[axis]]
    return x.builder.emit(op_type, x=x, axes=axes, keep_dims=True) if axes else x


def _even_windows(x: Value, counts: Sequence[Size]) -> list[Window] | None:
    """The fixed windows that adaptive pooling comes to, when each count divides its size."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if all(size == count for size, count in pairs):
        return None
    if all(is_static(size, count) and size % count == 0 for size, count in pairs):
        return [Window(size // count, size // count) for size, count in pairs]
    return None


def _adaptive_places(b: Builder, size: Size, count: Size) -> tuple[Value, Value, Value]:
    """Each window's places, with the last repeated to fill its row; then its start and stop."""
    index = windows.column(b, count)
    start, stop = index * size // count, ((index + 1) * size + plain(count - 1)) // count
    longest = plain(floor_divide(plain(size + count - 1), count) + 1)
    return b.elementwise("minimum", start + b.iota(longest), stop - 1), start, stop


def _maxima(
    x: Value, axes: int, pooled: Value | None, places_along: Callable[[int], Value]
) -> Value | list[Value]:
    """Gathers what `pooled`, the result of a Core ML op if there is one, leaves to be found."""
    b, spatial = x.builder, x.shape[-axes:]
    has_indices = len(b.results) > 1
    if pooled is not None and not has_indices:
        return pooled
    if has_indices:
        indices = shapes.reshape(b.iota(math.prod(spatial)), spatial)
        indices = shapes.expand(indices, x.shape)
    for axis in range(-axes, 0):
        places = places_along(axis)
        taps = windows.gather(x, axis, places)
        if has_indices:
            # Of equal maxima PyTorch gives the first, while Core ML's argmax gives any.
            largest = b.emit("reduce_max", x=taps, axes=[2], keep_dims=True)
            is_best = (taps >= largest) | formulas.isnan(taps)
            best = b.where(is_best, windows.gather(indices, axis, places), INT32.max)
            indices = windows.reduce("reduce_min", best, indices, axis)
        x = windows.reduce("reduce_max", taps, x, axis)
    return [x if pooled is None else pooled, indices] if has_indices else x


for _axes in (1, 2, 3):
    for _lowering, _names in {
        avg_pool: ("avg_pool{}d",),
        max_pool: ("max_pool{}d", "max_pool{}d_with_indices"),
        adaptive_avg_pool: ("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d"),
        adaptive_max_pool: ("adaptive_max_pool{}d",),
    }.items():
        _found = (getattr(aten, name.format(_axes), None) for name in _names)
        lowers(*filter(None, _found))(functools.partial(_lowering, _axes))
