"""What every op must satisfy: its opset, Apple's declaration, ranks, dtypes and names."""

import re
from collections import Counter

from pippin.checker.declarations import declaration, first_target
from pippin.checker.detectors.registry import in_function, in_model
from pippin.checker.graph import Graph, is_constexpr, tensor
from pippin.checker.rules import Hit, Hits
from pippin.package.constant import Constant
from pippin.package.metadata import stored_sections
from pippin.package.names import RESERVED
from pippin.package.program import Model, Operation
from pippin.package.types import MAX_RANK, DType, Target, TensorType

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_@]*")
_SUB_BYTE_NAMES = {dtype.value for dtype in DType if dtype.bits < 8}
_INTERMEDIATES = (DType.FP16, DType.FP32, DType.INT32, DType.BOOL, DType.STRING)
_INTERMEDIATES_FROM_IOS17 = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)


@in_model("F-PARTIAL")
def partial_model(model: Model) -> Hits:
    if "plan" in stored_sections(model):
        yield Hit("this package is not the whole model")


@in_function("H-OPSET")
def opset(graph: Graph) -> Hits:
    named, target = graph.function.opset, graph.model.target
    if named != graph.target.opset:
        yield Hit(f"the opset {named!r} is unknown")
    elif graph.target > target:
        yield Hit(f"the opset {named} is newer than the package's target, {target}")
    for op in graph.ops:
        if op.type != "custom_layer" and declaration(op.type, graph.target) is None:
            first = first_target(op.type)
            yield Hit(f"it needs {first}, not {graph.target}" if first else "no opset has it", op)


@in_function("H-PARAM")
def parameters(graph: Graph) -> Hits:
    for op in graph.ops:
        declared = declaration(op.type, graph.target)
        if declared is None or declared.keys() == op.inputs.keys():
            continue
        if unknown := sorted(op.inputs.keys() - declared.keys()):
            yield Hit(f"it takes no `{', '.join(unknown)}` in {graph.target}", op)
        missing = [
            name
            for name, each in declared.items()
            if name not in op.inputs
            and (each.required or (each.default is not None and _has_use(op, name)))
        ]
        if missing:
            is_known = op.type.startswith("conv") or "validate_indices" in missing
            is_required = any(declared[name].required for name in missing)
            yield Hit(f"it lacks `{', '.join(missing)}`", op, certain=is_known or is_required)


def _has_use(op: Operation, parameter: str) -> bool:
    return parameter != "output_indices_dtype" or len(op.outputs) > 1


@in_function("H-CONST")
def constant_parameters(graph: Graph) -> Hits:
    for op in graph.complete:
        for name, parameter in (declaration(op.type, graph.target) or {}).items():
            if parameter.constant and not all(map(graph.is_constant, op.inputs.get(name, ()))):
                yield Hit(f"`{name}` is computed, and must be a constant", op)


@in_function("H-DTYPE")
def operand_dtypes(graph: Graph) -> Hits:
    for op in graph.complete:
        groups: dict[str, DType] = {}
        for name, parameter in (declaration(op.type, graph.target) or {}).items():
            if parameter.dtypes is None or name not in op.inputs:
                continue
            operand = op.operand(name)
            dtype = operand.dtype if isinstance(operand, Constant) else tensor(operand).dtype
            if dtype not in parameter.dtypes:
                yield Hit(f"`{name}` cannot be {dtype} in {graph.target}", op)
            elif parameter.group and groups.setdefault(parameter.group, dtype) is not dtype:
                yield Hit(f"`{name}` is {dtype} beside a {groups[parameter.group]} operand", op)


@in_function("H-DTYPE")
def result_dtypes(graph: Graph) -> Hits:
    allowed = _INTERMEDIATES + (_INTERMEDIATES_FROM_IOS17 if graph.target >= Target.IOS17 else ())
    for op in graph.ops:
        for output in op.outputs:
            dtype = tensor(output).dtype
            if dtype not in allowed and not is_constexpr(op) and op.type != "classify":
                yield Hit(f"its result is {dtype}, which {graph.target} cannot compute with", op)


@in_function("H-RANK")
def ranks(graph: Graph) -> Hits:
    for variable in graph.function.inputs:
        if len(tensor(variable).shape) > MAX_RANK:
            yield Hit(f"input `{variable.name}` is {_with_rank(tensor(variable))}")
    for op in graph.ops:
        if is_constexpr(op):
            continue
        weights = [each for each in op.operands() if graph.is_constant(each)]
        for each in (*op.outputs, *weights):
            if len(each.shape if isinstance(each, Constant) else tensor(each).shape) > MAX_RANK:
                yield Hit(f"it has a tensor {_with_rank(tensor(each))}", op)


def _with_rank(of: TensorType) -> str:
    return f"{of}, of rank {len(of.shape)}"


@in_function("H-NAME")
def names(graph: Graph) -> Hits:
    defined = [*graph.function.inputs, *(output for op in graph.ops for output in op.outputs)]
    for name, uses in Counter(variable.name for variable in defined).items():
        yield from name_faults(name, graph.target)
        if uses > 1:
            yield Hit(f"the name `{name}` is defined {uses} times")
    if not _IDENTIFIER.fullmatch(graph.name):
        yield Hit("the function's name is not an identifier", certain=False)


def name_faults(name: str, version: int) -> Hits:
    if not _IDENTIFIER.fullmatch(name):
        yield Hit(f"the name {name!r} is not an identifier")
    elif name in RESERVED:
        is_doubtful = name in _SUB_BYTE_NAMES or (name == "state" and version < Target.IOS18)
        yield Hit(f"the name `{name}` is reserved", certain=not is_doubtful)


@in_function("H-CEXPR-OUT")
def compressed_outputs(graph: Graph) -> Hits:
    for op in filter(is_constexpr, graph.ops):
        if not graph.returned.isdisjoint(op.outputs):
            yield Hit("its result is an output", op)


@in_function("H-CEXPR-1D")
def compressed_vectors(graph: Graph) -> Hits:
    for op in filter(is_constexpr, graph.complete):
        weight = op.outputs[0]
        is_final = not all(map(is_constexpr, graph.users[weight]))
        # `constexpr_cast` changes a weight's precision, and is not one of the compressed forms.
        if is_final and len(tensor(weight).shape) <= 1 and op.type != "constexpr_cast":
            yield Hit(f"it gives the vector {tensor(weight)}", op)
