"""One function of a model, indexed for the questions that rules ask."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from pippin.checker.declarations import declaration
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.flow import VIEWS, Flow
from pippin.package.interface import Feature
from pippin.package.metadata import ComputeUnits
from pippin.package.program import Model, Operand, Operation, Variable
from pippin.package.types import DType, StateType, Target, TensorType
from pippin.package.weights import AbsentConstant

ATTENTION = "scaled_dot_product_attention"

_PARAMETER_ELEMENTS = 10
_INLINE_ELEMENTS = 1 << 16
_TARGETS = {target.opset: target for target in Target}
_NO_TENSOR = TensorType(DType.STRING, (), ranked=False)


class Graph(Flow):
    def __init__(self, model: Model, name: str, units: ComputeUnits, part: str = "") -> None:
        self.model = model
        self.name = name
        self.part = part
        self.units = units
        self.function = model.functions[name]
        self.interface = self.function.interface
        self.target = _TARGETS.get(self.function.opset, model.target)
        self.states = [each for each in self.function.inputs if isinstance(each.type, StateType)]
        super().__init__(self.function.block)
        self.blocks = [self.function.block, *(block for op in self.ops for block in op.blocks)]
        self.complete: list[Operation] = []
        """The known ops that have all that they require. Rules about meaning see only these."""
        self._by_type: defaultdict[str, list[Operation]] = defaultdict(list)
        for op in self.ops:
            if self._is_complete(op):
                self.complete.append(op)
                self._by_type[op.type].append(op)
            else:
                for output in op.outputs:
                    self.producers.pop(output, None)

    def _is_complete(self, op: Operation) -> bool:
        declared = declaration(op.type, self.target)
        if declared is None or not (op.outputs or op.type == "write_state"):
            return False
        return all(name in op.inputs or not each.required for name, each in declared.items())

    def of(self, *types: str) -> Iterator[Operation]:
        for op_type in types:
            yield from self._by_type.get(op_type, ())

    def behind(self, operand: Operand, types: Collection[str] = (*VIEWS, "cast")) -> Operand:
        """What an operand was before any run of ops of these types."""
        while (op := self.producers.get(operand)) and op.type in types:
            operand = op.operand("x")
        return operand

    def is_constant(self, operand: Operand) -> bool:
        op = self.producers.get(operand)
        return isinstance(operand, Constant) or (op is not None and is_constexpr(op))

    @property
    def range_inputs(self) -> list[Feature]:
        return [
            feature
            for feature in self.interface.inputs
            if any(lower != upper for lower, upper in feature.ranges or ())
        ]

    @property
    def computes_with_sizes(self) -> bool:
        return any(None in operand_type(op).shape for op in self.of("shape"))

    @property
    def enumerated_inputs(self) -> list[Feature]:
        return [feature for feature in self.interface.inputs if feature.enumerated]


def is_constexpr(op: Operation) -> bool:
    return op.type.startswith("constexpr_")


def tensor(operand: Operand) -> TensorType:
    """An operand's type. A list or dictionary has one of unknown rank, which trips no rule."""
    found = operand.type
    if isinstance(found, TensorType):
        return found
    return found.tensor if isinstance(found, StateType) else _NO_TENSOR


def operand_type(op: Operation, parameter: str = "x") -> TensorType:
    return tensor(op.operand(parameter))


def result_type(op: Operation) -> TensorType:
    return tensor(op.outputs[0]) if op.outputs else _NO_TENSOR


def variables(op: Operation) -> list[Variable]:
    """What an op reads at run time, and what it gives."""
    return [each for each in op.operands() if isinstance(each, Variable)] + op.outputs


def numbers(op: Operation, parameter: str) -> np.ndarray | None:
    """A numeric parameter's values; None if it is absent, computed or among the weights."""
    found = _inline(op, parameter)
    return None if found is None or found.dtype.kind == "U" else found


def integers(op: Operation, parameter: str) -> list[int]:
    """An integer or bool parameter as a flat list, which is empty if it is not known."""
    found = _inline(op, parameter)
    return found.ravel().tolist() if found is not None and found.dtype.kind in "biu" else []


def word(op: Operation, parameter: str) -> Any:
    found = _inline(op, parameter)
    return None if found is None else found.tolist()


def size_of(of: TensorType, axis: int) -> int | None:
    """An axis's size; None if it is unknown or there is no such axis."""
    return of.shape[axis] if -len(of.shape) <= axis < len(of.shape) else None


def conflict(one: tuple[int | None, ...], other: tuple[int | None, ...]) -> bool:
    """Whether two shapes differ whatever their unknown sizes turn out to be."""
    return len(one) != len(other) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(one, other, strict=True)
    )


def _inline(op: Operation, parameter: str) -> np.ndarray | None:
    return inline(op.operand(parameter)) if parameter in op.inputs else None


def inline(operand: Operand) -> np.ndarray | None:
    """A constant's values, if that reads no weight."""
    if not isinstance(operand, Constant) or isinstance(operand, AbsentConstant):
        return None
    limit = _INLINE_ELEMENTS if isinstance(operand, ArrayConstant) else _PARAMETER_ELEMENTS
    return operand.array() if operand.size <= limit else None
