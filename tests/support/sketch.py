"""Tiny programs written as expressions, faulty ones included."""

import re
from dataclasses import replace

import numpy as np

from pippin.checker.declarations import declaration
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.interface import Feature, Interface
from pippin.package.program import Block, Function, Model, Operation, Variable
from pippin.package.types import DType, StateType, Target, TensorType


def typed(text):
    """The type written as in "fp16[2, ?]"."""
    dtype, *sizes = re.findall(r"[\w?]+", text)
    return TensorType(DType(dtype), tuple(None if size == "?" else int(size) for size in sizes))


def zeros(text):
    """A constant of this type, which takes no memory."""
    of = typed(text)
    return ArrayConstant(np.broadcast_to(np.zeros((), of.dtype.numpy), of.shape), of.dtype)


class Sketch:
    """One function. `s.relu("fp16[2]", x=...)` adds an op with that result type.

    An operand written as a type becomes an input, and a Python value a constant, with floats in
    fp16. Apple's defaults are filled in, unless a parameter is given as None.
    """

    def __init__(self, target=Target.IOS18):
        self.target = target
        self.function = Function(target.opset, [], Block([], []), Interface())

    def input(self, text, name=None, **described):
        variable = Variable(name or f"input{len(self.function.inputs)}", typed(text))
        self.function.inputs.append(variable)
        self.function.interface.inputs.append(replace(_feature(variable), **described))
        return variable

    def state(self, text, **described):
        variable = Variable(f"state{len(self.function.inputs)}", StateType(typed(text)))
        self.function.inputs.append(variable)
        self.function.interface.states.append(replace(_feature(variable), **described))
        return variable

    def __getattr__(self, op_type):
        def add(result=None, **given):
            declared = declaration(op_type, self.target) or {}
            arguments = {name: each.default for name, each in declared.items()} | given
            inputs = {
                name: tuple(map(self._operand, value if isinstance(value, tuple) else [value]))
                for name, value in arguments.items()
                if value is not None
            }
            ops = self.function.block.operations
            outputs = [Variable(f"{op_type}{len(ops)}", typed(result))] if result else []
            ops.append(Operation(op_type, inputs, outputs))
            return outputs[0] if outputs else None

        return add

    def _operand(self, value):
        if isinstance(value, Variable | Constant):
            return value
        if isinstance(value, str) and value.endswith("]"):
            return self.input(value)
        if isinstance(value, np.generic | np.ndarray):
            return ArrayConstant(value)
        narrow = {"f": DType.FP16, "i": DType.INT32}.get(np.asarray(value).dtype.kind)
        return ArrayConstant(value, narrow)

    def returning(self, *outputs, **described):
        """A model of this function."""
        self.function.block.outputs = list(outputs)
        self.function.interface.outputs = [replace(_feature(each), **described) for each in outputs]
        return Model(self.target, {"main": self.function})


def _feature(variable):
    of = variable.tensor
    dtype = of.dtype if of.dtype in (DType.FP16, DType.INT32) else DType.FP32
    return Feature(variable.name, dtype, tuple(1 if size is None else size for size in of.shape))
