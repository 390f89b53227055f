"""Arithmetic, comparison and logic, element by element."""

from collections.abc import Callable

import torch
from torch import Tensor

from pippin.package.types import DType
from pippin.runtime.ops.registry import Exact, Wide, op
from pippin.runtime.tensors import narrow


def _unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @op(name)
    def kernel(x: Exact) -> Tensor:
        return function(x)


def _arithmetic(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @op(name, alike=("x", "y"), broadcasts=True)
    def kernel(x: Exact, y: Exact) -> Tensor:
        return function(x, y)


def _comparison(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @op(name, alike=("x", "y"), broadcasts=True)
    def kernel(x: Tensor, y: Tensor) -> Tensor:
        return function(x, y)


for _name in (
    "abs", "acos", "asin", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "exp2", "floor",
    "logical_not", "round", "sigmoid", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh",
    "relu",
):  # fmt: skip
    _unary(_name, getattr(torch, _name))
_unary("silu", torch.nn.functional.silu)
_unary("relu6", torch.nn.functional.relu6)

for _name in ("add", "sub", "mul"):
    _arithmetic(_name, getattr(torch, _name))
_arithmetic("real_div", lambda x, y: x / y if x.is_floating_point() else x.double() / y)

for _name in (
    "greater", "greater_equal", "less", "less_equal", "not_equal", "maximum", "minimum",
    "logical_and", "logical_or", "logical_xor",
):  # fmt: skip
    _comparison(_name, getattr(torch, _name))
_comparison("equal", torch.eq)


@op(alike=("x", "y"), broadcasts=True)
def floor_div(x: Wide, y: Wide) -> Tensor:
    return torch.floor_divide(x, y)


@op(alike=("x", "y"), broadcasts=True)
def mod(x: Wide, y: Wide) -> Tensor:
    return torch.remainder(x, y)


@op("pow", alike=("x", "y"), broadcasts=True)
def power(x: Wide, y: Wide) -> Tensor:
    if not x.is_floating_point():
        return x.double() ** y  # int64 would wrap too.
    # PyTorch has fast paths only for an exponent that is a plain number.
    return x ** (y.item() if y.ndim == 0 else y)


@op()
def inverse(x: Wide, epsilon: float = 1e-4) -> Tensor:
    return (x + epsilon).reciprocal_()


@op()
def log(x: Wide, epsilon: float = 1e-45) -> Tensor:
    return (x + epsilon).log_()


@op()
def rsqrt(x: Wide, epsilon: float = 1e-12) -> Tensor:
    return (x + epsilon).rsqrt_()


@op()
def clip(x: Tensor, alpha: float, beta: float) -> Tensor:
    return x.clamp(alpha, beta)


@op()
def threshold(x: Tensor, alpha: float) -> Tensor:
    return x.clamp(min=alpha)


@op()
def cast(x: Tensor, dtype: str) -> Tensor:
    # Like any other result, a float is rounded by the caller.
    return x if DType(dtype).is_float else narrow(x, DType(dtype))


@op(alike=("a", "b"), broadcasts=True)
def select(cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(cond.bool(), a, b)
