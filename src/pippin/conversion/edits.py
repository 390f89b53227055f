"""Small additions to a finished function."""

from dataclasses import replace

import numpy.typing as npt

from pippin.package.constant import ArrayConstant
from pippin.package.names import Names
from pippin.package.program import Function, Operation, Variable
from pippin.package.types import DType


class Chain:
    """Ops applied one after another to a variable, each keeping its shape."""

    def __init__(self, function: Function, start: Variable) -> None:
        taken = (variable.name for op in function.block.walk() for variable in op.outputs)
        self.names = Names([*taken, *(variable.name for variable in function.inputs)])
        self.operations: list[Operation] = []
        self.last = start
        self._stem = start.name

    def apply(self, op_type: str, result: DType | None = None, **constants: npt.ArrayLike) -> None:
        operands = {name: (ArrayConstant(value),) for name, value in constants.items()}
        found = replace(self.last.tensor, dtype=result or self.last.tensor.dtype)
        output = Variable(self.names.claim(f"{self._stem}_{op_type}"), found)
        self.operations.append(Operation(op_type, {"x": (self.last,), **operands}, [output]))
        self.last = output

    def cast(self, dtype: DType) -> None:
        if self.last.tensor.dtype is not dtype:
            self.apply("cast", dtype, dtype=dtype.value)
