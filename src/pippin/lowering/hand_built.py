"""A function made with coremltools' MIL builder, as plain data."""

from typing import Any

from pippin.apple import mil
from pippin.errors import Refusal, Refused
from pippin.lowering.function import Lowered
from pippin.package.constant import ArrayConstant
from pippin.package.interface import Feature, Interface
from pippin.package.names import Names
from pippin.package.program import Block, Function, Operand, Operation, Origin, Variable
from pippin.package.types import DType, ListType, StateType, Target, TensorType, Type

# These take or give floats of one width only.
_FIXED_PRECISION = ("constexpr_", "list_", "make_list", "quantize", "dequantize", "random_")


def translate(function: Any, target: Target) -> Lowered:
    translator = _Translator(target)
    inputs = [translator.declare(var) for var in function.inputs.values()]
    block = translator.block(function, [])
    names, interface = Names(), Interface()
    inputs.sort(key=lambda variable: isinstance(variable.type, StateType))
    for variable in inputs:
        variable.name = names.claim(variable.name)
        is_state = isinstance(variable.type, StateType)
        (interface.states if is_state else interface.inputs).append(
            _feature(variable.name, variable.tensor)
        )
    for var in function.outputs:
        found = _tensor_type(var.sym_type)
        if found.dtype is DType.BOOL:
            translator.refuse(var.op, "Core ML has no bool outputs", "Cast it to fp32.")
        interface.outputs.append(_feature(names.claim(var.name), found))
    if translator.refusals:
        raise Refused(translator.refusals)
    exact = {operation for operation in block.walk() if operation.type.startswith(_FIXED_PRECISION)}
    return Lowered(Function(target.opset, inputs, block, interface), exact)


class _Translator:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._operands: dict[Any, Operand] = {}
        self.refusals: list[Refusal] = []

    def refuse(self, op: Any, reason: str, cure: str) -> None:
        self.refusals.append(Refusal(op.op_type, reason, module=op.name, cure=cure))

    def declare(self, var: Any) -> Variable:
        variable = self._operands[var] = Variable(var.name, _type(var.sym_type))
        return variable

    def block(self, block: Any, inputs: list[Variable]) -> Block:
        operations = [operation for op in block.operations for operation in self._operations(op)]
        return Block(operations, [self._operands[var] for var in block.outputs], inputs)

    def _operations(self, op: Any) -> list[Operation]:
        # Of the values that coremltools infers, only arithmetic on sizes is relied on.
        is_size = all(
            var.dtype is mil.types.int32 and var.rank < 2 and var.val is not None
            for var in op.outputs
        )
        if op.op_type == "const" or is_size:
            for var in op.outputs:
                self._operands[var] = ArrayConstant(
                    var.val, _tensor_type(var.sym_type).dtype, var.name
                )
            return []
        current = op._op_variants.get(min(self._target, max(op._op_variants)))
        if (
            current is None
            or current.input_spec.input_types.keys() != op.input_spec.input_types.keys()
        ):
            cure = "Give mb.program an opset_version equal to the target."
            self.refuse(op, f"{self._target} defines this op differently, or not at all", cure)
        inputs = {
            name: tuple(
                self._operands[var]
                for var in (given if isinstance(given, list | tuple) else [given])
            )
            for name, given in op.inputs.items()
            if not name.startswith("_")
        }
        blocks = [
            self.block(block, [self.declare(var) for var in block.inputs]) for block in op.blocks
        ]
        outputs, origin = [self.declare(var) for var in op.outputs], Origin(call=op.name)
        if op.op_type != "coreml_update_state":
            return [Operation(op.op_type, inputs, outputs, blocks, origin)]
        state = {"input": inputs["state"]}
        return [
            Operation("write_state", {**state, "data": inputs["value"]}, [], origin=origin),
            Operation("read_state", state, outputs, origin=origin),
        ]


def _type(builtin: Any) -> Type:
    if mil.types.is_state(builtin):
        return StateType(_tensor_type(builtin.wrapped_type()))
    if mil.types.is_list(builtin):
        element, length, *_ = builtin.T
        return ListType(_tensor_type(element), length if isinstance(length, int) else None)
    return _tensor_type(builtin)


def _tensor_type(builtin: Any) -> TensorType:
    is_tensor = mil.types.is_tensor(builtin)
    element, shape = builtin.T if is_tensor else (builtin, ())
    name = mil.types.builtin_to_string(element)
    sizes = tuple(None if getattr(size, "free_symbols", None) else int(size) for size in shape)
    return TensorType(DType.STRING if name == "str" else DType(name), sizes)


def _feature(name: str, found: TensorType) -> Feature:
    known = tuple(size for size in found.shape if size is not None)
    return Feature(name, found.dtype, known if known == found.shape else ())
