"""Compressed weights, and quantized activations."""

import math

import torch
from torch import Tensor

from pippin.package import bits
from pippin.package.types import DType, Target
from pippin.runtime.ops.registry import Results, Wide, op
from pippin.runtime.tensors import within_limit


def _along(values: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """A scalar or vector, shaped to broadcast along an axis of x."""
    if values.numel() == 1:
        return values.reshape(())
    if axis is None:
        raise ValueError("a vector of scales or zero points needs an axis")
    return values.reshape(-1, *[1] * (x.ndim - 1 - range(x.ndim)[axis]))


def _in_blocks(x: Tensor, counts: torch.Size) -> tuple[Tensor, list[int]]:
    """x with each axis split into (block, place), and the shape of one value for each block."""
    if any(size % count for size, count in zip(x.shape, counts, strict=True)):
        raise ValueError(f"shape {tuple(x.shape)} cannot be cut into {tuple(counts)} blocks")
    split = [n for size, count in zip(x.shape, counts, strict=True) for n in (count, size // count)]
    return x.reshape(split), [n for count in counts for n in (count, 1)]


def _unpack(packed: Tensor, width: int, shape: list[int]) -> Tensor:
    count = math.prod(within_limit(shape))
    if len(packed) != math.ceil(count * width / 8):
        raise ValueError(f"{len(packed)} bytes do not hold {count} values of {width} bits")
    if width < 8:
        elements = bits.unpack(packed.cpu().numpy(), DType(f"uint{width}"), count)
        packed = torch.from_numpy(elements).to(packed.device)
    return packed.reshape(shape)


@op(since=Target.IOS17)
def quantize(
    input: Wide,
    scale: Wide,
    output_dtype: str,
    zero_point: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    steps = (input / _along(scale, input, axis)).round_()
    if zero_point is not None:
        steps += _along(zero_point, input, axis)
    bounds = torch.iinfo(getattr(torch, DType(output_dtype).numpy.name))
    return steps.clamp_(bounds.min, bounds.max)


@op(since=Target.IOS17)
def dequantize(
    input: Tensor, scale: Wide, zero_point: Tensor | None = None, axis: int | None = None
) -> Tensor:
    steps = input.float() if zero_point is None else input.float() - _along(zero_point, input, axis)
    return steps * _along(scale, input, axis)


@op(since=Target.IOS16)
def constexpr_affine_dequantize(
    quantized_data: Tensor, zero_point: Tensor, scale: Wide, axis: int
) -> Tensor:
    return dequantize(quantized_data, scale, zero_point, axis)


@op(since=Target.IOS16)
def constexpr_cast(source_val: Tensor, output_dtype: str) -> Tensor:
    return source_val


@op(since=Target.IOS18)
def constexpr_blockwise_shift_scale(
    data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> Tensor:
    # fp16 holds a difference of 8-bit integers exactly, so the result is still rounded just once.
    exact = not data.is_floating_point() and (offset is None or not offset.is_floating_point())
    dtype = scale.dtype if exact and data.element_size() == 1 else torch.float32
    blocks, per_block = _in_blocks(data.to(dtype, copy=True), scale.shape)
    if offset is not None:
        blocks -= offset.reshape(per_block)
    return blocks.mul_(scale.reshape(per_block)).reshape(data.shape)


@op("constexpr_lut_to_dense", since=Target.IOS16)
def packed_lut_to_dense(indices: Tensor, lut: Tensor, shape: list[int]) -> Tensor:
    return lut[_unpack(indices, (len(lut) - 1).bit_length(), shape).int()]


@op(since=Target.IOS18)
def constexpr_lut_to_dense(indices: Tensor, lut: Tensor, vector_axis: int | None = None) -> Tensor:
    *_, entries, width = lut.shape
    blocks, per_block = _in_blocks(indices, lut.shape[:-2])
    if indices.numel() and (highest := int(indices.max())) >= entries:
        raise ValueError(f"index {highest} is out of range for a table of {entries}")
    starts = torch.arange(0, lut.numel() // width, entries, dtype=torch.int32, device=lut.device)
    places = (blocks + starts.reshape(per_block)).flatten()
    vectors = lut.reshape(-1, width).index_select(0, places).reshape(*indices.shape, width)
    if width == 1:
        return vectors.squeeze(-1)
    if vector_axis is None:
        raise ValueError("a table of vectors needs vector_axis")
    axis = range(indices.ndim)[vector_axis]
    return vectors.movedim(-1, axis + 1).flatten(axis, axis + 1)


@op("constexpr_sparse_to_dense", since=Target.IOS16)
def packed_sparse_to_dense(nonzero_data: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    return constexpr_sparse_to_dense(nonzero_data, _unpack(mask, 1, shape))


@op(since=Target.IOS18)
def constexpr_sparse_to_dense(nonzero_data: Tensor, mask: Tensor) -> Tensor:
    if (count := int(mask.count_nonzero())) != nonzero_data.numel():
        raise ValueError(f"the mask has {count} ones, for {nonzero_data.numel()} values")
    return nonzero_data.new_zeros(mask.shape).masked_scatter_(mask.bool(), nonzero_data)


@op(since=Target.IOS18)
def constexpr_lut_to_sparse(
    indices_mask: Tensor, indices_nonzero_data: Tensor, lut: Tensor, vector_axis: int | None = None
) -> Results:
    indices = constexpr_sparse_to_dense(indices_nonzero_data, indices_mask)
    dense = constexpr_lut_to_dense(indices, lut, vector_axis)
    mask = indices_mask.repeat_interleave(lut.shape[-1], vector_axis or 0)
    return mask, dense[mask.bool()]


@op(since=Target.IOS18)
def constexpr_sparse_blockwise_shift_scale(
    data_mask: Tensor, nonzero_data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> Results:
    data = constexpr_sparse_to_dense(nonzero_data, data_mask)
    return data_mask, constexpr_blockwise_shift_scale(data, scale, offset)[data_mask.bool()]
