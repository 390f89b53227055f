"""Tell computed tables from learned weights by their values, as a package has nothing else.

Rounding errors average out in a learned weight. In a mask, a rotary table or a filter bank they
change the meaning.
"""

import numpy as np

from pippin.compression.weights import Weight

_MASKING_MAGNITUDE = 5e3
_LINE = 32
_LINES_PER_TABLE = 64
_SHORTEST_LINE = 16
_CORNER = 256


def table_kind(weight: Weight) -> str | None:
    """What kind of table this is, going by its first rows; None for a learned weight."""
    corner = next(weight.matrices(elements=_CORNER * weight.columns)).numpy()[:_CORNER]
    low, high = corner.min(), corner.max()
    if not max(-low, high) < _MASKING_MAGNITUDE:
        return "mask"
    if not corner.any():
        return None
    if _is_rotation(corner):
        return "rotation"
    if low >= 0 and np.count_nonzero(corner) < corner.size / 4:
        return "filter bank"
    if 0 in (low, high) and ((corner == low) | (corner == high)).all():
        return "mask"
    # The slowest wave of a rotary or Fourier table hardly turns. Learned values always do.
    # A long table is followed further, as a vocabulary may open with tokens that are all alike.
    line = max(_LINE, weight.rows // _LINES_PER_TABLE)
    if _has_steady_column(corner[:line]) or _has_steady_column(corner[:1, :_LINE].T):
        return "computed table"
    return None


def _is_rotation(matrix: np.ndarray) -> bool:
    """One of those that an earlier compression put before a layer."""
    size = len(matrix)
    if matrix.shape != (size, size) or not np.allclose(matrix.sum(1), 1, atol=1e-2):
        return False
    return matrix.min() < 0 and np.allclose(matrix @ matrix.T, np.eye(size), atol=1e-2)


def _has_steady_column(lines: np.ndarray) -> bool:
    if len(lines) < _SHORTEST_LINE:
        return False
    steps = np.diff(lines, axis=0)
    steady = (steps >= 0).all(0) | (steps <= 0).all(0)
    filled = np.count_nonzero(lines, axis=0) > len(lines) * 3 / 4
    return bool((steady & filled).any())
