"""Replaces one op by several, each typed by Apple's definition."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pippin.lowering.definitions import infer, placeholder_size
from pippin.lowering.passes.dead_code import remove_dead_code
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.flow import Flow
from pippin.package.inference import MOST_VALUES, Form
from pippin.package.program import Block, Function, Operand, Operation, Variable, tensor_type
from pippin.package.types import DType, Target, TensorType

Rewrite = Callable[["Rewriter", Operation], Operand | None]
"""Emits what stands for an op, and gives the last result. None leaves the op as it is."""


def rewrite(function: Function, rewrites: dict[str, Rewrite]) -> None:
    """Applies the rewrite for each op's type, in place. Every result keeps its variable."""
    Rewriter(function).apply(function.block, rewrites)
    remove_dead_code(function.block)


class Rewriter:
    def __init__(self, function: Function) -> None:
        self.flow = Flow(function.block)
        """Of the function as it was."""
        self._target = next(target for target in Target if target.opset == function.opset)
        self._made: list[Operation] = []

    def apply(self, block: Block, rewrites: dict[str, Rewrite]) -> None:
        operations = []
        for op in block.operations:
            for nested in op.blocks:
                self.apply(nested, rewrites)
            self._made = []
            if op.type in rewrites and rewrites[op.type](self, op) is not None:
                self._made[-1].outputs[0] = op.outputs[0]
                for made in self._made:
                    made.origin = op.origin
                operations += self._made
            else:
                operations.append(op)
        block.operations = operations

    def emit(self, op_type: str, **inputs: Any) -> Variable:
        """Inputs are operands, tuples of them, or literals. Gives the first result."""
        operands = {name: _operands(item) for name, item in inputs.items()}
        forms = tuple((name, tuple(map(_form, given))) for name, given in operands.items())
        inferred = infer(op_type, self._target, forms)
        shapes = (
            (form.dtype, tuple(size if isinstance(size, int) else None for size in form.shape))
            for form in inferred.outputs
        )
        outputs = [Variable("", TensorType(*each)) for each in shapes]
        self._made.append(Operation(op_type, operands | inferred.defaults, outputs))
        return outputs[0]

    def reshape(self, x: Operand, shape: Sequence[int | None]) -> Variable:
        return self.emit("reshape", x=x, shape=list(shape))

    def narrow(self, x: Operand, axis: int, places: range) -> Variable:
        """Of a tensor of fixed shape."""
        spans = [range(size or 0) for size in tensor_type(x).shape]
        spans[axis] = places
        begin, end, stride = zip(*((s.start, s[-1] + 1, s.step) for s in spans), strict=True)
        return self.emit("slice_by_index", x=x, begin=[*begin], end=[*end], stride=[*stride])


def _operands(item: Any) -> tuple[Operand, ...]:
    if isinstance(item, tuple):
        return item
    if isinstance(item, Variable | Constant):
        return (item,)
    array = np.asarray(item)
    return (ArrayConstant(array, DType.INT32 if array.dtype.kind == "i" else None),)


def _form(operand: Operand) -> Form:
    of = tensor_type(operand)
    shape = tuple(
        placeholder_size(axis) if size is None else size for axis, size in enumerate(of.shape[::-1])
    )[::-1]
    if not isinstance(operand, Constant):
        return Form(of.dtype, shape)
    values = tuple(operand.array().ravel().tolist()) if operand.size <= MOST_VALUES else None
    return Form(of.dtype, shape, True, values)
