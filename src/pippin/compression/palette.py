"""Freely chosen values: one lookup table for each group of output channels."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from pippin.compression.formats import TORCH_FLOATS, Format, Grid, Rounder, divisor_from
from pippin.compression.kmeans import cluster_rows
from pippin.compression.storage import DerivedConstant, flattened
from pippin.compression.weights import Weight
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.types import DType, Target

# Groups grow until their codes take this many times the room of their table.
_LEAST_CODES_PER_TABLE = 8


@dataclass(frozen=True)
class Palette(Format):
    group: int = 0
    """Output channels that share a table; 0 for all of them."""

    @property
    def name(self) -> str:
        return f"palette{self.bits}"

    @property
    def first_target(self) -> Target:
        return Target.IOS18 if self.bits == 3 else Target.IOS16

    @property
    def code_type(self) -> DType:
        return DType(f"uint{self.bits}")

    @property
    def rows_together(self) -> int:
        return self.group

    def sized_for(self, weight: Weight) -> "Palette":
        if not self.group or weight.target < Target.IOS18:
            return replace(self, group=weight.outputs)
        table_bits = 2**self.bits * weight.constant.dtype.bits
        least = math.ceil(_LEAST_CODES_PER_TABLE * table_bits / (weight.columns * self.bits))
        return replace(self, group=divisor_from(weight.outputs, max(self.group, least)))

    def tables(self, weight: Weight) -> dict[str, tuple[DType, tuple[int, ...]]]:
        groups = weight.tiling(weight.outputs // self.group, 1)
        return {"lut": (weight.constant.dtype, (*groups, 2**self.bits, 1))}

    def fit(self, weight: Weight, matrix: torch.Tensor, importance: torch.Tensor | None) -> Grid:
        weighting = None if importance is None else importance.repeat(self.group)
        centres = cluster_rows(self._grouped(matrix), 2**self.bits, weighting)
        return {"lut": centres.to(TORCH_FLOATS[weight.constant.dtype])[:, None, :, None]}

    def encode(self, matrix: torch.Tensor, grid: Grid) -> torch.Tensor:
        codes = torch.searchsorted(_edges(_values(grid)), self._grouped(matrix), out_int32=True)
        return codes.to(torch.uint8).reshape(matrix.shape)

    def decode(self, codes: torch.Tensor, grid: Grid) -> torch.Tensor:
        return _values(grid).gather(1, self._grouped(codes).long()).reshape(codes.shape)

    def rounder(self, grid: Grid, columns: int) -> Rounder:
        table = _values(grid)
        edges = _edges(table)

        def nearest(values: torch.Tensor, column: int) -> torch.Tensor:
            return table.gather(1, torch.searchsorted(edges, values.view(len(table), -1))).view(-1)

        return nearest

    def operation(
        self, weight: Weight, codes: Constant, tables: dict[str, Constant]
    ) -> tuple[str, dict[str, Constant]]:
        lut = tables["lut"]
        if weight.target >= Target.IOS18:
            return "constexpr_lut_to_dense", {"indices": codes, "lut": lut}
        return "constexpr_lut_to_dense", {
            "indices": DerivedConstant(DType.UINT8, (codes.nbytes,), codes.packed_chunks),
            "lut": flattened(lut),
            "shape": ArrayConstant(np.array(codes.shape, np.uint32)),
        }

    def _grouped(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.reshape(len(matrix) // self.group, -1).contiguous()


def _values(grid: Grid) -> torch.Tensor:
    return grid["lut"].flatten(1).float()


def _edges(values: torch.Tensor) -> torch.Tensor:
    return (values[:, 1:] + values[:, :-1]) / 2
