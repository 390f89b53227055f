"""The rounding that quantization-aware training and PT2E put in a model, computed in floats."""

from typing import Any

import torch
from torch import Tensor, ops

from pippin.lowering.registry import decomposes

aten = ops.aten

Parameter = Tensor | float


def _codes(x: Tensor, scale: Parameter, zero: Parameter, least: Any, most: Any) -> Tensor:
    return ((x * (1 / scale)).round() + zero).clamp(least, most)


def _along(axis: int, x: Tensor, parameter: Tensor) -> Tensor:
    return parameter.float().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@decomposes(aten.fake_quantize_per_tensor_affine)
def fake_quantize(x: Tensor, scale: Parameter, zero: Parameter, least: int, most: int) -> Tensor:
    return ((_codes(x, scale, zero, least, most) - zero) * scale).view(x.shape)


@decomposes(aten.fake_quantize_per_channel_affine)
def fake_quantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, least: int, most: int
) -> Tensor:
    return fake_quantize(x, _along(axis, x, scale), _along(axis, x, zero), least, most)


# PyTorch defines these only once its quantization is imported, hence the names.
@decomposes("quantized_decomposed.quantize_per_tensor")
def quantize(
    x: Tensor, scale: Parameter, zero: Parameter, least: Any, most: Any, dtype: torch.dtype
) -> Tensor:
    return _codes(x, scale, zero, least, most).to(dtype)


@decomposes("quantized_decomposed.quantize_per_channel")
def quantize_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *rest: Any) -> Tensor:
    return quantize(x, _along(axis, x, scale), _along(axis, x, zero), *rest)


@decomposes("quantized_decomposed.dequantize_per_tensor")
def dequantize(codes: Tensor, scale: Parameter, zero: Parameter, *_: Any, **__: Any) -> Tensor:
    return (codes.float() - zero) * scale


@decomposes("quantized_decomposed.dequantize_per_channel")
def dequantize_channels(
    codes: Tensor, scale: Tensor, zero: Tensor | None, axis: int, *_: Any, **__: Any
) -> Tensor:
    shift = 0 if zero is None else _along(axis, codes, zero)
    return dequantize(codes, _along(axis, codes, scale), shift)
