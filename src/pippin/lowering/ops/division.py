"""Quotients, remainders and rounding."""

from torch import ops

from pippin.lowering import formulas
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Value
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims

# Euclid's algorithm is slowest on Fibonacci numbers, and the 46th is the last that fits int32.
_MOST_EUCLID_STEPS = 46


@lowers(aten.floor, prims.floor)
def floor(b: Builder, x: Value) -> Value:
    return b.unary("floor", x) if x.dtype is DType.FP32 else x


@lowers(aten.ceil, prims.ceil)
def ceil(b: Builder, x: Value) -> Value:
    return b.unary("ceil", x) if x.dtype is DType.FP32 else x


@lowers(aten.trunc, prims.trunc)
def trunc(b: Builder, x: Value) -> Value:
    return formulas.truncate(x) if x.dtype is DType.FP32 else x


@lowers(aten.frac)
def frac(b: Builder, x: Value) -> Value:
    return x - formulas.truncate(x)


@lowers(aten.round, prims.round)
def round_(b: Builder, x: Value, *, decimals: int = 0) -> Value:
    if x.dtype is not DType.FP32:
        return x
    scale = 10.0 ** abs(decimals)
    with b.exact():
        if decimals < 0:
            return formulas.round_to_even(x / scale) * scale
        return formulas.round_to_even(x * scale) / scale


@lowers(aten.reciprocal, prims.reciprocal)
def reciprocal(b: Builder, x: Value) -> Value:
    return 1 / x


@lowers(aten.div, aten.divide, aten.true_divide)
def div(b: Builder, x: Value, y: Value | Scalar, *, rounding_mode: str | None = None) -> Value:
    x, y = b.promote(x, y, at_least=DType.INT32)
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    if x.dtype is DType.INT32:
        return abs(x) // abs(y) * (b.unary("sign", x) * b.unary("sign", y))
    with b.exact():
        return formulas.truncate(x / y)


@lowers(prims.div)
def div_keeping_dtype(b: Builder, x: Value, y: Value | Scalar) -> Value:
    return div(b, x, y, rounding_mode=None if b.result.dtype is DType.FP32 else "trunc")


@lowers(aten.floor_divide)
def floor_divide(b: Builder, x: Value, y: Value | Scalar) -> Value:
    with b.exact():
        return b.value(x) // y


@lowers(aten.fmod, prims.fmod)
def fmod(b: Builder, x: Value, y: Value | Scalar) -> Value:
    """`mod` gets no negative operand: Core ML does not say which sign it would give."""
    x, y = b.promote(x, y, at_least=DType.INT32)
    with b.exact():
        return b.elementwise("mod", abs(x), abs(y)) * b.unary("sign", x)


@lowers(aten.remainder, prims.remainder)
def remainder(b: Builder, x: Value | Scalar, y: Value | Scalar) -> Value:
    x, y = b.promote(x, y, at_least=DType.INT32)
    if x.dtype is DType.INT32:
        return formulas.modulo(x, y)
    # The integer formula would lose the low digits of a float that is many times the divisor.
    with b.exact():
        rest = fmod(b, x, y)
        return b.where(rest * b.unary("sign", y) < 0, rest + y, rest)


@lowers(aten.gcd, prims.gcd, promote=True)
def gcd(b: Builder, x: Value, y: Value) -> Value:
    x, y = abs(x), abs(y)
    for _ in range(_MOST_EUCLID_STEPS):
        rest = b.elementwise("mod", x, formulas.clamp(y, 1, None))
        x, y = b.where(y > 0, y, x), rest
    return x
