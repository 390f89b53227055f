"""Caches of keys and values, of shape (slots, heads, rows, width) or with a 1 after the slots.

In a ring buffer of n rows, position p is in row p % n.
"""

from typing import Any

import torch
from torch import Tensor


def write_cache(cache: Tensor, x: Tensor, slot: int, offset: int, row: Any) -> Tensor:
    """The cache with `x`, of shape (1, heads, tokens, width), from row `offset + row` of a slot."""
    _, heads, tokens, width = x.shape
    cache, start = cache.clone(), offset + int(row)
    cache[slot, ..., :heads, start : start + tokens, :width] = x[0]
    return cache


def read_cache(cache: Tensor, slot: int, offset: int, shape: list[int], rows: int) -> Tensor:
    """The first `rows` of the tensor of shape (heads, rows, width) that starts at row `offset`."""
    heads, _, width = shape
    return cache[slot, ..., :heads, offset : offset + rows, :width].reshape(1, heads, rows, width)


def ring_positions(rows: Tensor, end: Any, size: int) -> Tensor:
    """The positions that these rows hold after `end` tokens. Negative where there is none."""
    return end - 1 - (end + (size - 1) - rows) % size


def ring_sources(rows: Tensor, start: Any, end: Any, size: int) -> Tensor:
    """For each row, where its new content is in the old rows followed by tokens `start:end`."""
    new = ring_positions(rows, end, size) - start
    return torch.where(new >= 0, new + rows.shape[0], rows)


def ring_row(position: Tensor, size: int, wrapped: int) -> Tensor:
    """The row of a position; or where to write a block of `wrapped` tokens a second time.

    That puts the tokens which overran the ring at its start, and the others before its start.
    """
    row = position % size
    return (row - size).clamp(min=-wrapped) if wrapped else row
