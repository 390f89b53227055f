"""Elementwise arithmetic, comparisons and casts."""

from typing import Any

import torch
from torch import ops

from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Value
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims

_FLOAT_UNARY = ("acos", "asin", "atan", "cos", "cosh", "erf", "exp", "sigmoid", "sin", "sinh")
_MORE_FLOAT_UNARY = ("sqrt", "tan", "tanh", "silu", "relu")
_BINARY = {
    (aten.mul, aten.multiply, prims.mul): "mul",
    (aten.maximum, aten.max.other): "maximum",
    (aten.minimum, aten.min.other): "minimum",
    (aten.true_divide, aten.div.Tensor, aten.div.Scalar): "real_div",
    (aten.eq,): "equal",
    (aten.ne,): "not_equal",
    (aten.lt,): "less",
    (aten.le,): "less_equal",
    (aten.gt,): "greater",
    (aten.ge,): "greater_equal",
    (aten.logical_and,): "logical_and",
    (aten.logical_or,): "logical_or",
    (aten.logical_xor,): "logical_xor",
}


def _unary(op_type: str) -> Any:
    return lambda b, x: b.emit(op_type, x=b.cast(x, DType.FP32))


def _binary(op_type: str) -> Any:
    return lambda b, x, y: b.elementwise(op_type, x, y)


for _name in (*_FLOAT_UNARY, *_MORE_FLOAT_UNARY):
    lowers(getattr(aten, _name))(_unary(_name))
for _ops, _name in _BINARY.items():
    lowers(*_ops)(_binary(_name))


@lowers(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type, fold=False)
def to(b: Builder, x: Value, *_: Any) -> Value:
    source = b.node.all_input_nodes[0].meta["val"].dtype
    if b.result.torch_dtype == torch.float16 != source and not x.is_constant:
        return b.emit("cast", x=b.emit("cast", x=x, dtype="fp16"), dtype="fp32")
    return b.cast(x, b.result.dtype)


@lowers(aten.add, prims.add)
def add(b: Builder, x: Value, y: Value | Scalar, *, alpha: Scalar = 1) -> Value:
    return b.value(x) + (y if alpha == 1 else b.value(y) * alpha)


@lowers(aten.sub)
def sub(b: Builder, x: Value, y: Value | Scalar, *, alpha: Scalar) -> Value:
    return b.value(x) - (y if alpha == 1 else b.value(y) * alpha)


@lowers(aten.neg)
def neg(b: Builder, x: Value) -> Value:
    return -x


@lowers(aten.rsqrt, promote=True)
def rsqrt(b: Builder, x: Value) -> Value:
    """Core ML's op adds an epsilon, which can take over the one that a norm adds."""
    inputs = x.made_by("add")
    if inputs and inputs["y"].is_constant and inputs["y"].shape == () and inputs["y"].data() > 0:
        return b.emit("rsqrt", x=inputs["x"], epsilon=inputs["y"])
    return b.emit("rsqrt", x=x, epsilon=0.0)


@lowers(aten.pow.Tensor_Scalar, promote=True)
def power(b: Builder, x: Value, exponent: Scalar) -> Value:
    return x * x if exponent == 2 else b.elementwise("pow", x, exponent)


@lowers(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(b: Builder, condition: Value, x: Value | Scalar, y: Value | Scalar) -> Value:
    return b.where(condition, x, y)


@lowers(aten.masked_fill)
def masked_fill(b: Builder, x: Value, mask: Value, value: Value | Scalar) -> Value:
    return b.where(mask, b.cast(value, x.dtype), x)


@lowers(aten.gelu)
def gelu(b: Builder, x: Value, *, approximate: str) -> Value:
    return b.emit("gelu", x=x, mode="TANH_APPROXIMATION" if approximate == "tanh" else "EXACT")
