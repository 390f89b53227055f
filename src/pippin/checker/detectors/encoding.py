"""Faults that show only in the stored specification, because reading smooths them over."""

from collections.abc import Iterator

from pippin.checker.detectors.program import name_faults
from pippin.checker.detectors.registry import in_file
from pippin.checker.rules import Hit, Hits
from pippin.package.encoding import BLOBS_FROM_IOS18, LITERALS
from pippin.package.proto import Message
from pippin.package.types import Target, TensorType
from pippin.package.values import decode_type
from pippin.package.weights import LARGEST_FILE


@in_file("H-OPSET")
def version_and_opset(spec: Message) -> Hits:
    if spec.HasField("mlProgram") and spec.specificationVersion < min(Target):
        yield Hit(f"specification version {spec.specificationVersion} predates ML Programs")
    for name, function in spec.mlProgram.functions.items():
        if function.opset not in function.block_specializations:
            yield Hit(f"function `{name}` has no body for its opset {function.opset!r}")


@in_file("H-MF-DESC")
def function_descriptions(spec: Message) -> Hits:
    description = spec.description
    if not description.functions:
        return
    if description.input or description.output or description.state:
        yield Hit("the description has both functions and top-level features")
    if not description.defaultFunctionName:
        yield Hit("the description names no default function")
    for described in description.functions:
        if described.name not in spec.mlProgram.functions:
            yield Hit(f"the program lacks the described function `{described.name}`")


@in_file("H-NAME")
def constant_names(spec: Message) -> Hits:
    for op in _ops(spec):
        if op.type == "const":
            yield from name_faults(op.outputs[0].name, spec.specificationVersion)


@in_file("F-ENCODING")
def bindings(spec: Message) -> Hits:
    if spec.HasField("mlProgram") and spec.mlProgram.version != 1:
        yield Hit(f"the program's version is {spec.mlProgram.version}, not 1")
    is_old = spec.specificationVersion < Target.IOS18
    for op in _ops(spec):
        kind = op.type
        if kind == "const" and is_old and (value := op.attributes["val"]).HasField("blobFileValue"):
            stored = decode_type(value.type)
            if isinstance(stored, TensorType) and stored.dtype in BLOBS_FROM_IOS18:
                yield Hit(f"{stored.dtype} constants are in the weights file before iOS 18")
        elif kind.startswith("constexpr_") and is_old and op.inputs:
            yield Hit(f"`{kind}` has inputs, where its iOS 16 definition takes attributes")
        for parameter in LITERALS.get(kind, ()):
            if parameter in op.inputs and any(each.name for each in op.inputs[parameter].arguments):
                yield Hit(f"`{kind}` takes `{parameter}` by name, not as an inline value")


@in_file("N-FILE")
def large_files(spec: Message) -> Hits:
    ends: dict[str, int] = {}
    for op in _ops(spec):
        inline = (each.value for given in op.inputs.values() for each in given.arguments)
        for value in (*op.attributes.values(), *inline):
            if value.HasField("blobFileValue"):
                blob, stored = value.blobFileValue, decode_type(value.type)
                bits = (
                    (stored.size or 0) * stored.dtype.bits if isinstance(stored, TensorType) else 0
                )
                ends[blob.fileName] = max(ends.get(blob.fileName, 0), blob.offset + bits // 8)
    for name, end in ends.items():
        if end >= LARGEST_FILE:
            yield Hit(f"`{name.rpartition('/')[2]}` holds {end / 2**30:.2f} GiB")


def _ops(spec: Message) -> Iterator[Message]:
    functions = spec.mlProgram.functions.values()
    blocks = [block for function in functions for block in function.block_specializations.values()]
    while blocks:
        for op in blocks.pop().operations:
            blocks += op.blocks
            yield op
