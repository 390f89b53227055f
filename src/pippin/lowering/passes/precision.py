"""Copies an fp32 function with each op in fp16 or fp32, and casts only where the two meet."""

import functools
from collections import ChainMap
from dataclasses import replace

import numpy as np

from pippin.lowering.constants import TorchConstant
from pippin.lowering.definitions import accepts
from pippin.lowering.passes.masks import masking_operations, saturated
from pippin.lowering.passes.plan import Plan, weights_of
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.flow import MOVES, Flow
from pippin.package.program import Block, Function, Operand, Operation, Variable, tensor_type
from pippin.package.types import DType, Target, TensorType

# Rounding an operand first could flip the result.
_DECIDES = {
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "cast", "shape"),
    *("reduce_argmax", "reduce_argmin", "reduce_max", "reduce_min", "argsort", "non_zero"),
    *("floor", "ceil"),
}
_LEAST_HALF = 2.0**-24
_CONTROL_FLOW = {"cond", "while_loop"}
# coremltools leaves these parameters in fp32.
_WIDE_PARAMETERS = {
    *((op, "epsilon") for op in ("inverse", "log", "rsqrt")),
    *((op, "alpha") for op in ("elu", "leaky_relu", "prelu", "thresholded_relu")),
    *(
        (op, parameter)
        for op in ("clamped_relu", "linear_activation", "scaled_tanh", "sigmoid_hard")
        for parameter in ("alpha", "beta")
    ),
}


def with_precision(function: Function, plan: Plan) -> tuple[Function, dict[Operand, Operand]]:
    """The copy, and what stands in it for each variable of the original."""
    copier = _Copier(function, plan)
    inputs = [
        copier.declare(argument, argument in copier.wanted_wide) for argument in function.inputs
    ]
    block = copier.copy(function.block, is_top=True)
    return Function(function.opset, inputs, block, function.interface), copier.copies


class _Copier:
    def __init__(self, function: Function, plan: Plan) -> None:
        self._target = next(target for target in Target if target.opset == function.opset)
        self._plan = plan
        self._is_wide = lambda op: op.type in _CONTROL_FLOW or plan.is_wide(op)
        self._masking = masking = (
            set() if plan.is_full else masking_operations(Flow(function.block))
        )
        self._saturated = functools.cache(saturated)
        self.copies: dict[Operand, Operand] = {}
        self._casts: ChainMap[tuple[Operand, DType], Operand] = ChainMap()
        self._operations: list[Operation] = []
        self._half_masks: set[Operand] = set()
        self.wanted_wide: set[Operand] = set()
        if plan.is_full:
            self.wanted_wide.update(function.inputs)
        for operation in reversed(list(function.block.walk())):
            passes_on = operation.type in MOVES and not self.wanted_wide.isdisjoint(
                operation.outputs
            )
            if passes_on or self._is_wide(operation):
                self.wanted_wide.update(operation.operands())
            is_half = operation.type not in MOVES and not self._is_wide(operation)
            if operation in masking and (is_half or self._masks_half(operation)):
                self._half_masks.update(operation.operands())

    def declare(self, variable: Variable, wide: bool) -> Variable:
        narrows = not wide and _is_float(variable)
        found = replace(variable.tensor, dtype=DType.FP16) if narrows else variable.type
        copy = self.copies[variable] = Variable(variable.name, found)
        return copy

    def copy(self, block: Block, is_top: bool = False) -> Block:
        outer = self._operations, self._casts
        self._operations, self._casts = [], self._casts.new_child()
        inputs = [self.declare(variable, wide=True) for variable in block.inputs]
        for operation in block.operations:
            self._copy_operation(operation)
        outputs = [
            self._operand(output, DType.FP16 if is_top and self._is_narrow(output) else DType.FP32)
            for output in block.outputs
        ]
        copied = Block(self._operations, outputs, inputs)
        self._operations, self._casts = outer
        return copied

    def _masks_half(self, operation: Operation) -> bool:
        """Whether its result is a mask that some later op takes in fp16."""
        return not self._half_masks.isdisjoint(operation.outputs)

    def _is_narrow(self, operand: Operand) -> bool:
        copy = self.copies.get(operand, operand)
        return not self._plan.is_full and tensor_type(copy).dtype is DType.FP16

    def _copy_operation(self, operation: Operation) -> None:
        if operation.type == "cast" and operation.outputs[0].tensor.dtype.is_float:
            # Each user casts the source to the float that it needs, if it has to.
            source, (result,) = operation.operand("x"), operation.outputs
            is_rounding = result.tensor.dtype is DType.FP16
            copy = self.copies.get(source, source)
            self.copies[result] = self._cast(copy, DType.FP16, operation) if is_rounding else copy
            return
        wide = self._runs_wide(operation)
        is_widened = operation in self._plan.widened and operation not in self._plan.exact
        stored = weights_of(operation) if is_widened and wide else []
        inputs: dict[str, tuple[Operand, ...]] = {}
        for name, operands in operation.inputs.items():
            if operands and operands[0] in stored:
                inputs[name] = (self._widened_at_load(operands[0], operation),)
            elif any(map(_is_float, operands)):
                dtype = DType.FP32 if wide or self._stays_wide(operation, name) else DType.FP16
                inputs[name] = tuple(self._operand(item, dtype, operation) for item in operands)
            else:
                inputs[name] = tuple(self.copies.get(item, item) for item in operands)
        blocks = [self.copy(block) for block in operation.blocks]
        outputs = [self.declare(variable, wide) for variable in operation.outputs]
        self._operations.append(
            Operation(operation.type, inputs, outputs, blocks, operation.origin)
        )

    def _widened_at_load(self, weight: Operand, user: Operation) -> Operand:
        stored = self._cast(weight, DType.FP16, user)
        if (stored, DType.FP32) not in self._casts:
            result = self._casts[stored, DType.FP32] = Variable("", weight.type)
            inputs: dict[str, tuple[Operand, ...]] = {
                "source_val": (stored,),
                "output_dtype": (_DTYPE_NAMES[DType.FP32],),
            }
            self._operations.append(Operation("constexpr_cast", inputs, [result], [], user.origin))
        return self._casts[stored, DType.FP32]

    def _runs_wide(self, operation: Operation) -> bool:
        if operation.type not in MOVES and operation.type not in _DECIDES:
            return self._is_wide(operation)
        sources = [
            self.copies[operand]
            for operand in operation.operands()
            if isinstance(operand, Variable) and _is_float(operand)
        ]
        is_exact = operation in self._plan.exact
        if not sources:
            # A lookup needs fp32 only if its table does.
            return is_exact or self._plan.is_full
        has_constant = any(isinstance(x, Constant) and _is_float(x) for x in operation.operands())
        if is_exact and has_constant and operation.type != "slice_update":
            return True
        has_wide_source = any(tensor_type(source).dtype is not DType.FP16 for source in sources)
        if operation.type in _DECIDES:
            return has_wide_source
        if operation.type == "slice_update" and tensor_type(sources[0]).dtype is DType.FP16:
            return self._plan.is_full and operation.outputs[0] in self.wanted_wide
        is_wanted = self._is_wide(operation) or not self.wanted_wide.isdisjoint(operation.outputs)
        return has_wide_source and is_wanted

    def _stays_wide(self, operation: Operation, parameter: str) -> bool:
        if (operation.type, parameter) in _WIDE_PARAMETERS:
            return True
        return not accepts(operation.type, self._target, parameter, DType.FP16)

    def _operand(self, operand: Operand, dtype: DType, user: Operation | None = None) -> Operand:
        copy = self.copies.get(operand, operand)
        is_mask = user in self._masking and isinstance(copy, Constant) and _is_float(copy)
        if is_mask and user and (dtype is DType.FP16 or self._masks_half(user)):
            copy = self._saturated(copy, dtype)
        return self._cast(copy, dtype, user) if _is_float(operand) else copy

    def _cast(self, operand: Operand, dtype: DType, user: Operation | None) -> Operand:
        if tensor_type(operand).dtype is dtype:
            return operand
        if (operand, dtype) not in self._casts:
            if isinstance(operand, Constant):
                self._casts[operand, dtype] = _narrowed(operand)
            else:
                result = Variable("", replace(operand.tensor, dtype=dtype))
                cast = Operation(
                    "cast", {"x": (operand,), "dtype": (_DTYPE_NAMES[dtype],)}, [result]
                )
                self._operations.append(replace(cast, origin=user.origin) if user else cast)
                self._casts[operand, dtype] = result
        return self._casts[operand, dtype]


_DTYPE_NAMES = {dtype: ArrayConstant(dtype.value) for dtype in (DType.FP16, DType.FP32)}


def _is_float(operand: Operand) -> bool:
    return isinstance(operand.type, TensorType) and operand.type.dtype is DType.FP32


def _narrowed(constant: Constant) -> Constant:
    if isinstance(constant, TorchConstant) and constant.size > 1:
        return constant.astype(DType.FP16)
    values = constant.array()
    if constant.size == 1 and 0 < abs(values.item()) < _LEAST_HALF:
        # An epsilon must not vanish.
        values = np.sign(values) * _LEAST_HALF
    with np.errstate(over="ignore"):
        return ArrayConstant(values, DType.FP16, constant.name)
