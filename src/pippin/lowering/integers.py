"""PyTorch's integer types in int32: narrow ones wrap as they do there, and int64 never does."""

import torch

from pippin.lowering.value import Value

_NARROW = (torch.uint8, torch.int8, torch.int16, torch.uint16)


def wrap(x: Value, dtype: torch.dtype) -> Value:
    """`x` as `dtype` would hold it."""
    if dtype not in _NARROW:
        return x
    limits = torch.iinfo(dtype)
    period = 1 << limits.bits
    return x - (x - limits.min) // period * period
