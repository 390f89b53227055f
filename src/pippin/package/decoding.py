"""From the protobuf specification to the data model.

It refuses only what cannot be represented. Faults that `check` reports, such as illegal names or
a description that disagrees with its program, pass through.
"""

import copy
import math
from collections import ChainMap, Counter
from collections.abc import Callable, MutableMapping, Sequence, Sized
from typing import cast

import numpy as np

from pippin.package import limits
from pippin.package.constant import ArrayConstant, Constant
from pippin.package.features import decode_interface
from pippin.package.interface import Interface
from pippin.package.limits import Unreadable, damaged
from pippin.package.pipelines import final_suppression, interface_only, with_thresholds
from pippin.package.program import Block, Function, Model, Operand, Operation, Variable
from pippin.package.proto import Message
from pippin.package.suppression import Suppression
from pippin.package.types import DType, ListType, Target, TensorType, Type
from pippin.package.values import decode_elements, decode_type
from pippin.package.weights import AbsentConstant, WeightsFile

Scope = MutableMapping[str, Operand]


class Decoder:
    def __init__(self, open_weights: Callable[[str], WeightsFile] | None) -> None:
        self._open_weights = open_weights
        self._types: dict[bytes, Type] = {}
        self._blobs: dict[tuple[str, int, Type], Constant] = {}
        self._totals: Counter[str] = Counter()

    def model(self, spec: Message, depth: int = 0) -> Model:
        kind = spec.WhichOneof("Type")
        if spec.specificationVersion > max(Target):
            raise Unreadable(
                f"its specification version is {spec.specificationVersion}, and this Pippin reads"
                f" up to {max(Target).value} ({max(Target)}). Upgrade Pippin."
            )
        metadata = spec.description.metadata
        model = Model(
            Target(max(spec.specificationVersion, min(Target))),
            functions={},
            author=metadata.author,
            license=metadata.license,
            description=metadata.shortDescription,
            version=metadata.versionString,
            user_metadata=dict(sorted(metadata.userDefined.items())),
        )
        if kind == "mlProgram":
            self._program(spec, model)
            return model
        if kind == "nonMaximumSuppression":
            model.suppression = Suppression.decode(spec.nonMaximumSuppression)
        elif kind in ("pipeline", "pipelineClassifier", "pipelineRegressor"):
            limits.require_within(depth + 1, limits.NESTING, "the nesting of pipelines")
            pipeline = spec.pipeline if kind == "pipeline" else getattr(spec, kind).pipeline
            if not pipeline.models:
                raise damaged("its pipeline has no models")
            model.stages = [self.model(stage, depth + 1) for stage in pipeline.models]
        else:
            raise _not_a_program(kind)
        interface = with_thresholds(decode_interface(spec.description), final_suppression(model))
        model.functions = interface_only(model.target, interface)
        return model

    def _program(self, spec: Message, model: Model) -> None:
        description, functions = spec.description, spec.mlProgram.functions
        if not functions:
            raise damaged("its program has no functions")
        described = {each.name: each for each in description.functions}
        # A protobuf map has no order, so follow the description's.
        order = [
            name for name in dict.fromkeys([*described, *sorted(functions)]) if name in functions
        ]
        fallback = "main" if "main" in functions else order[0]
        model.default_function = description.defaultFunctionName or fallback
        described = described or {fallback: description}
        for name in order:
            interface = decode_interface(described[name]) if name in described else Interface()
            model.functions[name] = self._function(name, functions[name], interface)

    def _function(self, name: str, message: Message, interface: Interface) -> Function:
        blocks = message.block_specializations
        if not blocks:
            raise damaged(f"function {name!r} has no body")
        scope: Scope = {}
        inputs = self._define(message.inputs, scope)
        body = blocks[message.opset if message.opset in blocks else min(blocks)]
        return Function(message.opset, inputs, self._block(body, scope, depth=0), interface)

    def _block(self, message: Message, scope: Scope, depth: int) -> Block:
        limits.require_within(depth, limits.NESTING, "the nesting of blocks")
        self._count("the number of ops", len(message.operations) + 1, limits.OPERATIONS)
        inputs = self._define(message.inputs, scope)
        operations = []
        for op in message.operations:
            if op.type != "const":
                operations.append(self._operation(op, scope, depth))
            elif len(op.outputs) == 1 and "val" in op.attributes:
                name = op.outputs[0].name
                scope[name] = self._constant(op.attributes["val"], name)
            else:
                raise damaged("a const op lacks its value or its one output")
        self._count_values(message.outputs)
        return Block(operations, [_output(name, scope) for name in message.outputs], inputs)

    def _operation(self, message: Message, scope: Scope, depth: int) -> Operation:
        kind, arguments = message.type, message.inputs
        if not kind:
            raise damaged("an op has no type")
        inputs = {}
        for parameter in sorted(arguments):
            if bindings := arguments[parameter].arguments:
                self._count_values(bindings)
                inputs[parameter] = tuple([self._operand(each, scope) for each in bindings])
        if kind.startswith("constexpr_"):
            for parameter in sorted(set(message.attributes) - {"name"}):
                inputs[parameter] = (self._constant(message.attributes[parameter], ""),)
        blocks = [self._block(each, ChainMap({}, scope), depth + 1) for each in message.blocks]
        return Operation(kind, inputs, self._define(message.outputs, scope), blocks)

    def _operand(self, binding: Message, scope: Scope) -> Operand:
        if binding.HasField("value"):
            return self._constant(binding.value, "")
        return _look_up(binding.name, scope)

    def _define(self, messages: Sequence[Message], scope: Scope) -> list[Variable]:
        self._count_values(messages)
        variables = [Variable(each.name, self._type(each.type)) for each in messages]
        for variable in variables:
            scope[variable.name] = variable
        return variables

    def _type(self, message: Message) -> Type:
        key = message.SerializeToString()
        if (found := self._types.get(key)) is None:
            found = self._types[key] = decode_type(message)
        return found

    def _constant(self, value: Message, name: str) -> Constant:
        declared = self._type(value.type)
        if isinstance(declared, ListType):
            return self._list(value.immediateValue.list.values, declared.element, name)
        if not isinstance(declared, TensorType) or declared.size is None:
            raise damaged(f"constant {name!r} is not a tensor of known shape")
        dtype, shape = declared.dtype, cast(tuple[int, ...], declared.shape)
        if value.HasField("blobFileValue"):
            file_name, offset = value.blobFileValue.fileName, value.blobFileValue.offset
            key = file_name, offset, declared
            if key not in self._blobs:
                self._blobs[key] = (
                    self._open_weights(file_name).constant(offset, dtype, shape, name)
                    if self._open_weights
                    else AbsentConstant(dtype, shape, name)
                )
            return self._blobs[key]
        tensor = value.immediateValue.tensor
        if dtype is DType.STRING:
            return ArrayConstant(self._strings(tensor.strings.values[:], shape), dtype, name)
        return ArrayConstant(decode_elements(tensor, dtype, shape), dtype, name)

    def _list(self, values: Sequence[Message], element: TensorType, name: str) -> Constant:
        """A list of scalars, such as a classifier's labels, as a vector."""
        self._count_values(values)
        tensors = [value.immediateValue.tensor for value in values]
        if element.dtype is DType.STRING:
            strings = [string for tensor in tensors for string in tensor.strings.values]
            return ArrayConstant(self._strings(strings, (len(tensors),)), element.dtype, name)
        items = [decode_elements(tensor, element.dtype, ()) for tensor in tensors]
        return ArrayConstant(items, element.dtype, name)

    def _strings(self, strings: list[str], shape: tuple[int, ...]) -> np.ndarray:
        if len(strings) != math.prod(shape):
            raise damaged(f"a string constant of shape {shape} holds {len(strings)} strings")
        # NumPy gives each string the room of the longest.
        room = 4 * len(strings) * max(map(len, strings), default=0)
        self._count("the size of its strings in bytes", room, limits.STRING_BYTES)
        return np.array(strings, str).reshape(shape)

    def _count_values(self, values: Sized) -> None:
        self._count("the number of operands and variables", len(values), limits.VALUES)

    def _count(self, what: str, amount: int, limit: int) -> None:
        self._totals[what] += amount
        limits.require_within(self._totals[what], limit, what)


def _look_up(name: str, scope: Scope) -> Operand:
    try:
        return scope[name]
    except KeyError:
        raise damaged(f"the program uses {name!r} before anything defines it") from None


def _output(name: str, scope: Scope) -> Operand:
    found = _look_up(name, scope)
    if found.name != name:
        # Several const ops share this blob, and an output is known by its own name.
        found = copy.copy(found)
        found.name = name
    return found


def _not_a_program(kind: str | None) -> Unreadable:
    if kind is None:
        return damaged("its specification holds no model")
    if kind.startswith("neuralNetwork"):
        return Unreadable(
            "it holds a model in Core ML's older NeuralNetwork format, and Pippin reads only ML"
            " Programs. Convert the source model again, to an .mlpackage."
        )
    return Unreadable(f"it holds a Core ML {kind} model, and Pippin reads only ML Programs.")
