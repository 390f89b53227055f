"""What a model's masks let each token see, and how they favour near tokens."""

from collections.abc import Callable
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

_ROWS_CHECKED = 64
# A score this far below the best has no weight in float32.
_HIDING = 5000


@dataclass(frozen=True, eq=False)
class Mask:
    first: Tensor
    """For each position, the first that it sees: 0 throughout, or a window's or chunk's start."""
    slopes: Tensor | None = None
    """For each head, what a score loses with each token of distance, as in ALiBi."""
    by_distance: Tensor | None = None
    """For each head, what a score gains at each distance, as in T5."""

    def sees(self, rows: Tensor) -> Tensor:
        keys = torch.arange(len(self.first))
        return (self.first[rows, None] <= keys) & (keys <= rows[:, None])

    @property
    def window(self) -> int:
        """The most positions that a token sees, its own included."""
        return int((torch.arange(len(self.first)) - self.first).max()) + 1

    def equals(self, other: "Mask") -> bool:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return all(a is b if a is None or b is None else a.equal(b) for a, b in pairs)


def checked_rows(context: int) -> Tensor:
    """The whole mask would be quadratic in the context. These have the first row and the last."""
    return torch.linspace(0, context - 1, _ROWS_CHECKED).long().unique()


def from_function(mask_function: Callable[..., Tensor], context: int) -> Mask | None:
    """By bisection, from one of transformers' mask functions. None if no `Mask` is the same."""
    positions = torch.arange(context)
    zero = positions[0]

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return mask_function(zero, zero, queries, keys)

    low, high = torch.zeros_like(positions), positions
    for _ in range(context.bit_length()):
        middle = (low + high) // 2
        seen = sees(positions, middle)
        low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)

    mask, rows = Mask(high), checked_rows(context)
    return mask if (sees(rows[:, None], positions) == mask.sees(rows)).all() else None


def from_bias(bias: Tensor, rows: Tensor) -> Mask | None:
    """The mask that gives this bias of shape (heads, rows, context), if any do."""
    positions = torch.arange(bias.shape[-1])
    # A softmax does not see what is added to a whole row.
    bias = bias - bias[:, torch.arange(len(rows)), rows][..., None]
    seen = bias > -_HIDING
    window = int(seen[0, -1].sum())
    first = (positions - window + 1).clamp(min=0)
    slopes = -bias[:, -1, -window] / max(window - 1, 1)
    mask = Mask(first, slopes if slopes.any() else None)
    if not (seen == mask.sees(rows)).all():
        return None
    distance = (rows[:, None] - positions).clamp(min=0)
    if torch.allclose(bias[seen], (-slopes[:, None, None] * distance)[seen], rtol=1e-4, atol=2e-3):
        return mask
    table = bias[:, -1].flip(-1).where(positions < window, 0)
    is_by_distance = torch.allclose(bias[seen], table[:, distance][seen], rtol=1e-4, atol=2e-3)
    return Mask(first, None, table) if is_by_distance else None
