"""Matrices of 4-bit and 8-bit codes that are used without ever being decoded whole.

PyTorch's kernels for quantized embedding bags give a weighted sum of rows of codes, in fp32. With
the matrix transposed, and a bag for each block of inputs, that is a product. Its other packed
kernels are quick only in bfloat16, which is too coarse to stand for fp16.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pippin.package.constant import Constant
from pippin.package.program import Operation
from pippin.package.types import DType
from pippin.runtime.tensors import from_array, mapped_zeros

USES = {("linear", "weight"), ("conv", "weight"), ("gather", "x")}
"""The parameters of ops whose kernels take a `Packed`."""

_LEAST_ELEMENTS = 1 << 16
# With fewer, a product spends its time between kernels. With more, a prompt takes more memory.
_PIECE_OUTPUTS = 2048
_SMALLEST_BLOCK = 16
# With one scale for a whole row, bags of this size let the threads share the work.
_BAG = 256
_CODES = (DType.INT4, DType.UINT4, DType.INT8, DType.UINT8)
_PARAMETERS = {
    "constexpr_blockwise_shift_scale": ("data", "scale", "offset"),
    "constexpr_affine_dequantize": ("quantized_data", "scale", "zero_point"),
}
# Elsewhere those kernels are plain loops.
_HAS_KERNELS = "fbgemm" in torch.backends.quantized.supported_engines


class _Piece(NamedTuple):
    """Some of the outputs."""

    table: Tensor
    """By block, a row for each input, then any of offsets. Each ends in its sign and bias."""
    scales: Tensor
    """By block and output."""


class Packed:
    """`scale * (data - offset)`, where each row of the matrix has a scale for each block."""

    def __init__(
        self, data: Constant, scale: Constant, offset: Constant | None, dtype: torch.dtype
    ) -> None:
        self.shape, self.ndim, self.dtype = torch.Size(data.shape), len(data.shape), dtype
        self._data, self._scale, self._offset = data, scale, offset
        self._outputs, self._inputs = data.shape[:2]
        self._block = self._inputs // _grid(scale)[1]
        if self._block == self._inputs and math.gcd(self._block, _BAG) >= _SMALLEST_BLOCK:
            self._block = math.gcd(self._block, _BAG)
        self._blocks = self._inputs // self._block
        self._is_nibbles = data.dtype.bits == 4
        ops = torch.ops.quantized
        self._kernel = (
            ops.embedding_bag_4bit_rowwise_offsets
            if self._is_nibbles
            else ops.embedding_bag_byte_rowwise_offsets
        ).default

    @staticmethod
    def of(operation: Operation, dtype: torch.dtype) -> "Packed | None":
        """The result of a `constexpr_*` op in `dtype`, if it suits the kernels."""
        if not _HAS_KERNELS or operation.type not in _PARAMETERS:
            return None
        names = _PARAMETERS[operation.type]
        data, scale, offset = (operation.inputs.get(name, (None,))[0] for name in names)
        if not (isinstance(data, Constant) and isinstance(scale, Constant)):
            return None
        if not (offset is None or (isinstance(offset, Constant) and offset.dtype is data.dtype)):
            return None
        is_matrix = data.size >= _LEAST_ELEMENTS and math.prod(data.shape[:2]) == data.size
        if not (is_matrix and len(data.shape) > 1 and data.dtype in _CODES):
            return None
        declared = operation.outputs[0].tensor
        if declared.shape != data.shape or declared.dtype is not scale.dtype:
            return None
        tables = [scale] if offset is None else [scale, offset]
        if operation.type == "constexpr_affine_dequantize":
            fits = all(len(x.shape) < 2 for x in tables) and operation.literal("axis") == 0
        else:
            fits = all(x.shape == scale.shape and len(x.shape) == len(data.shape) for x in tables)
        if not (fits and scale.dtype.is_float and all(_suits(x, data) for x in tables)):
            return None
        # No decoded value may overflow, since few of them are ever rounded.
        most = torch.finfo(dtype).max / (1 << data.dtype.bits)
        is_finite = all(from_array(chunk).abs().max() <= most for chunk in scale.chunks())
        return Packed(data, scale, offset, dtype) if is_finite else None

    def __len__(self) -> int:
        return self._outputs

    def times(self, x: Tensor) -> Tensor:
        """x @ matrix.T in fp32, for a few rows. The matrix's values are not rounded first."""
        if x.shape[-1] != self._inputs:
            raise ValueError(f"x has shape {tuple(x.shape)}, and the weight {tuple(self.shape)}")
        weights = x.float().reshape(-1, self._block)
        if self._offset is not None:
            weights = torch.cat((weights, weights.sum(1, True)), 1)
        count = len(weights) // self._blocks
        bags = _block_bags(count, self._blocks, weights.shape[1])
        weights = weights.flatten()
        sums = [
            self._kernel(table, *bags, False, 0, False, weights, None, False)
            .view(count, self._blocks, -1)
            .mul_(scales)
            .sum(1)
            for table, scales in self._pieces
        ]
        return (sums[0] if len(sums) == 1 else torch.cat(sums, 1)).view(*x.shape[:-1], -1)

    def decoded_pieces(self) -> Iterator[Tensor]:
        """The matrix's rounded values in fp32, some rows at a time."""
        bags = _input_bags(self._blocks, self._block, self._offset is not None)
        for table, scales in self._pieces:
            steps = self._kernel(table, *bags, False, 0, False, None, None, False)
            steps.view(self._blocks, self._block, -1).mul_(scales[:, None])
            yield steps.copy_(steps.to(self.dtype)).T

    def decoded(self) -> Tensor:
        return torch.cat([each.to(self.dtype) for each in self.decoded_pieces()]).view(self.shape)

    def rows(self, places: Tensor) -> Tensor:
        """`decoded()[places]`."""
        flat = places.flatten()
        result = torch.empty(len(flat), self._inputs, dtype=self.dtype)
        homes = flat // _PIECE_OUTPUTS
        for home in set(homes.tolist()):
            (table, scales), chosen = self._pieces[home], homes == home
            columns = flat[chosen] % _PIECE_OUTPUTS
            codes = table[:, columns // 2 if self._is_nibbles else columns].int()
            codes = (codes >> columns % 2 * 4) & 15 if self._is_nibbles else codes
            codes = codes.view(self._blocks, -1, len(columns))
            zero = self._zero if self._offset is None else codes[:, -1:]
            values = (codes[:, : self._block] - zero) * scales[:, None, columns]
            result[chosen] = values.flatten(0, 1).T.to(self.dtype)
        return result.view(*places.shape, *self.shape[1:])

    def forget(self) -> None:
        vars(self).pop("_pieces", None)

    @property
    def _zero(self) -> int:
        """What a table holds for the code 0."""
        return 1 << self._data.dtype.bits - 1 if self._data.dtype.numpy.kind == "i" else 0

    @functools.cached_property
    def _pieces(self) -> list[_Piece]:
        """In NumPy, since the C heap seldom reuses the aligned blocks that PyTorch frees."""
        scales = self._by_block(self._scale)
        offsets = None if self._offset is None else self._by_block(self._offset)
        pieces: list[_Piece] = []
        for codes in _regrouped(self._data, _PIECE_OUTPUTS):
            span = slice(start := len(pieces) * _PIECE_OUTPUTS, start + len(codes))
            blocks = codes.reshape(len(codes), self._blocks, self._block)
            if offsets is not None:
                blocks = np.concatenate((blocks, offsets[span, :, None]), 2)
            table = _lasting(self._table(blocks), torch.uint8)
            pieces.append(_Piece(table, _lasting(scales[span].T, torch.float32)))
        for constant in filter(None, (self._data, self._scale, self._offset)):
            constant.release()
        return pieces

    def _by_block(self, table: Constant) -> np.ndarray:
        return np.broadcast_to(table.array().reshape(_grid(table)), (self._outputs, self._blocks))

    def _table(self, blocks: np.ndarray) -> np.ndarray:
        codes = blocks.reshape(len(blocks), -1).view(np.uint8) ^ self._zero
        if self._is_nibbles:
            codes = codes[0::2] & 15 | codes[1::2] << 4
        # Codes are centred, so that little cancels between a sum and its offset's.
        centre = self._zero if self._offset is None else 1 << self._data.dtype.bits - 1
        ends = np.empty((*blocks.shape[1:], 2), np.float16 if self._is_nibbles else np.float32)
        ends[:, : self._block], ends[:, self._block :] = (1, -centre), (-1, centre)
        # PyTorch transposes several times as fast.
        table = np.empty((codes.shape[1], len(codes)), np.uint8)
        torch.from_numpy(table).copy_(torch.from_numpy(codes).T)
        return np.concatenate((table, ends.reshape(-1, 2).view(np.uint8)), 1)


def _lasting(values: np.ndarray, dtype: torch.dtype) -> Tensor:
    copy = mapped_zeros(values.shape, dtype, torch.device("cpu"))
    copy.numpy()[...] = values
    return copy


def _grid(table: Constant) -> tuple[int, int]:
    """Into how many blocks a table of scales or offsets cuts the outputs, and the inputs."""
    return (*table.shape, 1, 1)[0], (*table.shape, 1, 1)[1]


def _suits(table: Constant, data: Constant) -> bool:
    (rows, blocks), (outputs, inputs) = _grid(table), data.shape[:2]
    return (
        0 < table.size == rows * blocks
        and rows in (1, outputs)
        and inputs % blocks == 0
        and inputs // blocks >= _SMALLEST_BLOCK
        and (outputs % 2 == 0 or data.dtype.bits == 8)
    )


def _regrouped(data: Constant, step: int) -> Iterator[np.ndarray]:
    """Its rows, `step` at a time."""
    pending: list[np.ndarray] = []
    for chunk in data.chunks():
        rows = np.concatenate([*pending, chunk])
        *whole, last = np.split(rows, range(step, len(rows), step))
        yield from whole
        pending = [last]
    yield from pending


@functools.lru_cache(256)
def _block_bags(count: int, blocks: int, size: int) -> tuple[Tensor, Tensor]:
    """The indices and offsets that make a bag of each block, for each of `count` rows."""
    indices = torch.arange(blocks * size, dtype=torch.int32).repeat(count)
    return indices, torch.arange(0, len(indices), size, dtype=torch.int32)


@functools.lru_cache(64)
def _input_bags(blocks: int, block: int, has_offsets: bool) -> tuple[Tensor, Tensor]:
    """Those that make a bag of each input, with its block's offsets."""
    rows = torch.arange(blocks * (block + has_offsets), dtype=torch.int32).view(blocks, -1)
    if has_offsets:
        rows = torch.stack(torch.broadcast_tensors(rows[:, :-1], rows[:, -1:]), -1)
    return rows.flatten(), torch.arange(0, rows.numel(), 1 + has_offsets, dtype=torch.int32)
