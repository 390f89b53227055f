"""The tensors that lowerings compute with."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import sympy
import torch

from pippin.capture.trace.internals import FloorDiv
from pippin.lowering.constants import TorchConstant
from pippin.package.program import Operand, Operation
from pippin.package.types import DType, Target

# A size known only at run time is an expression in the sizes of the inputs.
Size: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]
Scalar: TypeAlias = bool | int | float | sympy.Basic


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def plain(expression: Any) -> Any:
    """A SymPy number as a Python one. Anything else as it is."""
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
        return bool(expression)
    if isinstance(expression, sympy.Expr) and not expression.free_symbols:
        return int(expression) if expression.is_Integer else float(expression)
    return expression


def floor_divide(size: Size, divisor: Size) -> Size:
    return size // divisor if is_static(size, divisor) else plain(FloorDiv(size, divisor))


class Span(NamedTuple):
    """A slice of one axis, with bounds that are in range and not negative."""

    start: Size
    stop: Size
    step: int = 1

    @property
    def length(self) -> Size:
        return floor_divide(plain(self.stop - self.start + self.step - 1), self.step)

    def covers(self, size: Size) -> bool:
        return self == (0, size, 1)


Region: TypeAlias = tuple[Span, ...]


class SizeOps(Protocol):
    """What helpers may ask of run-time sizes. `Sizes` implements it."""

    def bounds(self, size: Size) -> tuple[float, float]: ...
    def is_at_most(self, size: Size, limit: Size) -> bool: ...
    def may_be_zero(self, size: Size) -> bool: ...
    def allow_zero(self, size: Size) -> None: ...
    def minimum(self, first: Size, second: Size) -> Size: ...
    def maximum(self, first: Size, second: Size) -> Size: ...
    def knows(self, expression: Any) -> bool: ...
    def learn(self, value: Value) -> None: ...
    def scalar(self, expression: Any) -> Value: ...


class Ops(Protocol):
    """What may be asked of a value's builder. `Builder` implements it, and documents it."""

    target: Target
    exact_operations: set[Operation]
    results: list[Any]

    @property
    def sizes(self) -> SizeOps: ...
    @property
    def result(self) -> Any: ...
    def emit(self, op_type: str, **inputs: Any) -> Value: ...
    def emit_several(self, op_type: str, **inputs: Any) -> list[Value]: ...
    def append(self, operation: Operation, types: Sequence[Any]) -> list[Value]: ...
    def exact(self) -> AbstractContextManager[None]: ...
    def shared(self, key: Any, make: Any) -> Any: ...
    def value(self, item: Value | Scalar) -> Value: ...
    def literal(self, item: Any) -> Value: ...
    def constant(self, tensor: torch.Tensor) -> Value: ...
    def lazy(self, compute: Any, dtype: DType, shape: Shape) -> Value: ...
    def fold(self, function: Any, *constants: Value, shape: Any, dtype: Any = None) -> Value: ...
    def empty(self, dtype: DType, shape: Sequence[Size]) -> Value: ...
    def iota(self, length: Size) -> Value: ...
    def full(self, shape: Sequence[Size], item: Value | Scalar, dtype: DType) -> Value: ...
    def cast(self, item: Value | Scalar, dtype: DType) -> Value: ...
    def promote(self, *items: Value | Scalar, at_least: DType = ...) -> list[Value]: ...
    def unary(self, op_type: str, item: Value | Scalar) -> Value: ...
    def elementwise(self, op_type: str, first: Any, second: Any) -> Value: ...
    def where(self, condition: Value, if_true: Any, if_false: Any) -> Value: ...


def _operator(op: str, *, reflected: bool = False) -> Any:
    def apply(self: Value, other: Value | Scalar) -> Value:
        return self.builder.elementwise(op, *((other, self) if reflected else (self, other)))

    return apply


@dataclass(eq=False, repr=False)
class Value:
    """A tensor of the program being built. Its operators promote and broadcast."""

    builder: Ops
    operand: Operand
    dtype: DType
    shape: Shape
    producer: Operation | None = None
    inputs: dict[str, Any] | None = None
    """What the producer was emitted with, for rewrites that look back."""
    unexpanded: Value | None = None
    """The smaller tensor that this one is a broadcast of."""
    region: Region | None = None
    """The part of its operand that this slice reads, or that this update writes."""
    parts: list[Value] | None = None
    """The real and imaginary parts that this pair was stacked from."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.operand, TorchConstant)

    def data(self) -> torch.Tensor:
        """A constant's contents. For a weight, prefer `Builder.fold`, which waits."""
        assert isinstance(self.operand, TorchConstant)
        return self.operand.compute()

    def made_by(self, *op_types: str) -> dict[str, Any] | None:
        """The producer's inputs, if it is one of these MIL ops."""
        return self.inputs if self.producer and self.producer.type in op_types else None

    def axis(self, dim: int) -> int:
        """`dim` counted from the front. As in PyTorch, rank 0 takes 0 and -1."""
        return dim % max(self.rank, 1)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("real_div"), _operator("real_div", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _operator("floor_div", reflected=True)
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return self if self.dtype is DType.BOOL else self.builder.unary("abs", self)

    def __invert__(self) -> Value:
        return self.builder.unary("logical_not", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value until the program runs")

    def __repr__(self) -> str:
        return f"Value({self.dtype}{list(self.shape)})"


def tensors_in(item: Any) -> list[Value]:
    """The values in an argument that may be one, a list of them, or a literal."""
    items = item if isinstance(item, list | tuple) else [item]
    return [value for value in items if isinstance(value, Value)]
