"""Activations that take parameters, or need several steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.runtime.ops.registry import Wide, choose, op

_GELUS = {
    "EXACT": F.gelu,
    "TANH_APPROXIMATION": lambda x: F.gelu(x, approximate="tanh"),
    "SIGMOID_APPROXIMATION": lambda x: x * torch.sigmoid(1.702 * x.float()),
}


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the second axis of x."""
    return values.reshape(-1, *[1] * (x.ndim - 2))


@op()
def clamped_relu(x: Wide, alpha: float, beta: float) -> Tensor:
    return F.leaky_relu(x, alpha).clamp_(max=beta)


@op()
def elu(x: Wide, alpha: float) -> Tensor:
    return F.elu(x, alpha)


@op()
def gelu(x: Tensor, mode: str = "EXACT") -> Tensor:
    return choose("mode", mode, _GELUS)(x)


@op()
def leaky_relu(x: Wide, alpha: float) -> Tensor:
    return F.leaky_relu(x, alpha)


@op()
def linear_activation(x: Wide, alpha: float, beta: float) -> Tensor:
    return alpha * x + beta


@op()
def prelu(x: Wide, alpha: Wide) -> Tensor:
    return torch.where(x >= 0, x, x * per_channel(alpha, x))


@op()
def scaled_tanh(x: Wide, alpha: float, beta: float) -> Tensor:
    return alpha * torch.tanh(beta * x)


@op()
def sigmoid_hard(x: Wide, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp_(0, 1)


@op()
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@op()
def softplus(x: Wide) -> Tensor:
    return F.softplus(x)


@op()
def softplus_parametric(x: Wide, alpha: Wide, beta: Wide) -> Tensor:
    return per_channel(alpha, x) * F.softplus(per_channel(beta, x) * x)


@op()
def softsign(x: Wide) -> Tensor:
    return F.softsign(x)


@op()
def thresholded_relu(x: Wide, alpha: float) -> Tensor:
    return torch.where(x < alpha, 0, x)
