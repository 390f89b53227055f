"""Noise that stays the same, so that runs of a model which draws some can be compared."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_IS_FIXED = ContextVar("is_fixed", default=False)


@contextmanager
def fixed_noise() -> Iterator[None]:
    """Has each random op of the portable runtime draw as from `fixed_generator`."""
    token = _IS_FIXED.set(True)
    try:
        yield
    finally:
        _IS_FIXED.reset(token)


def is_noise_fixed() -> bool:
    return _IS_FIXED.get()


def fixed_generator(shape: Sequence[int], device: torch.device | str = "cpu") -> torch.Generator:
    """It depends only on the count, so draws need not come in the same order, or all be made."""
    return torch.Generator(device).manual_seed(torch.Size(shape).numel())
