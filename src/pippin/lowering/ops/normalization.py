"""Normalization layers, and dropout, which does nothing outside training."""

import math
from typing import Any

import torch
from torch import ops

from pippin.graph.ops import tokenwise
from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers, uses_only_first
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Size, Value, floor_divide, is_static

aten = ops.aten


@lowers(aten.layer_norm, promote=True)
def layer_norm(
    b: Builder, x: Value, shape: list[Size], weight: Value | None, bias: Value | None, eps: float
) -> Value:
    axes = list(range(-len(shape), 0))
    # Apple's definition fails on a bias without a weight.
    if _are_constant(weight, bias) and (weight is not None or bias is None):
        return b.emit("layer_norm", x=x, axes=axes, gamma=weight, beta=bias, epsilon=float(eps))
    return _affine(b.emit("layer_norm", x=x, axes=axes, epsilon=float(eps)), weight, bias)


@lowers(aten.native_layer_norm)
def native_layer_norm(b: Builder, *arguments: Any) -> Any:
    return [layer_norm(b, *arguments), None, None] if uses_only_first(b.node) else NotImplemented


@lowers(aten.rms_norm)
def rms_norm(
    b: Builder, x: Value, shape: list[Size], weight: Value | None, eps: float | None
) -> Value:
    if eps is None:
        eps = torch.finfo(torch.promote_types(b.result.torch_dtype, torch.float32)).eps
    # x / sqrt(mean(x x) + e) = sqrt(n) x / sqrt(sum(x x) + n e), which has one op fewer.
    axes, size = list(range(-len(shape), 0)), math.prod(shape)
    with b.exact():
        if not is_static(size):
            mean_square = b.emit("reduce_mean", x=x * x, axes=axes, keep_dims=True)
            return _affine(x * b.emit("rsqrt", x=mean_square, epsilon=float(eps)), weight, None)
        total = b.emit("reduce_sum_square", x=x, axes=axes, keep_dims=True)
        unit = x * b.emit("rsqrt", x=total, epsilon=float(eps * size))
        return unit * ((1 if weight is None else weight) * math.sqrt(size))


@lowers(tokenwise.rms_norm_by_layer_norm)
def rms_norm_by_layer_norm(
    b: Builder, x: Value, shape: list[int], weight: Value | None, eps: float
) -> Value:
    doubled = b.emit("layer_norm", x=shapes.concat([x, -x], -1), axes=[-1], epsilon=float(eps))
    return _affine(shapes.narrow(doubled, -1, 0, x.shape[-1]), weight, None)


@lowers(aten.batch_norm, promote=True)
def batch_norm(
    b: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Value:
    if training or mean is None or variance is None:
        _require_no_statistics(mean)
        axes = [0, *range(2, x.rank)]
        normalized = b.emit("layer_norm", x=x, axes=axes, epsilon=float(eps))
        return _channel_affine(normalized, weight, bias)
    if not _are_constant(mean, variance, weight, bias):
        scale = b.emit("rsqrt", x=variance, epsilon=float(eps))
        centred = x - shapes.per_channel(mean, x.rank)
        return _channel_affine(centred, _affine(scale, weight, None), bias)
    # A scale and a shift, which fold into the layer before. A variance need not fit fp16.
    scale = b.fold(lambda data: torch.rsqrt(data.float() + eps), variance, shape=variance.shape)
    scale = _affine(scale, weight, None)
    return _channel_affine(x, scale, _affine(-mean, scale, bias))


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_no_training(b: Builder, x: Value, *arguments: Any) -> Any:
    if not uses_only_first(b.node):
        return NotImplemented
    weight, bias, mean, variance, momentum, eps = arguments
    return [batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps), None, None]


@lowers(aten.instance_norm, promote=True)
def instance_norm(
    b: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    use_input_statistics: bool,
    momentum: float,
    eps: float,
) -> Value:
    if not use_input_statistics:
        return batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps)
    _require_no_statistics(mean)
    return group_norm(b, x, x.shape[1], weight, bias, eps)


@lowers(aten.group_norm, promote=True)
def group_norm(
    b: Builder, x: Value, groups: Size, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    batch, channels, *spatial = x.shape
    is_per_channel = groups == channels and is_static(channels)
    if is_per_channel and x.rank in (3, 4) and _are_constant(weight, bias):
        return b.emit("instance_norm", x=x, gamma=weight, beta=bias, epsilon=float(eps))
    if groups == 1:
        normalized = b.emit("layer_norm", x=x, axes=list(range(1, x.rank)), epsilon=float(eps))
    else:
        members = floor_divide(channels, groups)
        grouped = shapes.reshape(x, (batch, groups, members, math.prod(spatial)))
        normalized = b.emit("instance_norm", x=grouped, epsilon=float(eps))
    return _channel_affine(shapes.reshape(normalized, x.shape), weight, bias)


@lowers(aten.native_group_norm)
def native_group_norm(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> Any:
    *_, groups, eps = rest
    if not uses_only_first(b.node):
        return NotImplemented
    return [group_norm(b, x, groups, weight, bias, eps), None, None]


@lowers(aten.dropout, aten.feature_dropout, fold=False)
@lowers(aten.alpha_dropout, aten.feature_alpha_dropout, fold=False)
def dropout(b: Builder, x: Value, probability: float, train: bool) -> Value:
    if train and probability:
        raise Unsupported("it drops values at random", "Pass training=False, or call eval().")
    return x


def _are_constant(*parameters: Value | None) -> bool:
    return all(parameter is None or parameter.is_constant for parameter in parameters)


def _require_no_statistics(running_mean: Value | None) -> None:
    if running_mean is not None:
        raise Unsupported("it updates running statistics", "Pass training=False, or call eval().")


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _channel_affine(x: Value, *parameters: Value | None) -> Value:
    return _affine(x, *(p if p is None else shapes.per_channel(p, x.rank) for p in parameters))
