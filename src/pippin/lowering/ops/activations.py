"""Activation functions, in forms that are stable in fp16."""

from typing import Any

from torch import ops

from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.random import sample
from pippin.lowering.registry import lowers
from pippin.lowering.value import Scalar, Value
from pippin.package.types import DType

aten = ops.aten

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# Past this, softplus(x) and x are the same float32.
_SOFTPLUS_IS_LINEAR = 17


@lowers(aten.relu)
def relu(b: Builder, x: Value) -> Value:
    return b.emit("relu", x=x) if x.dtype is DType.FP32 else b.elementwise("maximum", x, 0)


@lowers(aten.hardtanh, aten.relu6)
def hardtanh(b: Builder, x: Value, low: float = 0, high: float = 6) -> Value:
    if x.dtype is not DType.FP32:
        return formulas.clamp(x, int(low), int(high))
    return b.emit("relu6", x=x) if (low, high) == (0, 6) else formulas.clamp(x, low, high)


@lowers(aten.leaky_relu)
def leaky_relu(b: Builder, x: Value, slope: float) -> Value:
    return b.emit("leaky_relu", x=x, alpha=float(slope))


@lowers(aten.rrelu)
def rrelu(b: Builder, x: Value, lower: float, upper: float, training: bool) -> Value:
    return sample(b) if training else leaky_relu(b, x, (lower + upper) / 2)


@lowers(aten.prelu)
def prelu(b: Builder, x: Value, slopes: Value) -> Value:
    if slopes.shape in ((), (1,)):
        if slopes.is_constant:
            return leaky_relu(b, x, slopes.data().item())
        return b.where(x > 0, x, x * shapes.reshape(slopes, ()))
    # coremltools, too, keeps Core ML's op to rank 4.
    if slopes.is_constant and x.rank == 4:
        return b.emit("prelu", x=x, alpha=slopes)
    return b.where(x > 0, x, x * shapes.per_channel(slopes, x.rank))


@lowers(aten.elu)
def elu(b: Builder, x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale <= 0:
        return NotImplemented
    return b.emit("elu", x=x * input_scale, alpha=float(alpha * input_scale)) * (
        scale / input_scale
    )


@lowers(aten.selu)
def selu(b: Builder, x: Value) -> Value:
    return elu(b, x, _SELU_ALPHA, _SELU_SCALE)


@lowers(aten.celu)
def celu(b: Builder, x: Value, alpha: float) -> Value:
    return elu(b, x, alpha, input_scale=1 / alpha)


@lowers(aten.gelu)
def gelu(b: Builder, x: Value, *, approximate: str) -> Value:
    return b.emit("gelu", x=x, mode="TANH_APPROXIMATION" if approximate == "tanh" else "EXACT")


@lowers(aten.silu)
def silu(b: Builder, x: Value) -> Value:
    return b.emit("silu", x=x)


@lowers(aten.hardsigmoid)
def hardsigmoid(b: Builder, x: Value) -> Value:
    return b.emit("sigmoid_hard", x=x, alpha=1 / 6, beta=0.5)


@lowers(aten.hardswish)
def hardswish(b: Builder, x: Value) -> Value:
    return x * hardsigmoid(b, x)


@lowers(aten.softplus)
def softplus(b: Builder, x: Value, beta: float, threshold: float) -> Value:
    scaled = x * beta
    smooth = _softplus(scaled) / beta
    return smooth if threshold >= _SOFTPLUS_IS_LINEAR else b.where(scaled > threshold, x, smooth)


@lowers(aten.log_sigmoid)
def log_sigmoid(b: Builder, x: Value) -> Value:
    return b.elementwise("minimum", x, 0) - _softplus_excess(x)


@lowers(aten.log_sigmoid_forward)
def log_sigmoid_forward(b: Builder, x: Value) -> list[Value | None]:
    return [log_sigmoid(b, x), None]


@lowers(aten.mish)
def mish(b: Builder, x: Value) -> Value:
    """tanh(softplus(x)) is n / (n + 2), with n = e^x (e^x + 2). It is 1 in float32 from x = 9."""
    root = b.emit("exp", x=b.elementwise("minimum", x, 10))
    return x * (root / (root + 2 / (root + 2)))


@lowers(aten.glu)
def glu(b: Builder, x: Value, dim: int) -> Value:
    half = b.result.shape[dim]
    gate = b.emit("sigmoid", x=shapes.narrow(x, dim, half, x.shape[dim]))
    return shapes.narrow(x, dim, 0, half) * gate


@lowers(aten.threshold)
def threshold(b: Builder, x: Value, limit: Scalar, value: Scalar) -> Value:
    return b.where(x <= b.cast(limit, x.dtype), b.cast(value, x.dtype), x)


def _softplus(x: Value) -> Value:
    """The Neural Engine's own `softplus` drops to 0 above 10.4 (apple/coremltools#2687)."""
    return x.builder.emit("relu", x=x) + _softplus_excess(x)


def _softplus_excess(x: Value) -> Value:
    """log(1 + exp(-|x|)), with what the sum rounds away added back."""
    b = x.builder
    small = b.unary("exp", -abs(x))
    total = small + 1
    return b.unary("log", total) + (small - (total - 1))
