"""Elementwise arithmetic, comparisons and selection."""

import functools

from torch import ops

from pippin.lowering import formulas
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Value
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims

_BINARY = {
    "mul": (aten.mul, aten.multiply, prims.mul),
    "maximum": (aten.maximum, aten.max.other, prims.maximum),
    "minimum": (aten.minimum, aten.min.other, prims.minimum),
    "logical_and": (aten.logical_and,),
    "logical_or": (aten.logical_or,),
    "logical_xor": (aten.logical_xor,),
    "equal": (aten.eq, prims.eq),
    "not_equal": (aten.ne, prims.ne),
    "less": (aten.lt, prims.lt),
    "less_equal": (aten.le, prims.le),
    "greater": (aten.gt, prims.gt),
    "greater_equal": (aten.ge, prims.ge),
}
_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum"), "logical_or"),
    **dict.fromkeys(("mul", "minimum"), "logical_and"),
}


def binary(op_type: str, b: Builder, x: Value | Scalar, y: Value | Scalar) -> Value:
    if b.results and b.result.dtype is DType.BOOL:
        op_type = _ON_BOOLS.get(op_type, op_type)
    return b.elementwise(op_type, x, y)


for _op_type, _targets in _BINARY.items():
    lowers(*_targets)(functools.partial(binary, _op_type))


def _scaled(b: Builder, x: Value | Scalar, alpha: Scalar) -> Value | Scalar:
    return x if alpha == 1 else b.value(x) * alpha


@lowers(aten.add, prims.add)
def add(b: Builder, x: Value, y: Value | Scalar, *, alpha: Scalar = 1) -> Value:
    return binary("add", b, x, _scaled(b, y, alpha))


@lowers(aten.sub, prims.sub)
def sub(b: Builder, x: Value, y: Value | Scalar, *, alpha: Scalar = 1) -> Value:
    return b.value(x) - _scaled(b, y, alpha)


@lowers(aten.rsub)
def rsub(b: Builder, x: Value, y: Value | Scalar, *, alpha: Scalar = 1) -> Value:
    return sub(b, b.value(y), x, alpha=alpha)


@lowers(aten.neg, prims.neg)
def neg(b: Builder, x: Value) -> Value:
    return -x


@lowers(aten.abs, prims.abs)
def absolute(b: Builder, x: Value) -> Value:
    return abs(x)


@lowers(aten.sign, aten.sgn, prims.sign)
def sign(b: Builder, x: Value) -> Value:
    return x if x.dtype is DType.BOOL else b.unary("sign", x)


@lowers(aten.signbit, prims.signbit)
def signbit(b: Builder, x: Value) -> Value:
    return formulas.signbit(x)


@lowers(aten.copysign, promote=True)
def copysign(b: Builder, x: Value, y: Value | Scalar) -> Value:
    return formulas.negate_where(formulas.signbit(b.cast(y, DType.FP32)), abs(x))


@lowers(aten.logical_not)
def logical_not(b: Builder, x: Value) -> Value:
    return ~x


@lowers(aten.isnan)
def isnan(b: Builder, x: Value) -> Value:
    return formulas.isnan(x)


@lowers(aten.isinf)
def isinf(b: Builder, x: Value) -> Value:
    return formulas.isinf(x)


@lowers(aten.isfinite, prims.isfinite)
def isfinite(b: Builder, x: Value) -> Value:
    return ~(formulas.isinf(x) | formulas.isnan(x))


@lowers(aten.clamp, aten.clip, aten.clamp_min, promote=True)
def clamp(
    b: Builder, x: Value, least: Value | Scalar | None, most: Value | Scalar | None = None
) -> Value:
    return formulas.clamp(x, least, most)


@lowers(aten.clamp_max, promote=True)
def clamp_max(b: Builder, x: Value, most: Value | Scalar) -> Value:
    return formulas.clamp(x, None, most)


@lowers(aten.fmax, prims.fmax, promote=True)
def fmax(b: Builder, x: Value, y: Value) -> Value:
    return b.where((x >= y) | formulas.isnan(y), x, y)


@lowers(aten.fmin, prims.fmin, promote=True)
def fmin(b: Builder, x: Value, y: Value) -> Value:
    return b.where((x <= y) | formulas.isnan(y), x, y)


@lowers(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
@lowers(prims.where)
def where(b: Builder, condition: Value, x: Value | Scalar, y: Value | Scalar) -> Value:
    return b.where(condition, x, y)


@lowers(aten.masked_fill)
def masked_fill(b: Builder, x: Value, mask: Value, value: Value | Scalar) -> Value:
    return b.where(mask, b.cast(value, x.dtype), x)
