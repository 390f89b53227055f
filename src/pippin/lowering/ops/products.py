"""Matrix products."""

from torch import ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Value
from pippin.package.types import DType

aten = ops.aten


@lowers(aten.linear, promote=True)
def linear(b: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    # Core ML's `linear` wants a constant weight, and does not load with integers.
    if weight.is_constant and weight.rank == 2 and x.rank and x.dtype is DType.FP32:
        if bias is None or (bias.is_constant and bias.shape == weight.shape[:1]):
            return b.emit("linear", x=x, weight=weight, bias=bias)
        product = b.emit("linear", x=x, weight=weight)
    else:
        product = matmul(b, x, shapes.transpose(weight, 0, -1))
    return product if bias is None else product + bias


@lowers(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot, promote=True)
def matmul(b: Builder, x: Value, y: Value) -> Value:
    # An operand of rank 1 crashes devices (apple/coremltools#2263).
    if y.rank == 1:
        return shapes.squeeze(matmul(b, x, shapes.unsqueeze(y, 1)), -1)
    if x.rank == 1:
        return shapes.squeeze(matmul(b, shapes.unsqueeze(x, 0), y), -2)
    if y.is_constant and y.rank == 2 and y.dtype is DType.FP32:
        return b.emit("linear", x=x, weight=shapes.transpose(y, 0, 1))
    (x, transpose_x), (y, transpose_y) = _untransposed(x), _untransposed(y)
    return b.emit("matmul", x=x, y=y, transpose_x=transpose_x, transpose_y=transpose_y)


def _untransposed(x: Value) -> tuple[Value, bool]:
    inputs = x.made_by("transpose")
    if inputs and inputs["perm"] == [*range(x.rank - 2), x.rank - 1, x.rank - 2]:
        return inputs["x"], True
    return x, False


@lowers(aten.addmm, promote=True)
def addmm(b: Builder, bias: Value, x: Value, y: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    if beta == 0:
        return matmul(b, x, y) * alpha
    if alpha == 1 and y.is_constant:
        return linear(b, x, shapes.transpose(y, 0, 1), bias * beta)
    return matmul(b, x, y) * alpha + bias * beta
