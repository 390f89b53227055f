"""The most that a package may declare, and the errors for one that cannot be read."""

import math
from collections.abc import Sequence

from pippin.errors import PippinError

MANIFEST_BYTES = 1 << 20
SPECIFICATION_BYTES = 256 << 20
ATTACHMENT_BYTES = 256 << 20
"""Of all attachments together."""
STRING_BYTES = 256 << 20
"""Of all string constants together, in memory."""
OPERATIONS = 1_000_000
VALUES = 8_000_000
"""Operands and variables, of all functions together."""
FEATURES = 100_000
"""Of one function."""
NESTING = 16
"""Of blocks in blocks, and of pipelines in pipelines."""
RANK = 32
"""What can be read. Core ML's own limit is lower, and `check` reports that one."""
ELEMENTS = 1 << 34


class Unreadable(PippinError):
    """A package breaks the format or a limit. The reader adds which package it is."""


def damaged(detail: str) -> Unreadable:
    return Unreadable(f"{detail}. The package is damaged: download or convert it again.")


def require_within(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise Unreadable(f"{what} is {found:,}, and Pippin's limit is {limit:,}.")


def require_shape(shape: Sequence[int | None]) -> None:
    require_within(len(shape), RANK, "the rank of a tensor")
    elements = math.prod(size for size in shape if size)
    require_within(elements, ELEMENTS, f"the number of elements in shape {tuple(shape)}")
