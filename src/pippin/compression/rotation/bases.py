"""Changes of a layer's basis: W x = (W M⁻¹) (M x).

A rotation spreads each outlier over a block of channels, so that all of a row's values suit one
grid (QuaRot, Ashkboos et al., 2024).
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from pippin.compression.feedback import shrunk
from pippin.compression.recording import Moments
from pippin.compression.weights import Weight
from pippin.runtime.products import project

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 64
_LEAST_SCALE = 1e-3


def block_for(width: int) -> int:
    """How many channels to rotate together; 0 if no useful number divides the width."""
    sizes = range(LARGEST_BLOCK, SMALLEST_BLOCK - 1, -1)
    return next((size for size in sizes if width % size == 0), 0)


@cache
def rotation(block: int) -> torch.Tensor:
    """An orthogonal matrix with no large entry, whose rows sum to 1.

    That keeps a vector's mean as well as its length, so it commutes with layer norms too.
    """
    places = torch.arange(block, dtype=torch.float64)
    angles = places.outer(places) * (math.tau / block)
    signs = torch.randint(2, (block,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    hartley = (angles.cos() + angles.sin()) * signs / math.sqrt(block)
    mirror = torch.nn.functional.normalize(hartley.sum(1) - 1, dim=0)
    return (hartley - 2 * mirror.outer(mirror @ hartley)).float()


def rotated(rows: torch.Tensor, block: int) -> torch.Tensor:
    if not block:
        return rows
    return project(rows.reshape(-1, block), rotation(block), None).view(rows.shape)


@dataclass(frozen=True, eq=False)
class Basis:
    """A layer's input x becomes (x - shift) / scale, and is then rotated or multiplied."""

    block: int = 0
    scale: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    matrix: torch.Tensor | None = None

    def weights(self, rows: torch.Tensor) -> torch.Tensor:
        """The rows that give the same products with the new inputs, but for the shift."""
        if self.matrix is not None:
            return project(rows, self._dual, None)
        return rotated(rows if self.scale is None else rows * self.scale, self.block)

    def inputs(self, rows: torch.Tensor) -> torch.Tensor:
        rows = rows if self.shift is None else rows - self.shift
        return self._mixed(rows * self._gain)

    def second_moments(self, moments: Moments, weight: Weight) -> torch.Tensor:
        """Of the new inputs. Shrinking comes before mixing, while outliers are channels apart."""
        mean, second = moments.mean, moments.second
        if (shift := self.shift) is not None:
            second, mean = second.addr(mean, -shift).addr_(shift, shift - mean), mean - shift
            second.diagonal().clamp_(min=0)
        if self.scale is not None:
            second, mean = (second * self._gain).mul_(self._gain[:, None]), mean * self._gain
        return self._mixed(self._mixed(shrunk(Moments(mean, second, moments.rows), weight)).T)

    def _mixed(self, rows: torch.Tensor) -> torch.Tensor:
        if self.matrix is not None:
            return project(rows.contiguous(), self.matrix, None)
        return rotated(rows, self.block)

    @cached_property
    def _gain(self) -> torch.Tensor:
        """A norm's weight may be 0, and what it multiplied is then unknown."""
        if self.scale is None:
            return torch.ones(())
        return 1 / self.scale.abs().clamp(min=_LEAST_SCALE).copysign(self.scale)

    @cached_property
    def _dual(self) -> torch.Tensor:
        assert self.matrix is not None
        return self.matrix.double().inverse().T.float().contiguous()


PLAIN = Basis()
