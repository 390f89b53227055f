"""Keeps a layer in fp16 whose values would overflow: W x + b = s (W (x / s) + b / s)."""

from dataclasses import replace

import numpy as np

from pippin.lowering.passes.plan import PRODUCTS, Plan, weights_of
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.program import Function, Operand, Operation, Variable


def can_shift(op: Operation) -> bool:
    """Whether it is linear in its `x`, with constants for all else."""
    variables = [operand for operand in op.operands() if isinstance(operand, Variable)]
    return op.type in PRODUCTS and bool(weights_of(op)) and variables == [*op.inputs.get("x", ())]


def with_shifts(function: Function, plan: Plan) -> tuple[Function, Plan]:
    """The function with each shift spelled out, and the plan for that. A power of two is exact."""
    operations: list[Operation] = []
    exact, wide_values = set(plan.exact), set[Operand]()
    for op in function.block.operations:
        if plan.is_wide(op) or not (shift := plan.shifts.get(op)):
            operations.append(op)
            wide_values.update(op.outputs if plan.is_wide(op) else ())
            continue
        x, (result,) = op.operand("x"), op.outputs
        small_x, small_result = Variable("", x.type), Variable("", result.type)
        inputs = op.inputs | {"x": (small_x,)}
        if "bias" in inputs and isinstance(bias := op.operand("bias"), Constant):
            inputs["bias"] = (ArrayConstant(np.ldexp(bias.array(), -shift), name=bias.name),)
        shrink, grow = _scale(x, -shift, small_x, op), _scale(small_result, shift, result, op)
        operations += [shrink, replace(op, inputs=inputs, outputs=[small_result]), grow]
        exact.update([shrink, grow] if x in wide_values or x in function.inputs else [grow])
        wide_values.add(result)
    block = replace(function.block, operations=operations)
    return replace(function, block=block), replace(plan, exact=frozenset(exact), shifts={})


def _scale(x: Operand, power: int, result: Variable, layer: Operation) -> Operation:
    factor = ArrayConstant(np.float32(2.0**power))
    return Operation("mul", {"x": (x,), "y": (factor,)}, [result], origin=layer.origin)
