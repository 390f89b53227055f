"""Makes a function's inputs and outputs what devices need them to be."""

from dataclasses import replace

from pippin.package.interface import Feature
from pippin.package.names import Names
from pippin.package.program import Function, Operand, Operation, Variable, tensor_type
from pippin.package.types import DType, StateType, Target, TensorType


def complete_boundary(function: Function) -> None:
    block, interface = function.block, function.interface

    def copy(operand: Operand) -> Variable:
        result = Variable("", tensor_type(operand))
        block.operations.append(Operation("identity", {"x": (operand,)}, [result]))
        return result

    if not function.inputs and function.opset == Target.IOS17.opset:
        # Before ios18 a model needs an input. A caller may leave this one out.
        name = Names(feature.name for feature in interface.outputs).claim("unused")
        function.inputs = [Variable(name, TensorType(DType.FP32, (1,)))]
        unused = Feature(name, DType.FP32, (1,), optional=True, default=0.0)
        interface = replace(interface, inputs=[unused])

    # A feature is named by its variable, so each output needs one of its own. An output that is
    # also written to a state crashes the load (apple/coremltools#2713).
    written = (op.operand("data") for op in block.operations if op.type == "write_state")
    taken: set[Operand] = {*function.inputs, *written}
    for index, (operand, feature) in enumerate(zip(block.outputs, interface.outputs, strict=True)):
        output = (
            operand if isinstance(operand, Variable) and operand not in taken else copy(operand)
        )
        output.name = feature.name
        block.outputs[index] = output
        taken.add(output)

    # Predictions have failed on an input that feeds no op.
    used = {operand for operation in block.walk() for operand in operation.operands()}
    for argument in function.inputs:
        if argument in used:
            continue
        if isinstance(argument.type, StateType):
            read = Operation("read_state", {"input": (argument,)}, [Variable("", argument.tensor)])
            block.operations.append(read)
        else:
            copy(argument)

    dtypes = {item.name: tensor_type(item).dtype for item in (*function.inputs, *block.outputs)}
    function.interface = replace(
        interface,
        inputs=[replace(feature, dtype=dtypes[feature.name]) for feature in interface.inputs],
        outputs=[replace(feature, dtype=dtypes[feature.name]) for feature in interface.outputs],
    )
