"""A block being rewritten: what makes each value, and how many uses it has."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pippin.lowering.constants import TorchConstant
from pippin.lowering.emitter import EAGER_SIZE
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.flow import Flow
from pippin.package.program import Block, Operand, Operation, Variable, tensor_type
from pippin.package.types import DType

Rule = Callable[["Graph", Operation], bool]
"""Looks back from one op, and says whether it rewrote it."""


class Graph:
    def __init__(self, block: Block, exact: set[Operation]) -> None:
        self.exact = exact
        self._block = block
        self._flow = Flow(block)
        self._uses = Counter(block.outputs)
        self._uses.update({operand: len(users) for operand, users in self._flow.users.items()})
        self._replacements: dict[Operand, Operand] = {}
        self.producer = self._flow.producer

    def sweep(self, rules: Sequence[Rule], block: Block | None = None) -> None:
        block = block or self._block
        for operation in block.operations:
            if any(operand in self._replacements for operand in operation.operands()):
                inputs = operation.inputs.items()
                operation.inputs = {name: tuple(self._current(given)) for name, given in inputs}
            for nested in operation.blocks:
                self.sweep(rules, nested)
            # A nested block's outputs must be made inside it.
            if block is self._block or set(operation.outputs).isdisjoint(block.outputs):
                any(rule(self, operation) for rule in rules)
        block.outputs = self._current(block.outputs)

    def uses(self, operand: Operand) -> int:
        return self._uses[operand]

    def private(self, operand: Operand, *types: str) -> Operation | None:
        """The op of one of these types that makes `operand`, if that has only one use."""
        return self.producer(operand, *types) if self._uses[operand] == 1 else None

    def become(self, operation: Operation, op_type: str, **inputs: Any) -> bool:
        """Makes `operation` another op with the same result."""
        self.update(operation, **dict.fromkeys(operation.inputs) | inputs)
        operation.type = op_type
        return True

    def update(self, operation: Operation, **inputs: Any) -> None:
        """Sets inputs to operands, tuples of them, or literals. None removes one."""
        before = list(operation.operands())
        merged = operation.inputs | {name: _operands(item) for name, item in inputs.items()}
        operation.inputs = {name: operands for name, operands in merged.items() if operands}
        self._uses.update(operation.operands())
        self._release(before)

    def bypass(self, operation: Operation, operand: Operand) -> bool:
        """Gives the users of `operation` this operand instead."""
        (result,) = operation.outputs
        self._replacements[result] = operand
        self._uses[operand] += self._uses.pop(result, 0)
        self._release(operation.operands())
        return True

    def _current(self, operands: Iterable[Operand]) -> list[Operand]:
        return [self._replacements.get(operand, operand) for operand in operands]

    def _release(self, operands: Iterable[Operand]) -> None:
        pending = list(operands)
        while pending:
            operand = pending.pop()
            self._uses[operand] -= 1
            producer = self.producer(operand)
            if producer and not any(self._uses[output] for output in producer.outputs):
                pending += producer.operands()


def _operands(item: Any) -> tuple[Operand, ...]:
    if item is None or isinstance(item, tuple):
        return item or ()
    if isinstance(item, Variable | Constant):
        return (item,)
    if isinstance(item, torch.Tensor):
        return (TorchConstant(lambda: item, DType.FP32, tuple(item.shape)),)
    array = np.array(item)
    return (ArrayConstant(array, {"i": DType.INT32, "f": DType.FP32}.get(array.dtype.kind)),)


def small_floats(operand: Operand) -> torch.Tensor | None:
    """The contents of a float constant that is cheap to look at."""
    if isinstance(operand, Constant) and operand.dtype is DType.FP32 and operand.size <= EAGER_SIZE:
        return torch.tensor(operand.array())
    return None


def number(operand: Operand) -> float | None:
    """The value of a float constant of rank 0."""
    data = None if shape_of(operand) else small_floats(operand)
    return None if data is None else data.item()


def shape_of(operand: Operand) -> tuple[int | None, ...]:
    return tensor_type(operand).shape


def stand_for(operation: Operation, later: Operation) -> None:
    """Notes that `operation` now does the work of a later call, with which it is compared."""
    operation.origin = replace(operation.origin, call=later.origin.call)
