"""The rounding of activations in a quantized model. That of its weights is folded."""

from typing import Any

import torch
from torch import Tensor, ops

from pippin.capture.quantized import is_quantizer
from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.products import matmul
from pippin.lowering.registry import decomposes, lowers, uses_only_first
from pippin.lowering.value import Size, Value
from pippin.package.constant import ArrayConstant
from pippin.package.types import DType

aten = ops.aten

Parameter = Value | float
_RANGES = {DType.INT8: (-128, 127), DType.UINT8: (0, 255)}


def _number(parameter: Parameter) -> Any:
    """Its value, if it is one number that is known now."""
    if not isinstance(parameter, Value):
        return parameter
    is_number = parameter.is_constant and shapes.volume(parameter.shape) == 1
    return parameter.data().item() if is_number else None


def _grid(b: Builder, scale: float, zero: float, dtype: DType) -> dict[str, Any]:
    # Devices are faster with no zero point.
    point = Value(b, ArrayConstant(zero, dtype), dtype, ()) if zero else None
    return {"scale": float(scale), "zero_point": point}


def _is_fixed(scale: Parameter, zero: Parameter, dtype: DType) -> bool:
    """Whether Core ML's own ops take this grid."""
    low, high = _RANGES[dtype]
    return (_number(scale) or 0) > 0 and _number(zero) in range(low, high + 1)


def _codes(b: Builder, x: Value, scale: Parameter, zero: Parameter, least: Any, most: Any) -> Value:
    """Whole numbers, in an eight-bit type where one holds them."""
    least, most = _number(least), _number(most)
    dtype = DType.INT8 if least < 0 else DType.UINT8
    low, high = _RANGES[dtype]
    if not low <= least <= most <= high:
        return formulas.clamp(formulas.round_to_even(x * (1 / scale)) + zero, least, most)
    if not _is_fixed(scale, zero, dtype):
        x, scale, zero = x / scale + zero, 1, 0
    step, shift = _number(scale), _number(zero)
    if (least, most) != (low, high):
        x = formulas.clamp(x, (least - shift) * step, (most - shift) * step)
    return b.emit("quantize", input=x, output_dtype=dtype.value, **_grid(b, step, shift, dtype))


def _values(b: Builder, codes: Value, scale: Parameter, zero: Parameter) -> Value:
    if (cast := codes.made_by("cast")) and cast["x"].dtype in _RANGES:
        codes = cast["x"]
    if codes.dtype in _RANGES:
        if _is_fixed(scale, zero, codes.dtype):
            grid = _grid(b, _number(scale), _number(zero), codes.dtype)
            return b.emit("dequantize", input=codes, **grid)
        codes = b.emit("dequantize", input=codes, scale=1.0)
    return (b.cast(codes, DType.FP32) - zero) * scale


def _along(axis: int, x: Value, parameter: Value | None) -> Parameter:
    ones = [1] * (x.rank - 1 - x.axis(axis))
    return 0 if parameter is None else shapes.reshape(parameter, (x.shape[axis], *ones))


def _single(parameter: Parameter) -> Parameter:
    return shapes.reshape(parameter, ()) if isinstance(parameter, Value) else parameter


@lowers(aten.fake_quantize_per_tensor_affine)
def fake_quantize(
    b: Builder, x: Value, scale: Parameter, zero: Parameter, least: int, most: int
) -> Value:
    if _number(zero) == 128 and least >= 0:
        zero, least, most = 0, least - 128, most - 128
    scale, zero = _single(scale), _single(zero)
    return _values(b, _codes(b, x, scale, zero, least, most), scale, zero)


@lowers(aten.fake_quantize_per_tensor_affine_cachemask)
def fake_quantize_with_mask(b: Builder, *arguments: Any) -> Any:
    return [fake_quantize(b, *arguments), None] if uses_only_first(b.node) else NotImplemented


@lowers(aten.fake_quantize_per_channel_affine)
def fake_quantize_channels(
    b: Builder, x: Value, scales: Value, zeros: Value, axis: int, least: int, most: int
) -> Value:
    scale, zero = _along(axis, x, scales), _along(axis, x, zeros)
    return _values(b, _codes(b, x, scale, zero, least, most), scale, zero)


# PyTorch and torchao define these only once their quantization is imported, hence the names.
@lowers("quantized_decomposed.quantize_per_tensor")
def quantize(
    b: Builder, x: Value, scale: Parameter, zero: Parameter, least: Any, most: Any
) -> Value:
    return _codes(b, x, _single(scale), _single(zero), least, most)


@lowers("quantized_decomposed.dequantize_per_tensor")
def dequantize(
    b: Builder, codes: Value, scale: Parameter, zero: Parameter, *_: Any, out_dtype: Any
) -> Value:
    return _values(b, codes, _single(scale), _single(zero))


@lowers("quantized_decomposed.quantize_per_channel")
def quantize_channels(
    b: Builder, x: Value, scales: Value, zeros: Value, axis: int, least: int, most: int
) -> Value:
    return _codes(b, x, _along(axis, x, scales), _along(axis, x, zeros), least, most)


@lowers("quantized_decomposed.dequantize_per_channel")
def dequantize_channels(
    b: Builder, codes: Value, scales: Value, zeros: Value | None, axis: int, *_: Any, out_dtype: Any
) -> Value:
    return _values(b, codes, _along(axis, codes, scales), _along(axis, codes, zeros))


@lowers("quantized_decomposed.quantize_per_token")
def quantize_tokens(
    b: Builder, x: Value, scale: Value, zero: Value, least: int, most: int
) -> Value:
    return _codes(b, x, scale, zero, least, most)


@lowers("quantized_decomposed.dequantize_per_token")
def dequantize_tokens(b: Builder, codes: Value, scale: Value, zero: Value, *_: Any) -> Value:
    return _values(b, codes, scale, zero)


def _in_blocks(x: Value, block: list[Size], scale: Value, zero: Value | None) -> Any:
    """The scale and zero point, to broadcast. None unless each block spans an axis or one place."""
    if any(own not in (1, size) for own, size in zip(block, x.shape, strict=True)):
        return None
    shape = tuple(size if own == 1 else 1 for own, size in zip(block, x.shape, strict=True))
    return shapes.reshape(scale, shape), 0 if zero is None else shapes.reshape(zero, shape)


@lowers("torchao.quantize_affine")
def quantize_blocks(
    b: Builder,
    x: Value,
    block: list[Size],
    scale: Value,
    zero: Value | None,
    dtype: torch.dtype,
    least: int | None,
    most: int | None,
) -> Any:
    if dtype not in (torch.int8, torch.uint8) or not (grid := _in_blocks(x, block, scale, zero)):
        return NotImplemented
    limits = torch.iinfo(dtype)
    least, most = limits.min if least is None else least, limits.max if most is None else most
    return _codes(b, x, grid[0], grid[1], least, most)


@lowers("torchao.dequantize_affine")
def dequantize_blocks(
    b: Builder, codes: Value, block: list[Size], scale: Value, zero: Value | None, *_: Any
) -> Any:
    grid = _in_blocks(codes, block, scale, zero)
    return _values(b, codes, *grid) if grid else NotImplemented


@lowers(aten._int_mm)
def product_of_codes(b: Builder, x: Value, weight: Value) -> Any:
    """A quantized layer's sums are about to be scaled, so float32 will do, and keeps a weight."""
    if not (weight.is_constant and any(is_quantizer(node.target) for node in b.node.graph.nodes)):
        return matmul(b, x, weight)
    with b.exact():
        return matmul(b, b.cast(x, DType.FP32), weight)


def _range_with_zero(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return x.amin(axis, True).clamp(max=0), x.amax(axis, True).clamp(min=0)


@decomposes("quantized_decomposed.choose_qparams")
def choose_grid(x: Tensor, least: int, most: int, eps: float, _: Any) -> tuple[Tensor, Tensor]:
    low, high = _range_with_zero(x.reshape(1, -1), 1)
    scale = ((high - low) / (most - least)).clamp(min=eps)
    return scale[0], (least - (low / scale).round()).clamp(least, most)[0]


@decomposes("quantized_decomposed.choose_qparams_symmetric")
def choose_symmetric_grid(
    x: Tensor, least: int, most: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax() / ((most - least) / 2)).clamp(min=eps).reshape(1)
    return scale, torch.full_like(scale, 128 * (dtype == torch.uint8))


@decomposes("quantized_decomposed.choose_qparams_per_token_asymmetric")
def choose_grid_per_token(x: Tensor, _: Any) -> tuple[Tensor, Tensor]:
    low, high = _range_with_zero(x, -1)
    scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).eps)
    return scale, (-128 - low / scale).clamp(-128, 127).round()
