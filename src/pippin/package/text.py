"""A program as text, one op a line. It shows small constants, and reads no weights."""

import json
from collections.abc import Iterable, Iterator

import numpy as np

from pippin.package.constant import ArrayConstant
from pippin.package.program import Block, Model, Operand, Operation, Variable

_MOST_ELEMENTS_SHOWN = 10
_INDENT = "  "


def program_text(model: Model) -> str:
    return "\n".join(_model(model, ""))


def _model(model: Model, indent: str) -> Iterator[str]:
    for number, stage in enumerate(model.stages, 1):
        yield f"{indent}stage {number} {{"
        yield from _model(stage, indent + _INDENT)
        yield f"{indent}}}"
    if model.suppression:
        yield f"{indent}{model.suppression}"
    elif not model.stages:
        for name, function in model.functions.items():
            heading = f"func {name}<{function.opset}>({_declared(function.inputs)})"
            yield from _block(function.block, heading, indent)


def _block(block: Block, heading: str, indent: str) -> Iterator[str]:
    yield f"{indent}{heading} {{"
    inner = indent + _INDENT
    for operation in block.operations:
        yield inner + _operation(operation)
        for nested in operation.blocks:
            yield from _block(nested, f"block({_declared(nested.inputs)})", inner + _INDENT)
    yield f"{indent}}} -> ({', '.join(map(_operand, block.outputs))})"


def _operation(operation: Operation) -> str:
    arguments = []
    for parameter, operands in operation.inputs.items():
        shown = ", ".join(map(_operand, operands))
        arguments.append(f"{parameter}={shown if len(operands) == 1 else f'({shown})'}")
    call = f"{operation.type}({', '.join(arguments)})"
    return f"{_declared(operation.outputs)} = {call}" if operation.outputs else call


def _declared(variables: Iterable[Variable]) -> str:
    return ", ".join(f"{variable.name}: {variable.type}" for variable in variables)


def _operand(operand: Operand) -> str:
    if isinstance(operand, Variable):
        return operand.name
    if isinstance(operand, ArrayConstant) and 0 < operand.size <= _MOST_ELEMENTS_SHOWN:
        values = _values(operand.array())
        return f"{operand.dtype}({values})" if operand.dtype.is_float else values
    return f"<{operand.name}: {operand.type}>" if operand.name else f"<{operand.type}>"


def _values(array: np.ndarray) -> str:
    if array.ndim:
        return f"[{', '.join(_values(np.asarray(row)) for row in array)}]"
    # A NumPy float prints the fewest digits that tell it apart at its own precision.
    return str(array[()]) if array.dtype.kind == "f" else json.dumps(array.item())
