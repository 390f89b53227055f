"""The sizes of weight that the Neural Engine is reported to read at half its speed or less."""

import math

_CORES = 16
_PERIOD, _MARGIN = 1 << 20, 16 << 10


def is_slow_to_stream(rows: int, columns: int, bits: float) -> bool:
    """Whether each core's share is near a multiple of 1 MiB (kasper0406/stablehlo-coreml#110)."""
    share = math.ceil(rows / _CORES) * columns * bits / 8
    return abs(share - max(round(share / _PERIOD), 1) * _PERIOD) < _MARGIN
