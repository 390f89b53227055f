"""Writes SiLU and GELU out, since the Neural Engine's own are coarse: (x / 2) (1 + f(c x))."""

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np

from pippin.package.constant import ArrayConstant
from pippin.package.program import Block, Operand, Operation, Variable

# By mode: f, and the coefficients of x and x ** 3 in its argument. x sigmoid(x) is fused again.
_FORMS = {
    None: ("tanh", 0.5, 0),
    "EXACT": ("erf", math.sqrt(0.5), 0),
    "TANH_APPROXIMATION": ("tanh", math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)),
    "SIGMOID_APPROXIMATION": ("tanh", 0.851, 0),
}
# Past this the result of f is 1 or -1, and further on a cube would overflow.
_FLAT = 8.0


def with_expansions(block: Block, expanded: Container[Operation]) -> Block:
    steps = (_expansion(op) if op in expanded else [op] for op in block.operations)
    return replace(block, operations=[op for some in steps for op in some])


def _expansion(op: Operation) -> list[Operation]:
    steps: list[Operation] = []

    def emit(op_type: str, x: Operand, **others: Operand | float) -> Variable:
        inputs = {
            name: (ArrayConstant(np.float32(item)) if isinstance(item, float | int) else item,)
            for name, item in {"x": x, **others}.items()
        }
        steps.append(Operation(op_type, inputs, [Variable("", x.type)], origin=op.origin))  # type: ignore[arg-type]
        return steps[-1].outputs[0]

    x = op.operand("x")
    function, linear, cubic = _FORMS[op.literal("mode", "EXACT") if op.type == "gelu" else None]
    half = argument = emit("mul", x, y=0.5)
    if cubic:
        near = emit("clip", x, alpha=-_FLAT, beta=_FLAT)
        slope = emit("add", emit("mul", emit("square", near), y=cubic), y=linear)
        argument = emit("mul", near, y=slope)
    elif linear != 0.5:
        argument = emit("mul", x, y=linear)
    emit("mul", half, y=emit("add", emit(function, argument), y=1))
    steps[-1].outputs = op.outputs
    return steps
