"""Formats that keep floats: all of them in sixteen bits, or only those that are not zero."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from pippin.compression.formats import TORCH_FLOATS, Format, Grid, Rounder
from pippin.compression.storage import DerivedConstant
from pippin.compression.weights import Weight
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.types import DType, Target


@dataclass(frozen=True)
class Floats(Format):
    """Each value is its own code, so there is no grid to fit."""

    bits: int = 16

    @property
    def first_target(self) -> Target:
        return Target.IOS16

    @property
    def code_type(self) -> DType:
        return DType(f"fp{self.bits}")

    def tables(self, weight: Weight) -> dict[str, tuple[DType, tuple[int, ...]]]:
        return {}

    def fit(self, weight: Weight, matrix: torch.Tensor, importance: torch.Tensor | None) -> Grid:
        return {}

    def encode(self, matrix: torch.Tensor, grid: Grid) -> torch.Tensor:
        return matrix.to(TORCH_FLOATS[self.code_type])

    def decode(self, codes: torch.Tensor, grid: Grid) -> torch.Tensor:
        return codes.float()

    def rounder(self, grid: Grid, columns: int) -> Rounder:
        return lambda values, _: self.encode(values, grid).float()


@dataclass(frozen=True)
class Half(Floats):
    """Stored in float16, and widened as the package loads. The arithmetic stays as it was."""

    @property
    def name(self) -> str:
        return "float16"

    def sized_for(self, weight: Weight) -> "Half":
        """A weight that float16 cannot hold keeps its width, and so would not shrink."""
        largest = torch.finfo(torch.float16).max
        is_wide = weight.constant.dtype is DType.FP32
        overflows = is_wide and any(each.abs().max() > largest for each in weight.matrices())
        return replace(self, bits=32) if overflows else self

    def operation(
        self, weight: Weight, codes: Constant, tables: dict[str, Constant]
    ) -> tuple[str, dict[str, Constant]]:
        dtype = ArrayConstant(weight.constant.dtype.value)
        return "constexpr_cast", {"source_val": codes, "output_dtype": dtype}


@dataclass(frozen=True)
class Sparse(Floats):
    """A bit for each value, and the values that are not zero. Nothing is lost."""

    count: int = 0

    @property
    def name(self) -> str:
        return "sparse"

    def sized_for(self, weight: Weight) -> "Sparse":
        count = sum(int(np.count_nonzero(chunk)) for chunk in weight.constant.chunks())
        # Core ML has no empty constants.
        return Sparse(weight.constant.dtype.bits, count or weight.constant.size)

    def nbytes(self, weight: Weight) -> int:
        return (weight.constant.size + self.count * self.bits + 7) // 8

    def operation(
        self, weight: Weight, codes: Constant, tables: dict[str, Constant]
    ) -> tuple[str, dict[str, Constant]]:
        source = weight.constant

        def flags() -> Iterator[np.ndarray]:
            return ((chunk != 0).view(np.uint8) for chunk in source.chunks())

        def values() -> Iterator[np.ndarray]:
            return (chunk[chunk != 0] for chunk in source.chunks())

        mask = DerivedConstant(DType.UINT1, source.shape, flags)
        inputs: dict[str, Constant] = {
            "nonzero_data": DerivedConstant(source.dtype, (self.count,), values),
            "mask": mask,
        }
        if weight.target < Target.IOS18:
            inputs["mask"] = DerivedConstant(DType.UINT8, (mask.nbytes,), mask.packed_chunks)
            inputs["shape"] = ArrayConstant(np.array(source.shape, np.uint32))
        return "constexpr_sparse_to_dense", inputs
