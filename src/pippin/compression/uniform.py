"""Evenly spaced values: `scale * (code - offset)`, for each channel or each block of its inputs."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pippin.compression.formats import TORCH_FLOATS, Format, Grid, Rounder, divisor_from
from pippin.compression.storage import flattened
from pippin.compression.weights import Weight
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.types import DType, Target

# The least float16. A block of zeros would otherwise divide by zero.
LEAST_SCALE = 2.0**-24
_RANGE_FACTORS = (1.03, 1.0, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8)
_CACHED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Uniform(Format):
    block: int = 0
    """Input channels that share a scale; 0 for all of them."""
    has_offsets: bool = False

    @property
    def name(self) -> str:
        return f"int{self.bits}" + (f"/{self.block}" if self.block else "")

    @property
    def first_target(self) -> Target:
        return Target.IOS16 if self.bits == 8 and not self.block else Target.IOS18

    @property
    def code_type(self) -> DType:
        return DType(f"int{self.bits}")

    @property
    def suits_neural_engine(self) -> bool:
        return not self.block

    @property
    def _lowest(self) -> int:
        return -self._highest - self.has_offsets

    @property
    def _highest(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def sized_for(self, weight: Weight) -> "Uniform":
        return replace(self, block=divisor_from(weight.inputs, self.block)) if self.block else self

    def tables(self, weight: Weight) -> dict[str, tuple[DType, tuple[int, ...]]]:
        shape = weight.tiling(weight.outputs, self._blocks(weight))
        offsets = {"offset": (self.code_type, shape)} if self.has_offsets else {}
        return {"scale": (weight.constant.dtype, shape), **offsets}

    def fit(self, weight: Weight, matrix: torch.Tensor, importance: torch.Tensor | None) -> Grid:
        blocks = matrix.reshape(len(matrix), self._blocks(weight), -1)
        if importance is None or not self.has_offsets:
            scale, offset = self._spanning(*_bounds(blocks))
        else:
            weighting = importance.reshape(blocks.shape[1:]) / importance.mean()
            parts = blocks.split(max(1, _CACHED_ELEMENTS // weight.columns))
            searched = [self._search(part, weighting) for part in parts]
            scale, offset = map(torch.cat, zip(*searched, strict=True))
        grid = {"scale": scale.clamp(min=LEAST_SCALE).to(TORCH_FLOATS[weight.constant.dtype])}
        return grid | ({"offset": offset.to(torch.int8)} if self.has_offsets else {})

    def encode(self, matrix: torch.Tensor, grid: Grid) -> torch.Tensor:
        scale, offset = _columns(grid)
        codes = (matrix.reshape(*scale.shape[:2], -1) / scale).round_().add_(offset)
        return codes.clamp_(self._lowest, self._highest).to(torch.int8).reshape(matrix.shape)

    def decode(self, codes: torch.Tensor, grid: Grid) -> torch.Tensor:
        scale, offset = _columns(grid)
        steps = codes.reshape(*scale.shape[:2], -1).float().sub_(offset)
        return steps.mul_(scale).reshape(codes.shape)

    def rounder(self, grid: Grid, columns: int) -> Rounder:
        scale, offset = (table[..., 0].T.contiguous() for table in _columns(grid))
        blocks = list(zip(scale, self._lowest - offset, self._highest - offset, strict=True))
        width = columns // len(blocks)

        def nearest(values: torch.Tensor, column: int) -> torch.Tensor:
            step, fewest, most = blocks[column // width]
            return (values / step).round_().clamp_(fewest, most).mul_(step)

        return nearest

    def operation(
        self, weight: Weight, codes: Constant, tables: dict[str, Constant]
    ) -> tuple[str, dict[str, Constant]]:
        if weight.target >= Target.IOS18:
            return "constexpr_blockwise_shift_scale", {"data": codes, **tables}
        zeros = ArrayConstant(np.zeros(weight.outputs, np.int8))
        return "constexpr_affine_dequantize", {
            "quantized_data": codes,
            "scale": flattened(tables["scale"]),
            "zero_point": flattened(tables.get("offset", zeros)),
            "axis": ArrayConstant(weight.axes.rows[-1], DType.INT32),
        }

    def _blocks(self, weight: Weight) -> int:
        return weight.inputs // self.block if self.block else 1

    def _spanning(
        self, low: torch.Tensor, high: torch.Tensor, factor: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The scale and offset whose values cover the middle `factor` of each range."""
        if not self.has_offsets:
            return torch.maximum(-low, high) / self._highest, torch.zeros_like(low)
        scale = ((high - low) * (factor / (self._highest - self._lowest))).clamp_(min=LEAST_SCALE)
        middle = (self._lowest + self._highest - (high + low) / scale) / 2
        return scale, middle.round_().clamp_(self._lowest, self._highest)

    def _search(
        self, blocks: torch.Tensor, importance: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Try narrower ranges, each with the least-squares scale for the codes that it gives."""
        low, high = _bounds(blocks)
        best_scale, best_offset = self._spanning(low, high)
        best_gain = torch.zeros_like(low)
        for factor in _RANGE_FACTORS:
            scale, offset = self._spanning(low, high, factor)
            shift = offset[..., None]
            steps = (blocks / scale[..., None]).round_().add_(shift)
            steps.clamp_(self._lowest, self._highest).sub_(shift)
            weighted = steps * importance
            overlap = torch.linalg.vecdot(weighted, blocks)
            scale = overlap / torch.linalg.vecdot(weighted, steps)
            # The drop in squared error. It is NaN, and so no better, for a block of zeros.
            gain = overlap * scale
            better = gain > best_gain
            best_gain = gain.where(better, best_gain)
            best_scale = scale.where(better, best_scale)
            best_offset = offset.where(better, best_offset)
        return best_scale, best_offset


@dataclass(frozen=True)
class W8A8(Uniform):
    """int8 weights whose inputs are quantized as well."""

    bits: int = 8

    @property
    def name(self) -> str:
        return "w8a8"

    @property
    def first_target(self) -> Target:
        return Target.IOS17


def _bounds(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """They take in zero, because an offset is itself a code."""
    return blocks.amin(-1).clamp_(max=0), blocks.amax(-1).clamp_(min=0)


def _columns(grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and offsets, ready to broadcast over (rows, blocks, width)."""
    scale = grid["scale"].float()[..., None]
    return scale, grid["offset"].float()[..., None] if "offset" in grid else torch.zeros_like(scale)
