"""What a package holds, in figures. No weights are read."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from pippin.package.constant import Constant
from pippin.package.interface import Feature
from pippin.package.metadata import KEY, stored_sections
from pippin.package.program import Function, Model, Operation
from pippin.package.suppression import Suppression
from pippin.package.types import TensorType
from pippin.package.weights import AbsentConstant, MappedConstant


@dataclass(frozen=True)
class FunctionSummary:
    name: str
    inputs: list[Feature]
    states: list[Feature]
    outputs: list[Feature]
    ops: dict[str, int]
    """Counts by type, commonest first. Constants are not ops."""


@dataclass(frozen=True)
class Summary:
    target: str
    lowest_os: str
    default_function: str
    functions: list[FunctionSummary]
    weight_bytes: dict[str, int]
    """By format. A compressed format includes its scales, tables and masks."""
    attachment_bytes: dict[str, int]
    metadata: dict[str, str]
    pippin: dict[str, Any]
    """The sections of Pippin's own metadata."""
    stages: list["Summary"]
    suppression: Suppression | None


def summarize(model: Model) -> Summary:
    standard = {
        "description": model.description,
        "author": model.author,
        "license": model.license,
        "version": model.version,
    }
    metadata = standard | model.user_metadata
    target = max([model.target, *(stage.target for stage in model.stages)])
    return Summary(
        target=str(target),
        lowest_os=target.systems,
        default_function=model.default_function,
        functions=[_function(name, function) for name, function in model.functions.items()],
        weight_bytes=weight_bytes(model),
        attachment_bytes={name: len(data) for name, data in model.attachments.items()},
        metadata={key: value for key, value in metadata.items() if value and key != KEY},
        pippin=stored_sections(model) if KEY in model.user_metadata else {},
        stages=[summarize(stage) for stage in model.stages],
        suppression=model.suppression,
    )


def _function(name: str, function: Function) -> FunctionSummary:
    ops = Counter(operation.type for operation in function.block.walk())
    interface = function.interface
    return FunctionSummary(
        name, interface.inputs, interface.states, interface.outputs, dict(ops.most_common())
    )


def weight_bytes(model: Model) -> dict[str, int]:
    """The bytes in the weights file of a model that was read, by format, largest first."""
    formats = compressed_formats(model)
    totals: Counter[str] = Counter()
    for constant in model.constants():
        if isinstance(constant, MappedConstant | AbsentConstant):
            totals[formats.get(constant, str(constant.dtype))] += constant.nbytes
    return dict(totals.most_common())


def compressed_formats(model: Model) -> dict[Constant, str]:
    formats = {}
    for function in model.programs().values():
        for operation in function.block.walk():
            if name := _format(operation):
                constants = (each for each in operation.operands() if isinstance(each, Constant))
                formats.update(dict.fromkeys(constants, name))
    return formats


def _format(operation: Operation) -> str | None:
    if not operation.type.startswith("constexpr_") or operation.type == "constexpr_cast":
        return None
    types = {
        parameter: operand.type
        for parameter, (operand, *_) in operation.inputs.items()
        if isinstance(operand.type, TensorType)
    }
    sparse = "sparse " if "sparse" in operation.type else ""
    if "lut" in types:
        # A table's shape is (entries,), or from iOS 18 (..., entries, vector size).
        entries = next(iter(types["lut"].shape[-2:]), None) or 1
        return f"{sparse}{(entries - 1).bit_length()}-bit palette"
    data = next(filter(None, map(types.get, ("data", "quantized_data", "nonzero_data"))), None)
    if data is None:
        return operation.type
    return f"{sparse}{data.dtype}{' quantized' if 'scale' in types else ''}"
