"""Matrix products."""

from torch import ops

from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Ops, Scalar, Value
from pippin.package.types import DType

aten = ops.aten


@lowers(aten.linear, promote=True)
def linear(b: Ops, x: Value, weight: Value, bias: Value | None = None) -> Value:
    if bias is not None and not (bias.is_constant and bias.shape == weight.shape[:1]):
        return linear(b, x, weight) + bias
    if _is_weight(weight) and x.rank:
        return b.emit("linear", x=x, weight=weight, bias=bias)
    product = matmul(b, x, shapes.transpose(weight, 0, -1))
    return product if bias is None else product + bias


def _is_weight(x: Value) -> bool:
    """Whether `linear` takes it: a constant float matrix. With integers it does not load."""
    return x.is_constant and x.rank == 2 and x.dtype is DType.FP32 and 0 not in x.shape


@lowers(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot, promote=True)
def matmul(b: Ops, x: Value, y: Value) -> Value:
    # An operand of rank 1 crashes devices (apple/coremltools#2263).
    if y.rank == 1:
        return shapes.squeeze(matmul(b, x, shapes.unsqueeze(y, 1)), -1)
    if x.rank == 1:
        return shapes.squeeze(matmul(b, shapes.unsqueeze(x, 0), y), -2)
    x, y = b.promote(x, y, at_least=DType.INT32)
    shape = (*shapes.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    if x.shape[-1] == 0:
        return b.full(shape, 0, x.dtype)
    if _is_weight(y):
        return b.emit("linear", x=x, weight=shapes.transpose(y, 0, 1))
    (x, transpose_x), (y, transpose_y) = _untransposed(x), _untransposed(y)
    product = b.emit("matmul", x=x, y=y, transpose_x=transpose_x, transpose_y=transpose_y)
    return shapes.settle(product, shape)


def _untransposed(x: Value) -> tuple[Value, bool]:
    inputs = x.made_by("transpose")
    if inputs and inputs["perm"] == [*range(x.rank - 2), x.rank - 1, x.rank - 2]:
        return inputs["x"], True
    return x, False


@lowers(aten.addmm, aten.addmv, aten.baddbmm, promote=True)
def addmm(b: Builder, bias: Value, x: Value, y: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    if b.result.dtype is DType.INT32:
        beta, alpha = int(beta), int(alpha)
    if beta == 0:
        # PyTorch does not read the bias then, so a NaN in it stays out.
        return matmul(b, x, y) * alpha
    if alpha == 1 and _is_weight(y):
        return linear(b, x, shapes.transpose(y, 0, 1), bias * beta)
    return matmul(b, x, y) * alpha + bias * beta


@lowers(aten.addbmm, promote=True)
def addbmm(b: Builder, bias: Value, x: Value, y: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    batch, rows, inner = x.shape
    x = shapes.reshape(shapes.transpose(x, 0, 1), (rows, batch * inner))
    y = shapes.reshape(y, (batch * inner, y.shape[-1]))
    return addmm(b, bias, x, y, beta=beta, alpha=alpha)
