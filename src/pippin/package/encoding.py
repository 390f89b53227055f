"""From the data model to the protobuf specification, in the forms that coremltools writes."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable, MutableMapping

from pippin.errors import PippinError
from pippin.package import weights
from pippin.package.constant import Constant
from pippin.package.features import encode_interface
from pippin.package.layout import MODEL_PATH
from pippin.package.names import Names
from pippin.package.program import Block, Function, Model, Operation, Variable
from pippin.package.proto import Message
from pippin.package.types import DType, Target
from pippin.package.values import encode_inline, encode_list, encode_string, encode_type

WEIGHTS_FILE = "weights/weight.bin"

_FEWEST_BLOB_ELEMENTS = 10
BLOBS_FROM_IOS18 = {DType.INT16, DType.UINT16, DType.INT32, DType.UINT32}
# Core ML takes these parameters only as values, not as the names of const ops.
LITERALS = {
    "classify": {"classes": encode_list},
    "reshape_like": dict.fromkeys(["begins", "ends", "end_masks"], encode_inline),
}

Blobs = defaultdict[Constant, list[Message]]
"""For each constant bound for the weights file, the references that await its offset."""
Scope = MutableMapping[Hashable, str]
"""The names of the const ops that a block can see."""


def encode_model(model: Model, spec: Message, blobs: Blobs) -> None:
    spec.specificationVersion = model.target
    _encode_description(model, spec.description)
    if model.suppression:
        model.suppression.encode(spec.nonMaximumSuppression)
        return
    if model.stages:
        classifies = bool(spec.description.predictedFeatureName)
        pipeline = spec.pipelineClassifier.pipeline if classifies else spec.pipeline
        for stage in model.stages:
            encode_model(stage, pipeline.models.add(), blobs)
        return
    spec.mlProgram.version = 1
    for name, function in model.functions.items():
        _FunctionEncoder(function, model.target, blobs).encode(spec.mlProgram.functions[name])


def _encode_description(model: Model, description: Message) -> None:
    if list(model.functions) == ["main"]:
        encode_interface(model.functions["main"].interface, description)
    else:
        description.defaultFunctionName = model.default_function
        for name, function in model.functions.items():
            encode_interface(function.interface, description.functions.add(name=name))
    metadata = description.metadata
    metadata.author = model.author
    metadata.license = model.license
    metadata.shortDescription = model.description
    metadata.versionString = model.version
    metadata.userDefined.update(model.user_metadata)


class _FunctionEncoder:
    def __init__(self, function: Function, target: Target, blobs: Blobs) -> None:
        self._function = function
        self._target = target
        self._blobs = blobs
        self._blob_dtypes = set(weights.CODES)
        if target < Target.IOS18:
            self._blob_dtypes -= BLOBS_FROM_IOS18
        self._variable_names = {variable.name for variable in function.variables()}
        output_names = [feature.name for feature in function.interface.outputs]
        self._names = Names([*self._variable_names, *output_names])

    def encode(self, message: Message) -> None:
        function = self._function
        message.opset = function.opset
        _declare(function.inputs, message.inputs)
        self._block(function.block, message.block_specializations[function.opset], {})

    def _block(self, block: Block, message: Message, scope: Scope) -> None:
        _declare(block.inputs, message.inputs)
        operations = message.operations
        for operation in block.operations:
            self._operation(operation, operations, scope)
        for output, name in zip(block.outputs, self._output_names(block), strict=True):
            if isinstance(output, Constant):
                self._const(output, name, operations)
            message.outputs.append(name)

    def _output_names(self, block: Block) -> list[str]:
        """A constant that a function returns takes the name of an output that no op defines."""
        described = self._function.interface.outputs if block is self._function.block else []
        free = [each.name for each in described if each.name not in self._variable_names]
        names = []
        for output in block.outputs:
            name = output.name
            if isinstance(output, Constant):
                if free:
                    name = free.pop(free.index(name) if name in free else 0)
                else:
                    name = self._names.claim(name or "const")
            names.append(name)
        return names

    def _operation(self, operation: Operation, operations: Message, scope: Scope) -> None:
        kind = operation.type
        if kind == "custom_layer":
            raise PippinError(f"{operation.name} is a custom layer, which Pippin cannot write.")
        compressed = kind.startswith("constexpr_")
        as_attributes = compressed and self._takes_attributes(operation)
        literals = LITERALS.get(kind, {})

        # Const ops come before the op that uses them.
        const_names = {
            operand: self._const_name(operand, parameter, operations, scope)
            for parameter, operands in operation.inputs.items()
            if not compressed and parameter not in literals
            for operand in operands
            if isinstance(operand, Constant)
        }
        message = operations.add(type=kind)
        inputs, attributes = message.inputs, message.attributes
        for parameter, operands in operation.inputs.items():
            for operand in operands:
                if isinstance(operand, Variable):
                    inputs[parameter].arguments.add(name=operand.name)
                elif as_attributes:
                    self._value(operand, attributes[parameter])
                elif compressed:
                    self._value(operand, inputs[parameter].arguments.add().value)
                elif parameter in literals:
                    literals[parameter](operand, inputs[parameter].arguments.add().value)
                else:
                    inputs[parameter].arguments.add(name=const_names[operand])
        name = operation.name if operation.outputs else self._names.claim(kind)
        encode_string(name, attributes["name"])
        _declare(operation.outputs, message.outputs)
        for block in operation.blocks:
            self._block(block, message.blocks.add(), ChainMap({}, scope))

    def _takes_attributes(self, operation: Operation) -> bool:
        """Whether a `constexpr_*` op is of its iOS 16 definition, whatever the target."""
        return (
            self._target < Target.IOS18
            or operation.type == "constexpr_affine_dequantize"
            or "shape" in operation.inputs
        )

    def _const_name(
        self, constant: Constant, parameter: str, operations: Message, scope: Scope
    ) -> str:
        """The name of a const op with this value, which is added if the block sees none."""
        if (name := scope.get(constant)) is None:
            key: Hashable = constant
            if not self._is_blob(constant):
                key = constant.dtype.value, constant.shape, constant.array().tobytes()
            if (name := scope.get(key)) is None:
                name = scope[key] = self._names.claim(constant.name or parameter)
                self._const(constant, name, operations)
            scope[constant] = name
        return name

    def _const(self, constant: Constant, name: str, operations: Message) -> None:
        message = operations.add(type="const")
        encode_string(name, message.attributes["name"])
        self._value(constant, message.attributes["val"])
        message.outputs.add(name=name).type.CopyFrom(encode_type(constant.type))

    def _value(self, constant: Constant, value: Message) -> None:
        if self._is_blob(constant):
            value.type.CopyFrom(encode_type(constant.type))
            value.blobFileValue.fileName = MODEL_PATH + WEIGHTS_FILE
            self._blobs[constant].append(value.blobFileValue)
        else:
            encode_inline(constant, value)

    def _is_blob(self, constant: Constant) -> bool:
        return constant.size >= _FEWEST_BLOB_ELEMENTS and constant.dtype in self._blob_dtypes


def _declare(variables: list[Variable], messages: Message) -> None:
    for variable in variables:
        messages.add(name=variable.name).type.CopyFrom(encode_type(variable.type))
