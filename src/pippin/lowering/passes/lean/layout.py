"""Drops ops that only move data, where a neighbour can do without them."""

from dataclasses import replace

from pippin.lowering.passes.lean.graph import Graph, shape_of, small_floats, stand_for
from pippin.package.program import Operation

_UNARY = ("relu", "relu6", "gelu", "silu", "sigmoid", "tanh", "leaky_relu", "elu", "clip", "exp")
_BINARY = ("add", "sub", "mul", "real_div", "maximum", "minimum")
_LONGEST_PATH = 8


def pad_in_conv(graph: Graph, operation: Operation) -> bool:
    """A convolution pads with zeros by itself."""
    padding = operation.type == "conv" and graph.producer(operation.operand("x"), "pad")
    if not padding or padding.literal("mode") != "constant" or padding.literal("constant_val"):
        return False
    own, amounts = operation.literal("pad"), padding.literal("pad")
    if amounts is None or any(amounts[: -len(own)]):
        return False
    amounts = ([0] * len(own) + amounts)[-len(own) :]
    total = [first + second for first, second in zip(own, amounts, strict=True)]
    graph.update(operation, x=padding.operand("x"), pad_type="custom", pad=total)
    return True


def cancel_transposes(graph: Graph, operation: Operation) -> bool:
    """Between a transpose and its inverse, ops that take any layout work in the original one."""
    if operation.type != "transpose":
        return False
    order, x = operation.literal("perm"), operation.operand("x")
    path: list[Operation] = []
    kinds = (*_UNARY, *_BINARY, "layer_norm", "softmax")
    while len(path) < _LONGEST_PATH and (passed := graph.private(x, *kinds)):
        if passed.type == "layer_norm" and len(passed.literal("axes")) > 1:
            return False
        if passed.type in _BINARY and not _broadcasts_constant(passed):
            return False
        path.append(passed)
        x = passed.operand("x")
    first = graph.producer(x, "transpose")
    if not first or [first.literal("perm")[axis] for axis in order] != sorted(order):
        return False
    source = first.operand("x")
    for passed in reversed(path):
        graph.update(passed, x=source, **_permuted_inputs(passed, order))
        (source,) = passed.outputs
        source.type = replace(source.tensor, shape=shape_of(operation.outputs[0]))
        stand_for(passed, operation)
    return graph.bypass(operation, source)


def _broadcasts_constant(operation: Operation) -> bool:
    keeps_shape = shape_of(operation.operand("x")) == shape_of(operation.outputs[0])
    return keeps_shape and small_floats(operation.operand("y")) is not None


def _permuted_inputs(operation: Operation, order: list[int]) -> dict[str, object]:
    if operation.type == "layer_norm":
        return {"axes": [order.index(operation.literal("axes")[0] % len(order))]}
    if operation.type == "softmax":
        return {"axis": order.index(operation.literal("axis") % len(order))}
    data = small_floats(operation.operand("y")) if operation.type in _BINARY else None
    if data is None or not data.dim():
        return {}
    return {"y": data[(None,) * (len(order) - data.dim())].permute(order)}
