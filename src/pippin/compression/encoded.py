"""One weight in one format, as lazy constants."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch

from pippin.compression.feedback import Feedback
from pippin.compression.formats import TORCH_FLOATS, Format, Grid
from pippin.compression.storage import DerivedConstant, Scratch, Stored
from pippin.compression.weights import Weight
from pippin.errors import PippinError
from pippin.package.constant import CHUNK_ELEMENTS, Constant

# Feedback loops over columns in Python, so it wants many rows at a time.
_FEEDBACK_ELEMENTS = 8 * CHUNK_ELEMENTS

_StoredGrid = dict[str, Stored]


class Encoded:
    """Plain rounding. Nothing is computed until it is asked for, and codes are never kept."""

    is_exact = False
    """Whether it keeps the weight's values."""

    def __init__(self, weight: Weight, format: Format, scratch: Scratch) -> None:
        self.weight = weight
        self.format = format
        self._scratch = scratch

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(self.weight)

    @cached_property
    def operation(self) -> tuple[str, dict[str, Constant]]:
        """The type and inputs of the op that stands for the weight in a package."""
        weight, format = self.weight, self.format
        codes = DerivedConstant(
            format.code_type,
            weight.constant.shape,
            lambda: (weight.restored(piece) for piece, _ in self._pieces()),
        )
        tables: dict[str, Constant] = {
            name: DerivedConstant(dtype, shape, partial(self._table, name))
            for name, (dtype, shape) in format.tables(weight).items()
        }
        return format.operation(weight, codes, tables)

    @cached_property
    def dense(self) -> Constant:
        """The values that we mean that op to give."""
        source = self.weight.constant

        def pieces() -> Iterator[np.ndarray]:
            for codes, grid in self._pieces():
                values = self.format.decode(codes, grid)
                yield self.weight.restored(values.to(TORCH_FLOATS[source.dtype]))

        return DerivedConstant(source.dtype, source.shape, pieces, source.name)

    @cached_property
    def _grids(self) -> list[_StoredGrid]:
        return [self._store(self._fit(matrix, None)) for matrix in self._matrices()]

    def _pieces(self) -> Iterator[tuple[torch.Tensor, Grid]]:
        """Codes, with the grid that they refer to."""
        for stored, matrix in zip(self._grids, self._matrices(), strict=True):
            grid = _load(stored)
            yield self.format.encode(matrix, grid), grid

    def _table(self, name: str) -> list[np.ndarray]:
        whole = torch.cat([grid[name]() for grid in self._grids]).numpy()
        return [self.weight.tiled(whole, self.weight.outputs // self.format.rows_together)]

    def _matrices(self, elements: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        return self.weight.matrices(self.format.rows_together, elements)

    def _fit(self, matrix: torch.Tensor, importance: torch.Tensor | None) -> Grid:
        return self.format.fit(self.weight, finite(self.weight, matrix), importance)

    def _store(self, grid: Grid) -> _StoredGrid:
        return {name: self._scratch.store(table) for name, table in grid.items()}


class Calibrated(Encoded):
    """A searched grid, and error feedback if the inputs are known. The codes wait on disk."""

    def __init__(
        self, weight: Weight, format: Format, scratch: Scratch, feedback: Feedback | None
    ) -> None:
        super().__init__(weight, format, scratch)
        importance = feedback.importance if feedback else torch.ones(weight.columns)
        self._grids = []
        self._codes = []
        for matrix in self._matrices(_FEEDBACK_ELEMENTS):
            grid = self._fit(matrix, importance)
            if feedback:
                matrix = feedback.round(matrix, format.rounder(grid, weight.columns))
            self._grids.append(self._store(grid))
            self._codes.append(scratch.store(format.encode(matrix, grid)))

    def _pieces(self) -> Iterator[tuple[torch.Tensor, Grid]]:
        for codes, grid in zip(self._codes, self._grids, strict=True):
            yield codes(), _load(grid)


def finite(weight: Weight, matrix: torch.Tensor) -> torch.Tensor:
    if not matrix.sum().isfinite():
        raise PippinError(
            f"{weight.name} holds infinite or NaN values, which cannot be compressed."
            f" Leave it out with the rule '{weight.name}=none'."
        )
    return matrix


def _load(stored: _StoredGrid) -> Grid:
    return {name: table() for name, table in stored.items()}
