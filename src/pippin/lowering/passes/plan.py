"""Which ops compute in fp32, as data that the passes and the planner share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pippin.package.constant import Constant
from pippin.package.flow import GATHERS
from pippin.package.program import Operand, Operation
from pippin.package.types import DType

LARGEST_HALF, SMALLEST_HALF = 65504.0, 2.0**-14
"""Below the smallest, a number has fewer digits."""
PRODUCTS = ("linear", "conv", "conv_transpose", "matmul", "einsum")
_LAYERS = (*PRODUCTS, "lstm", "gru", "rnn", *GATHERS)


@dataclass(frozen=True)
class Plan:
    """Every op that it does not name is fp16. One plan may cover several functions."""

    exact: frozenset[Operation] = frozenset()
    """These compute in fp32, on fp32 constants."""
    widened: frozenset[Operation] = frozenset()
    """These compute in fp32, on weights that are stored in fp16."""
    shifts: Mapping[Operation, int] = field(default_factory=dict)
    """These stay in fp16, and work on values divided by two to this power."""
    passed: Mapping[Operand, int] = field(default_factory=dict)
    """The shift at which a value goes from one part of a model to the next."""
    large: frozenset[Operand] = frozenset()
    """These are fp32 wherever they are not shifted."""
    expanded: frozenset[Operation] = frozenset()
    """These activations are written out in simpler ops."""
    is_full: bool = False
    """Whether everything is fp32, the inputs and outputs too."""

    def is_wide(self, op: Operation) -> bool:
        return self.is_full or op in self.exact or op in self.widened


def weights_of(op: Operation) -> list[Constant]:
    """The matrices, kernels and tables of a layer. Empty for any other op."""
    if op.type not in _LAYERS:
        return []
    constants = (operand for operand in op.operands() if isinstance(operand, Constant))
    return [each for each in constants if each.dtype is DType.FP32 and len(each.shape) > 1]
