"""Weights that a package holds compressed, seen as dense ones so that they can shrink further."""

from collections.abc import Container, Hashable, Sequence
from functools import cached_property

import numpy as np

from pippin.compression.rewriting import Inputs, Inserter, rewritten
from pippin.compression.storage import Scratch, Stored
from pippin.compression.upgrade import constants_of, unpacked
from pippin.compression.weights import find_weights
from pippin.package.constant import Constant
from pippin.package.interface import Feature, Interface
from pippin.package.program import Block, Function, Model, Operand, Operation, Variable
from pippin.package.types import Target
from pippin.runtime import from_model

# Smaller constants are parameters, of which each function has its own copy.
_LARGEST_PARAMETER = 16


class Decoded(Constant):
    """The result of an op that decodes constants. It is computed once, and waits on disk."""

    def __init__(self, operation: Operation, target: Target, scratch: Scratch) -> None:
        result = operation.outputs[0]
        super().__init__(result.tensor.dtype, tuple(map(int, result.tensor.shape)), result.name)  # type: ignore[arg-type]
        self._operation, self._target, self._scratch = operation, target, scratch
        self.stored_bytes = sum(each.nbytes for each in constants_of(operation).values())

    def array(self) -> np.ndarray:
        return self._stored().numpy()

    def as_it_was(self, inserter: Inserter, target: Target) -> Operand:
        """The result of its own op, in the form that the target has."""
        inputs = self._in_ios18 if target >= Target.IOS18 else constants_of(self._operation)
        return inserter.insert(self._operation.type, self.name, self.type, **inputs)

    @cached_property
    def _in_ios18(self) -> dict[str, Constant]:
        return unpacked(self._operation.type, constants_of(self._operation))

    @cached_property
    def _stored(self) -> Stored:
        result = Variable(f"{self.name}_values", self.type)
        copy = Operation("identity", {"x": (self._operation.outputs[0],)}, [result])
        interface = Interface(outputs=[Feature(result.name, self.dtype, self.shape)])
        function = Function(
            self._target.opset, [], Block([self._operation, copy], [result]), interface
        )
        (values,) = from_model(Model(self._target, {"main": function})).run({}).values()
        return self._scratch.store(values)


def decoded(models: Sequence[Model]) -> list[Model]:
    """With a `Decoded` in place of each weight that one op decodes."""
    scratch = Scratch()
    shared: dict[Hashable, Decoded] = {}
    results: dict[Operand, Decoded] = {}
    for model in models:
        for op in (
            op for each in model.programs().values() for op in each.block.walk() if _decodes(op)
        ):
            key = op.type, *((name, _identity(x)) for name, x in constants_of(op).items())
            results[op.outputs[0]] = shared.setdefault(key, Decoded(op, model.target, scratch))

    def replaced(chosen: Container[Constant]) -> list[Model]:
        swaps = {result: constant for result, constant in results.items() if constant in chosen}

        def rewrite(operation: Operation, _: Inserter) -> Inputs:
            return {
                name: tuple(swaps.get(operand, operand) for operand in operands)
                for name, operands in operation.inputs.items()
            }

        copies = [rewritten(model, rewrite) for model in models]
        for function in (each for model in copies for each in model.programs().values()):
            nested = (block for op in function.block.walk() for block in op.blocks)
            for block in (function.block, *nested):
                block.operations = [
                    x for x in block.operations if swaps.keys().isdisjoint(x.outputs)
                ]
        return copies

    weights = find_weights(replaced(set(results.values())))
    return replaced({weight.constant for weight in weights})


def _decodes(op: Operation) -> bool:
    is_of_constants = all(isinstance(operand, Constant) for operand in op.operands())
    return op.type.startswith("constexpr_") and len(op.outputs) == 1 and is_of_constants


def _identity(constant: Constant) -> Hashable:
    is_parameter = constant.size <= _LARGEST_PARAMETER
    return repr(constant.array().tolist()) if is_parameter else constant
