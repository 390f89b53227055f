"""Elements narrower than a byte, as Core ML stores them: one bit stream, low bits first.

Packing merges neighbours in pairs, in ever wider lanes, until a lane holds a whole number of bytes.
"""

import math

import numpy as np

from pippin.package.types import DType

GROUP = 8
"""This many elements of any width fill whole bytes."""


def pack(elements: np.ndarray, dtype: DType) -> np.ndarray:
    """The stored bytes of `elements`, which are of `dtype.numpy`."""
    width = dtype.bits
    lowest = -(1 << width - 1) if dtype.numpy.kind == "i" else 0
    if elements.min(initial=0) < lowest or elements.max(initial=0) > lowest + _mask(width):
        raise ValueError(f"some elements do not fit {dtype}")
    lanes = _padded(elements.ravel().view(np.uint8), GROUP) & _mask(width)
    while width % 8:
        half = lanes.itemsize * 8
        pairs = lanes.view(f"<u{lanes.itemsize * 2}")
        lanes = (pairs & _mask(width)) | (pairs >> half << width)
        width *= 2
    if width == 8:
        packed = lanes.astype(np.uint8)
    else:
        packed = lanes.view(np.uint8).reshape(-1, lanes.itemsize)[:, : width // 8].ravel()
    return packed[: (elements.size * dtype.bits + 7) // 8]


def unpack(packed: np.ndarray, dtype: DType, count: int) -> np.ndarray:
    """The first `count` elements of the stored bytes, as a flat array of `dtype.numpy`."""
    width = math.lcm(dtype.bits, 8)
    lane_bytes = width // dtype.bits
    if width == 8:
        lanes = packed.astype(f"<u{lane_bytes}")
    else:
        groups = _padded(packed, width // 8).reshape(-1, width // 8)
        widened = np.zeros((len(groups), lane_bytes), np.uint8)
        widened[:, : width // 8] = groups
        lanes = widened.ravel().view(f"<u{lane_bytes}")
    while width > dtype.bits:
        width //= 2
        pairs = (lanes & _mask(width)) | (lanes >> width << lanes.itemsize * 4)
        lanes = pairs.view(f"<u{lanes.itemsize // 2}")
    elements = lanes[:count].view(dtype.numpy)
    if dtype.numpy.kind == "i":
        sign = 1 << (width - 1)
        elements ^= sign
        elements -= sign
    return elements


def _mask(width: int) -> int:
    return (1 << width) - 1


def _padded(flat: np.ndarray, multiple: int) -> np.ndarray:
    missing = -flat.size % multiple
    return np.pad(flat, (0, missing)) if missing else flat
