"""Normalizations."""

import torch.nn.functional as F
from torch import Tensor

from pippin.runtime.ops.activations import per_channel
from pippin.runtime.ops.registry import Wide, op


def _affine(x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    x = x if gamma is None else x * per_channel(gamma, x)
    return x if beta is None else x + per_channel(beta, x)


@op()
def batch_norm(
    x: Wide,
    mean: Wide,
    variance: Wide,
    gamma: Wide | None = None,
    beta: Wide | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    scale = (variance + epsilon).rsqrt()
    return _affine(x - per_channel(mean, x), scale if gamma is None else scale * gamma, beta)


@op()
def instance_norm(
    x: Wide, gamma: Wide | None = None, beta: Wide | None = None, epsilon: float = 1e-5
) -> Tensor:
    return _affine(F.layer_norm(x, x.shape[2:], eps=epsilon), gamma, beta)


@op()
def layer_norm(
    x: Wide,
    axes: list[int] | None = None,
    gamma: Wide | None = None,
    beta: Wide | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    every = range(x.ndim)
    axes = list(every) if axes is None else sorted(every[axis] for axis in axes)
    last = list(every[x.ndim - len(axes) :])
    if axes == last:
        return F.layer_norm(x, x.shape[axes[0] :], gamma, beta, epsilon)
    return layer_norm(x.movedim(axes, last), last, gamma, beta, epsilon).movedim(last, axes)


@op()
def l2_norm(x: Wide, epsilon: float = 1e-6) -> Tensor:
    return x / (x.square().sum((-3, -2, -1), keepdim=True) + epsilon).sqrt()


@op()
def local_response_norm(
    x: Wide, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    return F.local_response_norm(x, size, alpha, beta, k)
