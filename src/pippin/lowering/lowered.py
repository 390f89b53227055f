"""What lowering hands to the passes."""

from typing import NamedTuple

from pippin.package.program import Function, Operation


class Lowered(NamedTuple):
    """A function that still needs `finish`."""

    function: Function
    exact: set[Operation]
    """The ops that must stay in fp32."""
