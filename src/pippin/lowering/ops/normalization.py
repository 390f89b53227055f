"""Normalization layers."""

import torch
from torch import ops

from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Size, Value

aten = ops.aten


@lowers(aten.layer_norm)
def layer_norm(
    b: Builder, x: Value, shape: list[Size], weight: Value | None, bias: Value | None, eps: float
) -> Value:
    axes = list(range(-len(shape), 0))
    if all(item is None or item.is_constant for item in (weight, bias)):
        return b.emit("layer_norm", x=x, axes=axes, gamma=weight, beta=bias, epsilon=eps)
    normalized = b.emit("layer_norm", x=x, axes=axes, epsilon=eps)
    return normalized * (1 if weight is None else weight) + (0 if bias is None else bias)


@lowers(aten.dropout, aten.feature_dropout, aten.alpha_dropout, fold=False)
def dropout(b: Builder, x: Value, probability: float, train: bool) -> Value:
    return NotImplemented if train and probability else x


@lowers(aten.rms_norm)
def rms_norm(
    b: Builder, x: Value, shape: list[Size], weight: Value | None, eps: float | None
) -> Value:
    eps = torch.finfo(b.result.torch_dtype).eps if eps is None else eps
    with b.exact():
        mean_square = b.emit(
            "reduce_mean", x=x * x, axes=list(range(-len(shape), 0)), keep_dims=True
        )
        scale = b.emit("rsqrt", x=mean_square, epsilon=eps)
    return x * scale * (1 if weight is None else weight)
