"""Powers, logarithms and trigonometry."""

import functools
import math
from collections.abc import Callable

from torch import ops, tensor

from pippin.lowering import formulas
from pippin.lowering.builder import Builder
from pippin.lowering.formulas import equal, negate_where, signbit
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Value
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims

_NATIVE = (
    *("acos", "asin", "atan", "atanh", "cos", "cosh", "erf", "exp", "exp2", "log", "sigmoid"),
    *("sin", "sinh", "sqrt", "tan", "tanh"),
)


def _native(op_type: str, b: Builder, x: Value) -> Value:
    return b.unary(op_type, x)


def _lower_as(name: str, function: Callable[..., Value]) -> None:
    twins = [getattr(space, name) for space in (aten, prims) if hasattr(space, name)]
    lowers(*twins, promote=True)(function)


def _formula(formula: Callable[..., Value], b: Builder, *operands: Value | Scalar) -> Value:
    return formula(*b.promote(*operands, at_least=DType.FP32))


for _name in _NATIVE:
    _lower_as(_name, functools.partial(_native, _name))
for _function in (formulas.log1p, formulas.expm1, formulas.logaddexp, formulas.hypot):
    _lower_as(_function.__name__, functools.partial(_formula, _function))


@lowers(aten.rsqrt, prims.rsqrt, promote=True)
def rsqrt(b: Builder, x: Value) -> Value:
    """Core ML's op adds an epsilon, which can take over the one that a norm adds."""
    inputs = x.made_by("add")
    if inputs and inputs["y"].is_constant and inputs["y"].shape == () and inputs["y"].data() > 0:
        return b.emit("rsqrt", x=inputs["x"], epsilon=inputs["y"])
    return b.unary("rsqrt", x)


@lowers(aten.square, promote=True)
def square(b: Builder, x: Value) -> Value:
    return x * x


@lowers(aten.pow, prims.pow, promote=True)
def power(b: Builder, base: Value | Scalar, exponent: Value | Scalar) -> Value:
    x = b.cast(base, b.result.dtype)
    if not isinstance(exponent, int | float):
        if x.dtype is DType.FP32:
            return b.elementwise("pow", x, exponent)
        # Below zero only the parity counts, and only for a base of 1 or -1.
        exponent = b.cast(exponent, DType.INT32)
        whole = b.elementwise(
            "pow", x, b.where(exponent < 0, formulas.modulo(exponent, 2), exponent)
        )
        return b.where((exponent < 0) & ~equal(abs(x), 1), 0, whole)
    if exponent == 0:
        return b.full(x.shape, 1, x.dtype)
    if exponent in (1, 2) or x.dtype is not DType.FP32:
        return _repeated_product(x, int(exponent))
    if abs(exponent) == 0.5:
        return b.unary("sqrt", x) if exponent > 0 else rsqrt(b, x)
    return 1 / x if exponent == -1 else b.elementwise("pow", x, exponent)


def _repeated_product(x: Value, count: int) -> Value:
    if count <= 1:
        return x
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


@lowers(aten.log2, prims.log2, promote=True)
def log2(b: Builder, x: Value) -> Value:
    return logarithm(x, 2)


@lowers(aten.log10, prims.log10, promote=True)
def log10(b: Builder, x: Value) -> Value:
    return logarithm(x, 10)


def logarithm(x: Value, base: int) -> Value:
    """Exact at the powers of `base`, since a `floor` or `ceil` often follows."""
    b = x.builder
    with b.exact():
        estimate = b.unary("log", x) / math.log(base)
        whole = b.unary("round", estimate)
        return b.where(equal(b.elementwise("pow", base, whole), x), whole, estimate)


@lowers(aten.asinh, prims.asinh, promote=True)
def asinh(b: Builder, x: Value) -> Value:
    size, root = abs(x), formulas.hypot(x, b.value(1.0))
    far = b.unary("log", size * 0.5 + root * 0.5) + math.log(2)
    return b.where(size < 1, b.unary("atanh", x / root), negate_where(x < 0, far))


@lowers(aten.acosh, prims.acosh, promote=True)
def acosh(b: Builder, x: Value) -> Value:
    return formulas.log1p(x - 1 + b.unary("sqrt", x - 1) * b.unary("sqrt", x + 1))


@lowers(aten.atan2, prims.atan2, promote=True)
def atan2(b: Builder, y: Value, x: Value) -> Value:
    # Two zeros or two infinities have no quotient.
    slope = b.where(equal(abs(y), abs(x)), b.unary("sign", abs(y)), abs(y / x))
    angle = b.unary("atan", slope)
    return negate_where(signbit(y), b.where(signbit(x), math.pi - angle, angle))


@lowers(aten.angle, promote=True)
def angle(b: Builder, x: Value) -> Value:
    # Whether -0.0 counts as negative depends on the release of PyTorch.
    is_negative = signbit(x) if tensor(-0.0).angle() else x < 0
    return b.where(formulas.isnan(x), x, b.where(is_negative, math.pi, 0))
