"""Keeps ops in fp16 whose values would overflow, by running them on values divided by 2 ** shift.

A power of two is exact: W x + b = s (W (x / s) + b / s), and a norm cannot tell x / s from x.
"""

from dataclasses import replace

import numpy as np

from pippin.lowering.passes.plan import PRODUCTS, Plan
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.flow import MOVES
from pippin.package.program import Function, Operand, Operation, Variable, tensor_type
from pippin.package.types import DType

_NORMS = ("layer_norm", "instance_norm")
_LINEAR_IN_ALL = {
    *MOVES, "add", "sub", "maximum", "minimum", "select", "relu", "abs", "clip", "cast", "pad",
    "avg_pool", "max_pool", "reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "cumsum",
}  # fmt: skip
_LINEAR_IN_X = {*PRODUCTS, "mul", "real_div", "leaky_relu"} - {"einsum"}


def shifted_parameters(op: Operation) -> list[str]:
    """Those to divide so that its result is divided too, or for a norm the same. May be none."""
    if not op.outputs or any(getattr(x.type, "dtype", None) is not DType.FP32 for x in op.outputs):
        return []
    if op.type in _NORMS:
        return ["x"]
    if op.type in _LINEAR_IN_X and isinstance(op.operand("x"), Variable):
        return [name for name in ("x", "bias") if name in op.inputs]
    floats = [name for name, (x, *_) in op.inputs.items() if tensor_type(x).dtype is DType.FP32]
    has_default = op.type == "pad" and "constant_val" not in floats
    return floats if op.type in _LINEAR_IN_ALL and not has_default else []


def with_shifts(function: Function, plan: Plan) -> tuple[Function, Plan]:
    """The function with each shift spelled out, and the plan for that."""
    if not plan.shifts and not plan.passed:
        return function, plan
    operations: list[Operation] = []
    exact = set(plan.exact)
    # For each value that is not simply itself, the variable that holds it at each shift.
    arguments = [replace(x) if x in plan.passed else x for x in function.inputs]
    pairs = zip(function.inputs, arguments, strict=True)
    held: dict[Operand, dict[int, Operand]] = {
        x: {plan.passed[x]: given} for x, given in pairs if x in plan.passed
    }
    wide: set[Operand] = {x for x in function.inputs if x in plan.large}

    def at(x: Operand, shift: int, user: Operation, is_wide: bool = False) -> Operand:
        versions = held.setdefault(x, {0: x})
        (own, source), *_ = versions.items()
        if shift not in versions and isinstance(source, Constant):
            versions[shift] = ArrayConstant(np.ldexp(source.array(), -shift), name=source.name)
        elif shift not in versions:
            versions[shift] = result = x if shift == 0 else Variable("", x.type)
            assert isinstance(result, Variable)
            factor = ArrayConstant(np.float32(2.0 ** (own - shift)))
            inputs: dict[str, tuple[Operand, ...]] = {"x": (source,), "y": (factor,)}
            operations.append(Operation("mul", inputs, [result], origin=user.origin))
            if source in wide or is_wide or (shift == 0 and x in plan.large):
                exact.add(operations[-1])
        return versions[shift]

    for op in function.block.operations:
        shift = 0 if plan.is_wide(op) else plan.shifts.get(op, 0)
        if not shift:
            for inner in (op, *(each for block in op.blocks for each in block.walk())):
                for x in filter(held.__contains__, inner.operands()):
                    at(x, 0, op, plan.is_wide(op))
            operations.append(op)
            wide.update(op.outputs if plan.is_wide(op) else ())
            continue
        divided = shifted_parameters(op)
        inputs = {
            name: tuple(at(x, shift * (name in divided), op) for x in operands)
            for name, operands in op.inputs.items()
        }
        outputs = op.outputs
        if op.type in _NORMS:
            epsilon = op.literal("epsilon", 1e-5) / 4**shift
            inputs["epsilon"] = (ArrayConstant(np.float32(epsilon)),)
        else:
            outputs = [Variable("", x.type) for x in op.outputs]
            held.update({x: {shift: y} for x, y in zip(op.outputs, outputs, strict=True)})
        operations.append(replace(op, inputs=inputs, outputs=outputs))
    results = [at(x, plan.passed.get(x, 0), operations[-1]) for x in function.block.outputs]
    block = replace(function.block, operations=operations, outputs=results)
    return replace(function, inputs=arguments, block=block), replace(plan, exact=frozenset(exact))
