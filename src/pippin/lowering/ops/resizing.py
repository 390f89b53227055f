"""`interpolate`: Core ML's ops where they sample the same points as PyTorch, else axis by axis."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
from torch import ops

from pippin.lowering import formulas, indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops import windows
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Size, Value, floor_divide, is_static, plain
from pippin.package.types import DType

aten = ops.aten

# Up to this height plus width, PyTorch's `nearest` ignores a factor that copies or doubles an axis.
_SMALL_IMAGE = 128


class Stretch(NamedTuple):
    """How one axis changes."""

    size: Size
    length: Size
    scale: float | None
    """The user's factor. PyTorch samples by it, even where the new length was rounded."""

    @property
    def is_even(self) -> bool:
        """Whether the samples divide the whole axis into equal parts."""
        if self.scale is None or float(self.scale).is_integer():
            return True
        return is_static(self.size, self.length) and self.size * self.scale == self.length

    @property
    def whole_factor(self) -> int | None:
        factor = sympy.Rational(self.scale) if self.scale else sympy.S(self.length) / self.size
        return int(factor) if factor.is_Integer else None

    def step(self, b: Builder, align_corners: bool = False) -> Value:
        """The distance between samples, rounded as PyTorch rounds it."""
        if align_corners:
            return b.value(plain(self.size - 1)) / b.sizes.maximum(plain(self.length - 1), 1)
        return b.value(1 / self.scale) if self.scale else b.value(self.size) / self.length

    def copying_step(self, b: Builder, align_corners: bool) -> Value:
        """Some modes copy an axis whose size stays the same, whatever the factor."""
        step = self.step(b, align_corners)
        if self.is_even:
            return step
        return b.where(formulas.equal(b.value(self.size), self.length), 1.0, step)


class Filter(NamedTuple):
    taps: int
    weight: Callable[[Value], Value]
    """Of a tap, by its distance from the sample."""


def triangle(distance: Value) -> Value:
    return formulas.clamp(1 - distance, 0, None)


def cubic(distance: Value, sharpness: float = -0.75) -> Value:
    near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return near * (distance < 1) + far * ((distance >= 1) & (distance < 2))


def _lanczos(distance: Value) -> Value:
    b = distance.builder
    angle = formulas.clamp(distance, 1e-6, None) * math.pi
    return b.unary("sin", angle) * b.unary("sin", angle / 3) * 3 / (angle * angle) * (distance < 3)


LINEAR, CUBIC = Filter(2, triangle), Filter(4, cubic)


def nearest(offset: float, b: Builder, x: Value, _: Any, *scales: Any) -> Value:
    stretches = _stretches(b, x, scales)
    counts = b.result.shape[2:]
    if not offset and len(counts) == 2 and b.sizes.is_at_most(sum(counts), _SMALL_IMAGE):
        stretches = [
            each._replace(scale=None) if each.length in (each.size, 2 * each.size) else each
            for each in stretches
        ]
    factors = [stretch.whole_factor for stretch in stretches]
    if x.dtype is DType.FP32 and len(factors) <= 2 and all(factors):
        return _by_factors("upsample_nearest_neighbor", x, factors)
    for axis, stretch in enumerate(stretches, 2):
        if stretch.whole_factor != 1:
            with b.exact():
                places = b.cast((b.iota(stretch.length) + offset) * stretch.step(b), DType.INT32)
            x = indices.take(x, axis, formulas.clamp(places, None, plain(stretch.size - 1)))
    return x


def linear(b: Builder, x: Value, _: Any, align_corners: bool, *scales: Any) -> Value:
    _require_float(x)
    stretches = _stretches(b, x, scales)
    # Apple's formula for aligned corners divides by zero when there is one sample.
    fits = len(stretches) <= 2 and all(
        b.sizes.is_at_most(2, stretch.length) if align_corners else stretch.is_even
        for stretch in stretches
    )
    factors = [stretch.whole_factor for stretch in stretches]
    if fits and all(factors):
        return _by_factors("upsample_bilinear", x, factors, align_corners=align_corners)
    if fits and is_static(*b.result.shape[2:]):
        height, width = (1, *b.result.shape[2:])[-2:]
        mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS"
        sizes = {"target_size_height": height, "target_size_width": width}
        return _as_image("resize_bilinear", x, sampling_mode=mode, **sizes)
    return _separable(x, stretches, functools.partial(_taps, b, LINEAR, align_corners))


def bicubic(b: Builder, x: Value, _: Any, align_corners: bool, *scales: Any) -> Value:
    _require_float(x)
    taps = functools.partial(_taps, b, CUBIC, align_corners)
    return _separable(x, _stretches(b, x, scales), taps)


def antialiased(kind: Filter, b: Builder, x: Value, _: Any, align: bool, *scales: Any) -> Value:
    _require_float(x)
    taps = functools.partial(_widened_taps, b, kind, align)
    return _separable(x, _stretches(b, x, scales), taps)


def _require_float(x: Value) -> None:
    if x.dtype is not DType.FP32:
        raise Unsupported("it blends integers in fixed point", "Cast the input to float.")


def _stretches(b: Builder, x: Value, scales: tuple[Any, ...]) -> list[Stretch]:
    """How each axis changes. Overloads take a scale for each, or one optional list of them."""
    axes = x.rank - 2
    if str(b.node.target).endswith(".vec"):
        scales = scales[0] or (None,) * axes
    if not all(scale is None or isinstance(scale, int | float) for scale in scales):
        raise Unsupported("its scale factor depends on a flexible size", "Pass size= instead.")
    return [Stretch(*axis) for axis in zip(x.shape[2:], b.result.shape[2:], scales, strict=True)]


def _by_factors(op_type: str, x: Value, factors: list[Any], **options: Any) -> Value:
    height, width = (1, *factors)[-2:]
    if height == width == 1:
        return x
    return _as_image(op_type, x, scale_factor_height=height, scale_factor_width=width, **options)


def _as_image(op_type: str, x: Value, **options: Any) -> Value:
    """Runs an op that takes two spatial axes, on one or two."""
    b, shape = x.builder, x.builder.result.shape
    if x.rank == 4:
        return b.emit(op_type, x=x, **options)
    resized = b.emit(op_type, x=shapes.unsqueeze(x, 2), **options)
    return shapes.squeeze(shapes.settle(resized, (*shape[:2], 1, shape[2])), 2)


def _separable(
    x: Value, stretches: list[Stretch], taps: Callable[[Stretch], tuple[Value, Value]]
) -> Value:
    for axis, stretch in enumerate(stretches, 2):
        if stretch.whole_factor != 1:
            with x.builder.exact():
                places, weights = taps(stretch)
            x = windows.weighted_sum(x, axis, places, weights)
    return x


def _taps(b: Builder, kind: Filter, align_corners: bool, stretch: Stretch) -> tuple[Value, Value]:
    """The places and weights that each sample reads. Taps beyond an edge repeat it."""
    index = windows.column(b, stretch.length)
    step = (
        stretch.step(b, align_corners) if kind is CUBIC else stretch.copying_step(b, align_corners)
    )
    centre = index * step if align_corners else (index + 0.5) * step - 0.5
    places = b.cast(b.unary("floor", centre), DType.INT32) + (
        b.iota(kind.taps) + 1 - kind.taps // 2
    )
    return formulas.clamp(places, 0, plain(stretch.size - 1)), kind.weight(abs(places - centre))


def _widened_taps(b: Builder, kind: Filter, align: bool, stretch: Stretch) -> tuple[Value, Value]:
    """As `_taps`, with the filter widened to shrink. Taps beyond an edge are left out."""
    step = stretch.copying_step(b, align)
    width = formulas.clamp(step, 1, None)
    centre = (windows.column(b, stretch.length) + 0.5) * step
    first = b.cast(b.unary("floor", centre - width * (kind.taps / 2) + 0.5), DType.INT32)
    if width.is_constant:
        taps = math.ceil(width.data().item() * kind.taps) + 1
    else:
        most = floor_divide(stretch.size, b.sizes.maximum(plain(stretch.length - 1), 1))
        taps = plain((most + 1) * kind.taps + 1)
    places = first + b.iota(taps)
    inside = formulas.clamp(places, 0, plain(stretch.size - 1))
    weights = kind.weight(abs(places + 0.5 - centre) / width) * formulas.equal(places, inside)
    if weights.is_constant:
        return inside, b.constant(weights.data() / weights.data().sum(1, keepdim=True))
    return inside, weights / b.emit("reduce_sum", x=weights, axes=[1], keep_dims=True)


lowers(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)(
    functools.partial(nearest, 0)
)
lowers(
    aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d
)(functools.partial(nearest, 0.5))
lowers(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)(linear)
lowers(aten.upsample_bicubic2d)(bicubic)
for _op, _kind in {
    aten._upsample_bilinear2d_aa: LINEAR,
    aten._upsample_bicubic2d_aa: Filter(4, functools.partial(cubic, sharpness=-0.5)),
    aten._upsample_lanczos2d_aa: Filter(6, _lanczos),
}.items():
    lowers(_op)(functools.partial(antialiased, _kind))
