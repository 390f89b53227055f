"""How MIL's element types are held in PyTorch, and the limits on what a prediction may use."""

import math
import mmap
from collections.abc import Sequence
from functools import cache
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.types import DType

MAX_ELEMENTS = 1 << 31
MAX_LOOP_TRIPS = 100_000

_LEAST_MAPPED = 1 << 16
_FEW = 64
"""Up to this many values, Python is quicker than a kernel."""

# PyTorch has few kernels for these, so each is held in the next signed type.
_HELD_AS = {DType.UINT16: DType.INT32, DType.UINT32: DType.INT64, DType.UINT64: DType.INT64}


class Int32Overflow(PippinError, ValueError):
    """A value is too large for Core ML's widest integer."""


def restated(error: Exception, message: str) -> PippinError:
    """The error for a user, which stays an `Int32Overflow` if it was one."""
    return Int32Overflow(message) if isinstance(error, Int32Overflow) else PippinError(message)


@cache
def held_as(dtype: DType) -> torch.dtype:
    return getattr(torch, _HELD_AS.get(dtype, dtype).numpy.name)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type to compute in, so that a result is rounded once and an overflow shows."""
    if dtype.is_floating_point:
        return torch.float32 if dtype is torch.float16 else dtype
    return dtype if dtype is torch.bool else torch.int64


def from_array(array: np.ndarray) -> Tensor:
    """A tensor on the array's own memory where possible. The memory may be read-only."""
    dtype = DType.of(array.dtype.newbyteorder("="))
    array = np.require(array, _HELD_AS.get(dtype, dtype).numpy, ["C", "A"])
    # Unlike `from_numpy`, this takes a read-only mapping without a warning.
    return torch.from_dlpack(array)


def mapped_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For what lasts. It takes memory only as it is filled, and leaves no holes in the heap."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_MAPPED or device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)


def narrow(values: Tensor, dtype: DType) -> Tensor:
    """Casts, and refuses what an integer type cannot hold."""
    if dtype.is_integer and values.dtype is not torch.bool:
        below, above = _just_outside(dtype)
        for number in extremes(values):
            if not below < number < above:
                kind = Int32Overflow if dtype is DType.INT32 else ValueError
                raise kind(f"{number} does not fit in {dtype}")
    return values.to(dtype=held_as(dtype))


def extremes(values: Tensor) -> list[float]:
    """Some of the values, among them the least, the greatest and any NaN."""
    if values.numel() > _FEW:
        return [extreme.item() for extreme in values.aminmax()]
    return (values if values.ndim == 1 else values.flatten()).tolist()


@cache
def _just_outside(dtype: DType) -> tuple[int, int]:
    lowest = 0 if dtype.numpy.kind == "u" else -(1 << dtype.bits - 1)
    return lowest - 1, lowest + (1 << dtype.bits)


def broadcast_within_limit(*shapes: Sequence[int]) -> None:
    """Refuses shapes that together would broadcast to a result that is too large."""
    if math.prod(map(math.prod, shapes)) > MAX_ELEMENTS:
        within_limit(
            [max(sizes) for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]
        )


def within_limit(shape: Sequence[int]) -> Sequence[int]:
    """Returns a shape that is about to be allocated, unless it is too large."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"shape {tuple(shape)} is past the limit of {MAX_ELEMENTS:,} elements")
    return shape
