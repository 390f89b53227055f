"""Small additions to a finished function."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from pippin.package.constant import ArrayConstant
from pippin.package.names import Names
from pippin.package.program import Function, Operation, Variable
from pippin.package.types import DType


class Chain:
    """Ops applied one after another to a variable."""

    def __init__(self, function: Function, start: Variable) -> None:
        taken = (variable.name for op in function.block.walk() for variable in op.outputs)
        self.names = Names([*taken, *(variable.name for variable in function.inputs)])
        self.operations: list[Operation] = []
        self.last = start
        self._function, self._start, self._stem = function, start, start.name

    def apply(self, op_type: str, result: DType | None = None, **constants: npt.ArrayLike) -> None:
        operands = {name: (ArrayConstant(value),) for name, value in constants.items()}
        found = replace(self.last.tensor, dtype=result or self.last.tensor.dtype)
        output = Variable(self.names.claim(f"{self._stem}_{op_type}"), found)
        self.operations.append(Operation(op_type, {"x": (self.last,), **operands}, [output]))
        self.last = output

    def cast(self, dtype: DType) -> None:
        if self.last.tensor.dtype is not dtype:
            self.apply("cast", dtype, dtype=dtype.value)

    def to_rank(self, rank: int) -> None:
        """Adds or removes leading axes of size 1."""
        shape = self.last.tensor.shape
        if added := rank - len(shape):
            axes = np.arange(abs(added), dtype=np.int32)
            self.apply("expand_dims" if added > 0 else "squeeze", axes=axes)
            self.last.type = replace(self.last.tensor, shape=(1,) * added + shape[-rank:])

    def end_as_output(self, index: int, name: str) -> None:
        """Adds the ops to the function, and gives their result in place of an output."""
        self._start.name, self.last.name = self.last.name, name
        self._function.block.outputs[index] = self.last
        self._function.block.operations += self.operations


def declare_types(function: Function, types: Mapping[str, DType]) -> None:
    """Gives these inputs and outputs the types that an app insists on, by casts."""
    block, interface = function.block, function.interface
    for at, inner in enumerate(function.inputs):
        if types.get(inner.name, dtype := inner.tensor.dtype) is not dtype:
            outer = Variable(inner.name, replace(inner.tensor, dtype=types[inner.name]))
            chain = Chain(function, outer)
            chain.cast(dtype)
            inner.name, chain.operations[0].outputs = chain.last.name, [inner]
            function.inputs[at] = outer
            block.operations[:0] = chain.operations
    for at, result in enumerate(block.outputs):
        if isinstance(result, Variable) and result.name in types:
            chain = Chain(function, result)
            chain.cast(types[result.name])
            result.name, chain.last.name = chain.last.name, result.name
            block.outputs[at] = chain.last
            block.operations += chain.operations
    inputs, outputs = (
        [replace(each, dtype=types.get(each.name, each.dtype)) for each in features]
        for features in (interface.inputs, interface.outputs)
    )
    function.interface = replace(interface, inputs=inputs, outputs=outputs)
