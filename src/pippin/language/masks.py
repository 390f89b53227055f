"""What a model's masks let each token see, as found by asking its own mask functions."""

from collections.abc import Callable

import torch
from torch import Tensor

from pippin.lowering import Unsupported

_ROWS_CHECKED = 64


def first_visible(mask_function: Callable[..., Tensor], context: int) -> Tensor:
    """For each position, the first that it sees: 0 throughout, or a window's or chunk's start."""
    positions = torch.arange(context)
    zero = positions[0]

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return mask_function(zero, zero, queries, keys)

    # By bisection, as the whole mask would be quadratic in the context.
    low, high = torch.zeros_like(positions), positions
    for _ in range(context.bit_length()):
        middle = (low + high) // 2
        seen = sees(positions, middle)
        low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)

    rows = torch.linspace(0, context - 1, _ROWS_CHECKED).long()[:, None]
    if not (sees(rows, positions) == (high[rows] <= positions) & (positions <= rows)).all():
        raise Unsupported(
            "its mask lets tokens see something other than a run of tokens that ends with their own"
        )
    return high
