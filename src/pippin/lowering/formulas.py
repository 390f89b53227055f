"""Elementwise functions that Core ML lacks, or has only with behaviour that devices may vary."""

import math

import torch

from pippin.lowering.value import Scalar, Value
from pippin.package.types import DType


def equal(x: Value, y: Value | Scalar) -> Value:
    return x.builder.elementwise("equal", x, y)


def isnan(x: Value) -> Value:
    if x.dtype is not DType.FP32:
        return x.builder.full(x.shape, False, DType.BOOL)
    return x.builder.elementwise("not_equal", x, x)


def isinf(x: Value) -> Value:
    # In fp16 the bound would become a number that finite values reach.
    with x.builder.exact():
        return abs(x.builder.cast(x, DType.FP32)) > torch.finfo(torch.float32).max


def signbit(x: Value) -> Value:
    """Whether `x` is negative. Only its reciprocal tells minus zero from zero."""
    return x + 1 / x < 0 if x.dtype is DType.FP32 else x < 0


def negate_where(condition: Value, x: Value) -> Value:
    return x.builder.where(condition, -x, x)


def clamp(x: Value, least: Value | Scalar | None, most: Value | Scalar | None) -> Value:
    b = x.builder
    least = None if least == -math.inf else least
    most = None if most == math.inf else most
    is_range = isinstance(least, int | float) and isinstance(most, int | float) and least < most
    if x.dtype is DType.FP32 and is_range:
        return b.emit("clip", x=x, alpha=b.cast(least, x.dtype), beta=b.cast(most, x.dtype))
    if least is not None:
        x = b.elementwise("maximum", x, least)
    return x if most is None else b.elementwise("minimum", x, most)


def truncate(x: Value) -> Value:
    b = x.builder
    return b.where(x < 0, b.unary("ceil", x), b.unary("floor", x))


def round_to_even(x: Value) -> Value:
    """Rounds ties to even, which Core ML's `round` leaves open. Half of a tie is never one."""
    b = x.builder
    with b.exact():
        nearest = b.unary("round", x)
        return b.where(equal(abs(x - nearest), 0.5), b.unary("round", x * 0.5) * 2, nearest)


def modulo(x: Value, y: Value | Scalar) -> Value:
    """Python's `%` on integers. Core ML's `mod` does not say which sign its result takes."""
    return x - x // y * y


def log1p(x: Value) -> Value:
    """log(1 + x). Near zero, where the sum loses x, this is 2 atanh(x / (2 + x))."""
    b = x.builder
    return b.where(abs(x) < 0.5, b.unary("atanh", x / (x + 2)) * 2, b.unary("log", x + 1))


def expm1(x: Value) -> Value:
    """exp(x) - 1, as tanh(x / 2) (exp(x) + 1), which cancels nowhere."""
    b = x.builder
    return b.unary("tanh", x * 0.5) * (b.unary("exp", x) + 1)


def logaddexp(x: Value, y: Value) -> Value:
    b = x.builder
    # Equal infinities have no difference.
    gap = b.where(equal(x, y), 0, abs(x - y))
    return b.elementwise("maximum", x, y) + log1p(b.unary("exp", -gap))


def hypot(x: Value, y: Value) -> Value:
    """sqrt(x² + y²), scaled by the larger side so that no square overflows or vanishes."""
    b = x.builder
    larger, smaller = (b.elementwise(op, abs(x), abs(y)) for op in ("maximum", "minimum"))
    ratio = b.where(equal(larger, smaller), 1, smaller / larger)
    return larger * b.unary("sqrt", ratio * ratio + 1)
