"""Copy a model with some operands replaced. The original is left as it is."""

from collections import ChainMap
from collections.abc import Callable, Hashable
from dataclasses import replace

from pippin.package.names import Names
from pippin.package.program import Block, Function, Model, Operand, Operation, Variable
from pippin.package.types import TensorType

Inputs = dict[str, tuple[Operand, ...]]
Rewrite = Callable[[Operation, "Inserter"], Inputs | Operation]
"""Gives the inputs that an op is to have, or the op to take its place."""


def rewritten(model: Model, rewrite: Rewrite) -> Model:
    functions = {
        name: replace(function, block=Inserter(function, rewrite).copy(function.block))
        for name, function in model.functions.items()
    }
    stages = [rewritten(stage, rewrite) for stage in model.stages]
    return replace(model, functions=functions, stages=stages, attachments=dict(model.attachments))


class Inserter:
    def __init__(self, function: Function, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        taken = [variable.name for variable in function.variables()]
        self._names = Names([*taken, *(feature.name for feature in function.interface.outputs)])
        self._inserted: ChainMap[Hashable, Variable] = ChainMap()
        self._operations: list[Operation] = []

    def copy(self, block: Block) -> Block:
        outer = self._operations, self._inserted
        self._operations, self._inserted = [], self._inserted.new_child()
        for operation in block.operations:
            self._current = operation
            new = self._rewrite(operation, self)
            new = new if isinstance(new, Operation) else replace(operation, inputs=new)
            blocks = [self.copy(nested) for nested in operation.blocks]
            self._operations.append(replace(new, blocks=blocks))
        copied = replace(block, operations=self._operations)
        self._operations, self._inserted = outer
        return copied

    def insert(self, op_type: str, name: str, result: TensorType, /, **inputs: Operand) -> Variable:
        """The result of an op put before the current one, or of an equal one already in sight."""
        key = (op_type, *inputs.items())
        if key not in self._inserted:
            output = self._inserted[key] = Variable(self._names.claim(name), result)
            operands: Inputs = {parameter: (operand,) for parameter, operand in inputs.items()}
            self._operations.append(
                Operation(op_type, operands, [output], [], self._current.origin)
            )
        return self._inserted[key]
