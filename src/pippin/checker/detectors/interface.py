"""Inputs and outputs, and whether the description tells the truth about them."""

from collections.abc import Sequence

from pippin.checker.detectors.registry import in_function, in_model
from pippin.checker.graph import Graph, conflict, result_type, tensor
from pippin.checker.rules import Hit, Hits
from pippin.package.constant import Constant
from pippin.package.interface import Feature
from pippin.package.program import Model, Operand
from pippin.package.types import DType, Target

_FIRST_TARGETS = {
    DType.FP32: Target.IOS15,
    DType.INT32: Target.IOS15,
    DType.FP16: Target.IOS16,
    DType.INT8: Target.IOS26,
}


def _sides(graph: Graph) -> list[tuple[str, list[Feature], Sequence[Operand]]]:
    """Each list of the description beside the program's own."""
    inputs = [each for each in graph.function.inputs if each not in graph.states]
    return [
        ("input", graph.interface.inputs, inputs),
        ("output", graph.interface.outputs, graph.function.block.outputs),
        ("state", graph.interface.states, graph.states),
    ]


@in_function("F-DESC")
def agreement(graph: Graph) -> Hits:
    for role, features, operands in _sides(graph):
        described = {feature.name: feature for feature in features}
        if len(described) < len(features):
            yield Hit(f"the description has two {role}s of one name")
        nameless = 0
        for operand in operands:
            if feature := described.pop(operand.name, None):
                yield from _disagreements(f"{role} `{feature.name}`", feature, operand)
            elif isinstance(operand, Constant):
                nameless += 1  # The writer gives it the name of a described output.
            else:
                yield Hit(f"the description lacks the program's {role} `{operand.name}`")
        for name in list(described)[nameless:]:
            yield Hit(f"the program lacks the described {role} `{name}`")


def _disagreements(what: str, feature: Feature, operand: Operand) -> Hits:
    actual = tensor(operand)
    if feature.kind == "array" and feature.dtype is not actual.dtype:
        yield Hit(f"{what} is described as {feature.dtype}, and is {actual.dtype} in the program")
    if feature.kind not in ("array", "image") or not actual.ranked or not feature.shape:
        return
    if conflict(feature.shape, actual.shape or (1,)):
        yield Hit(f"{what} is described as {list(feature.shape)}, and is {actual} in the program")
        return
    limits = zip(*feature.ranges, strict=True) if feature.ranges else ()
    if any(conflict(shape, actual.shape) for shape in (*limits, *(feature.enumerated or ()))):
        yield Hit(f"{what} is offered in shapes that the program's {actual} lacks", certain=False)


@in_function("H-DTYPE")
def boundary_dtypes(graph: Graph) -> Hits:
    target = graph.model.target
    for role, features, operands in _sides(graph)[:2]:
        arrays = {feature.name: feature.dtype for feature in features if feature.kind == "array"}
        computed = [(each.name, tensor(each).dtype) for each in operands if each.name in arrays]
        for name, dtype in dict.fromkeys([*arrays.items(), *computed]):
            if dtype not in _FIRST_TARGETS or _FIRST_TARGETS[dtype] > target:
                yield Hit(f"{role} `{name}` is {dtype}, which {target} cannot pass")


@in_function("H-RANK0")
def scalar_inputs(graph: Graph) -> Hits:
    scalars = {each.name for each in graph.function.inputs if _is_scalar(each)}
    for feature in graph.interface.inputs:
        is_shaped = feature.shape or feature.ranges or feature.enumerated
        if feature.kind == "array" and (not is_shaped or feature.name in scalars):
            yield Hit(f"input `{feature.name}` has rank 0")


def _is_scalar(operand: Operand) -> bool:
    return tensor(operand).ranked and not tensor(operand).shape


@in_function("H-NOOUT")
def outputs(graph: Graph) -> Hits:
    if not graph.function.block.outputs:
        yield Hit("the function has no output")
    for feature in graph.interface.outputs:
        if feature.optional:
            yield Hit(f"output `{feature.name}` is optional")


@in_function("H-UNUSED")
def unused_inputs(graph: Graph) -> Hits:
    for variable in graph.function.inputs:
        if not graph.users[variable]:
            yield Hit(f"no op reads input `{variable.name}`")


@in_function("H-NOINPUT")
def no_inputs(graph: Graph) -> Hits:
    if not graph.interface.inputs and graph.model.target < Target.IOS18:
        yield Hit(f"the function has no input, which {graph.model.target} does not allow")


@in_function("H-IMAGE-SIZE")
def empty_images(graph: Graph) -> Hits:
    for feature in (*graph.interface.inputs, *graph.interface.outputs):
        is_flexible = feature.ranges or feature.enumerated
        if feature.kind == "image" and 0 in feature.shape and not is_flexible:
            yield Hit(f"image `{feature.name}` is described as {list(feature.shape)}")


@in_model("H-MF-DESC")
def several_functions(model: Model) -> Hits:
    if model.default_function not in model.functions:
        yield Hit(f"the default function `{model.default_function}` does not exist")
    if list(model.functions) != ["main"] and model.target < Target.IOS18:
        yield Hit(f"named functions need {Target.IOS18}, and the target is {model.target}")


@in_function("H-MF-SELECT")
def broadcasting_select(graph: Graph) -> Hits:
    if len(graph.model.functions) > 1:
        for op in graph.of("select"):
            types = [tensor(operand) for operand in op.operands()]
            if None in result_type(op).shape and len({each.shape for each in types}) > 1:
                yield Hit(f"it broadcasts {', '.join(map(str, types))}", op)
