"""What every weight format provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pippin.compression.weights import Weight
from pippin.package.constant import Constant
from pippin.package.types import DType, Target

Grid = dict[str, torch.Tensor]
"""The values that some rows may take, as tables by name, each of (row groups, blocks, ...)."""
Rounder = Callable[[torch.Tensor, int], torch.Tensor]
"""Gives the grid's nearest values to those of one column, which it is told by number."""

TORCH_FLOATS = {DType.FP16: torch.float16, DType.FP32: torch.float32}


@dataclass(frozen=True)
class Format(ABC):
    """A way to store a matrix as small integer codes into a grid of values."""

    bits: int

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def first_target(self) -> Target: ...

    @property
    @abstractmethod
    def code_type(self) -> DType: ...

    @property
    def suits_neural_engine(self) -> bool:
        return True

    @property
    def rows_together(self) -> int:
        """How many rows share one entry of the grid."""
        return 1

    @abstractmethod
    def sized_for(self, weight: Weight) -> "Format":
        """This format with blocks or groups that divide the weight, as the methods below need."""

    @abstractmethod
    def tables(self, weight: Weight) -> dict[str, tuple[DType, tuple[int, ...]]]:
        """The type and shape that each table of the grid has in the package."""

    @abstractmethod
    def fit(self, weight: Weight, matrix: torch.Tensor, importance: torch.Tensor | None) -> Grid:
        """A grid for some rows: the quickest, or the best for errors weighted by column."""

    @abstractmethod
    def encode(self, matrix: torch.Tensor, grid: Grid) -> torch.Tensor:
        """The codes of the nearest values."""

    @abstractmethod
    def decode(self, codes: torch.Tensor, grid: Grid) -> torch.Tensor: ...

    @abstractmethod
    def rounder(self, grid: Grid, columns: int) -> Rounder: ...

    @abstractmethod
    def operation(
        self, weight: Weight, codes: Constant, tables: dict[str, Constant]
    ) -> tuple[str, dict[str, Constant]]:
        """The type and inputs of the op that gives the weight back."""

    def nbytes(self, weight: Weight) -> int:
        tables = self.tables(weight).values()
        table_bits = sum(dtype.bits * torch.Size(shape).numel() for dtype, shape in tables)
        return (weight.constant.size * self.bits + table_bits + 7) // 8


def divisor_from(size: int, least: int) -> int:
    """The smallest divisor of `size` that is at least `least`, or else `size` itself."""
    return next((each for each in range(least, size) if size % each == 0), size)
