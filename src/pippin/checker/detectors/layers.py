"""Matrix products, convolutions and pooling."""

from pippin.checker.detectors.registry import in_function
from pippin.checker.graph import Graph, integers, operand_type, result_type, size_of, word
from pippin.checker.rules import Hit, Hits
from pippin.package.program import Operation
from pippin.package.types import DType

_ACTIVATIONS = (
    {"relu", "relu6", "clamped_relu", "leaky_relu", "prelu", "thresholded_relu", "clip"}
    | {"elu", "gelu", "silu", "softplus"}
    | {"sigmoid", "sigmoid_hard", "softsign", "tanh", "scaled_tanh"}
)


@in_function("H-LINEAR-INT")
def integer_linear(graph: Graph) -> Hits:
    for op in graph.of("linear"):
        if operand_type(op).dtype is DType.INT32:
            yield Hit(f"its input is {operand_type(op)}", op)


@in_function("H-MATMUL-1D")
def vector_products(graph: Graph) -> Hits:
    for op in graph.of("matmul"):
        left, right = operand_type(op), operand_type(op, "y")
        if 1 in (len(left.shape), len(right.shape)):
            yield Hit(f"it multiplies {left} by {right}", op)


@in_function("H-CONV-GROUP")
def grouped_dilated_strided(graph: Graph) -> Hits:
    for op in graph.of("conv"):
        groups, dilation, stride = (
            max(integers(op, name), default=1) for name in ("groups", "dilations", "strides")
        )
        if len(operand_type(op).shape) == 3 and min(groups, dilation, stride) > 1:
            yield Hit(f"it has {groups} groups, dilation {dilation} and stride {stride}", op)


@in_function("W-GROUPCONV")
def grouped_then_activation(graph: Graph) -> Hits:
    for op in graph.of("conv"):
        following = [each.type for each in graph.users[op.outputs[0]] if each.type in _ACTIVATIONS]
        if following and is_grouped(op):
            groups = sum(integers(op, "groups"))
            yield Hit(f"it has {groups} groups of several channels, then `{following[0]}`", op)


def is_grouped(conv: Operation) -> bool:
    """Whether it is neither plain nor depthwise."""
    return 1 < sum(integers(conv, "groups")) < (size_of(operand_type(conv), 1) or 0)


@in_function("W-POOL1D")
def lower_padded_pooling(graph: Graph) -> Hits:
    for op in graph.of("avg_pool", "l2_pool", "max_pool"):
        if len(operand_type(op).shape) == 3 and word(op, "pad_type") == "same_lower":
            yield Hit("it pools one axis with `same_lower`", op)


@in_function("W-CONVT")
def transposed_convolutions(graph: Graph) -> Hits:
    for op in graph.of("conv_transpose"):
        padding = integers(op, "pad") if word(op, "pad_type") == "custom" else []
        if padding[::2] != padding[1::2]:
            yield Hit(f"its padding {padding} is uneven", op)
        # coremltools writes `output_shape` on every such op, mostly with the natural size.
        elif "output_shape" in op.inputs and not _has_natural_size(op, padding):
            yield Hit(f"`output_shape` makes its result {result_type(op)}", op)


@in_function("H-CONVT-SHAPE")
def missing_output_shapes(graph: Graph) -> Hits:
    for op in graph.of("conv_transpose"):
        if "output_shape" not in op.inputs and result_type(op).size is not None:
            yield Hit("it has no `output_shape`", op)


def _has_natural_size(op: Operation, padding: list[int]) -> bool:
    strides, dilations, pads = (
        dict(enumerate(values))
        for values in (integers(op, "strides"), integers(op, "dilations"), padding[::2])
    )
    shapes = (
        each.shape[2:] for each in (operand_type(op), operand_type(op, "weight"), result_type(op))
    )
    for axis, (size, kernel, actual) in enumerate(zip(*shapes, strict=False)):
        if size is None or kernel is None or actual is None:
            continue
        stride, reach = strides.get(axis, 1), dilations.get(axis, 1) * (kernel - 1) + 1
        if word(op, "pad_type") == "same":
            natural = size * stride
        else:
            natural = (size - 1) * stride + reach - 2 * pads.get(axis, 0)
        if actual != natural:
            return False
    return True
