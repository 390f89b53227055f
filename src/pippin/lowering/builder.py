"""What a lowering is handed: the emitter, with PyTorch's promotion and broadcasting on top."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pippin.lowering.constants import INT32, TORCH_DTYPES, logical_dtype
from pippin.lowering.emitter import EAGER_SIZE, Emitter
from pippin.lowering.shapes import MOST_GROWN_CONSTANT, broadcast_shapes, expand, settle, volume
from pippin.lowering.value import Scalar, Shape, Size, Value, is_static
from pippin.package.types import DType

_PROMOTION = [DType.BOOL, DType.INT32, DType.FP32]
_IN_PYTORCH: dict[str, Callable[..., torch.Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "real_div": operator.truediv,
    "floor_div": operator.floordiv,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
}
_PREDICATES = ("equal", "not_equal", "less", "greater", "logical")
# The second operand that leaves the first as it is.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "real_div": 1, "logical_and": True, "logical_or": False}
# The second operand that is the result, whatever the first.
_DECISIVE = {"logical_and": False, "logical_or": True}
_ORDERING = {
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "maximum", "minimum")
}
_COMMUTATIVE = ("add", "mul", "logical_and", "logical_or")


class Expected(NamedTuple):
    """A result as the exported graph gives it."""

    torch_dtype: torch.dtype
    shape: Shape

    @property
    def dtype(self) -> DType:
        return logical_dtype(self.torch_dtype)


class Builder(Emitter):
    node: torch.fx.Node
    """The call being lowered."""
    results: list[Expected]

    @property
    def result(self) -> Expected:
        return self.results[0]

    @property
    def source_dtype(self) -> torch.dtype:
        """PyTorch's dtype of the call's first tensor."""
        return self.node.all_input_nodes[0].meta["val"].dtype

    def value(self, item: Value | Scalar) -> Value:
        return item if isinstance(item, Value) else self.literal(item)

    def cast(self, item: Value | Scalar, dtype: DType) -> Value:
        x = self.value(item)
        if x.dtype is dtype:
            return x
        if x.unexpanded is not None:
            return expand(self.cast(x.unexpanded, dtype), x.shape)
        if x.is_constant:
            # Through int64, so that a float too large for int32 is refused and not wrapped.
            wanted = torch.int64 if dtype is DType.INT32 else TORCH_DTYPES[dtype]
            return self.fold(lambda data: data.to(wanted), x, shape=x.shape, dtype=dtype)
        if (inputs := x.made_by("cast")) and inputs["x"].dtype is DType.BOOL:
            return self.cast(inputs["x"], dtype)
        return self.emit("cast", x=x, dtype=dtype.value)

    def promote(self, *items: Value | Scalar, at_least: DType = DType.BOOL) -> list[Value]:
        values = [self.value(item) for item in items]
        dtype = max(at_least, *(value.dtype for value in values), key=_PROMOTION.index)
        return [self.cast(value, dtype) for value in values]

    def empty(self, dtype: DType, shape: Sequence[Size]) -> Value:
        """A tensor with no elements. A flexible size beside the 0 stands as 1."""
        sizes = [size if is_static(size) else 1 for size in shape]
        return self.constant(torch.empty(sizes, dtype=TORCH_DTYPES[dtype]))

    def iota(self, length: Size) -> Value:
        """0, 1, 2 and so on."""
        if is_static(length):
            return self.constant(torch.arange(length))
        return self.emit("range_1d", start=0, end=length, step=1, sized=(length,))

    def full(self, shape: Sequence[Size], item: Value | Scalar, dtype: DType) -> Value:
        return expand(self.cast(item, dtype), shape)

    def unary(self, op_type: str, item: Value | Scalar) -> Value:
        """An elementwise MIL op, on the dtype that it needs and with no epsilon added."""
        x = self.value(item)
        if op_type == "logical_not":
            x = self.cast(x, DType.BOOL)
        elif op_type not in ("abs", "sign"):
            x = self.cast(x, DType.FP32)
        if x.unexpanded is not None:
            return expand(self.unary(op_type, x.unexpanded), x.shape)
        if x.is_constant:
            return self.fold(getattr(torch, op_type), x, shape=x.shape)
        if op_type == "logical_not" and (inputs := x.made_by(op_type)):
            return inputs["x"]
        return self.emit(op_type, x=x, epsilon=0.0 if op_type in ("log", "rsqrt") else None)

    def elementwise(self, op_type: str, first: Value | Scalar, second: Value | Scalar) -> Value:
        """A binary MIL op on any mix of dtypes, shapes and numbers. Bools count as 0 and 1."""
        if op_type.startswith("logical"):
            x, y = self.cast(first, DType.BOOL), self.cast(second, DType.BOOL)
        else:
            least = DType.FP32 if op_type == "real_div" else DType.INT32
            x, y = self.promote(first, second, at_least=least)
        shape = broadcast_shapes(x.shape, y.shape)
        return expand(self._binary(op_type, _smallest(x), _smallest(y)), shape)

    def where(self, condition: Value, if_true: Value | Scalar, if_false: Value | Scalar) -> Value:
        operands = self.cast(condition, DType.BOOL), *self.promote(if_true, if_false)
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        condition, a, b = map(_smallest, operands)
        for outcome, chosen in ((True, a), (False, b)):
            if is_uniformly(condition, outcome):
                return expand(chosen, shape)
        # Apple's definition takes the result's shape from `a` and `b` alone.
        needed = broadcast_shapes(condition.shape, a.shape, b.shape)
        if broadcast_shapes(a.shape, b.shape) != needed:
            b = self._spread(b, needed)
        return expand(settle(self.emit("select", cond=condition, a=a, b=b), needed), shape)

    def _spread(self, x: Value, shape: Shape) -> Value:
        """Like `expand`, but one number is not stored many thousands of times."""
        if x.is_constant and not x.rank and is_static(*shape) and volume(shape) > EAGER_SIZE:
            return self.emit("fill", shape=shape, value=x, sized=shape)
        return expand(x, shape)

    def _binary(self, op_type: str, x: Value, y: Value) -> Value:
        shape = broadcast_shapes(x.shape, y.shape)
        if x.is_constant and op_type in _COMMUTATIVE:
            x, y = y, x
        if op_type in _NEUTRAL and is_uniformly(y, _NEUTRAL[op_type]):
            return x
        if op_type in _DECISIVE and is_uniformly(y, _DECISIVE[op_type]):
            return y
        if op_type == "pow" and x.dtype is DType.FP32 and is_uniformly(x, 2):
            # Devices take a constant base of 2 for the exponent.
            return self.unary("exp2", y)
        if op_type in _ORDERING and any(map(_is_beyond_int32, (x, y))):
            # Every value of the program lies on the same side of such a sentinel as 0 does.
            other = y if _is_beyond_int32(x) else x
            if not other.is_constant:
                x, y = (self.value(0) if operand is other else operand for operand in (x, y))
                outcome = self._binary(op_type, x, y)
                return other if outcome.dtype is x.dtype and is_uniformly(outcome, 0) else outcome
        foldable = x.is_constant and y.is_constant and op_type in _IN_PYTORCH
        if foldable and volume(shape) <= MOST_GROWN_CONSTANT:
            dtype = DType.BOOL if op_type.startswith(_PREDICATES) else x.dtype
            wide = torch.int64 if x.dtype is DType.INT32 else TORCH_DTYPES[x.dtype]
            return self.fold(
                lambda *data: _IN_PYTORCH[op_type](*(operand.to(wide) for operand in data)),
                x,
                y,
                shape=shape,
                dtype=dtype,
            )
        return settle(self.emit(op_type, x=x, y=y), shape)


def is_uniformly(x: Value, number: Any) -> bool:
    """Whether `x` is a constant, small enough to look at, that holds nothing but `number`."""
    x = _smallest(x)
    if not x.is_constant or volume(x.shape) > MOST_GROWN_CONSTANT:
        return False
    return bool((x.data() == number).all())


def _is_beyond_int32(x: Value) -> bool:
    is_integer = x.is_constant and x.dtype is DType.INT32 and volume(x.shape) == 1
    return is_integer and not INT32.min <= int(x.data()) <= INT32.max


def _smallest(x: Value) -> Value:
    return x if x.unexpanded is None else x.unexpanded
