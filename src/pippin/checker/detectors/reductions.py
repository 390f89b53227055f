"""Maxima, minima and sums along an axis."""

import math

from pippin.checker.detectors.registry import in_function
from pippin.checker.graph import Graph, inline, integers, operand_type, size_of, tensor
from pippin.checker.rules import Hit, Hits
from pippin.package.flow import VIEWS, Flow
from pippin.package.program import Operand, Operation
from pippin.package.types import DType

FAILED_LENGTH = 256
_NEVER_NEGATIVE = ("abs", "exp", "relu", "relu6", "sigmoid", "softmax", "square", "one_hot")


@in_function("W-EXTREME-CPU")
def long_extremes(graph: Graph) -> Hits:
    for op in graph.of("reduce_max", "reduce_min"):
        if operand_type(op).dtype is DType.FP16 and is_long_extreme(graph, op):
            yield Hit(f"it reduces {operand_type(op)} along {integers(op, 'axes') or 'all'}", op)


def is_long_extreme(flow: Flow, op: Operation) -> bool:
    """Whether a maximum or minimum may be over so many values that a 0 joins them, to some harm."""
    sizes = _reduced(op)
    is_long = None in sizes or math.prod(filter(None, sizes)) >= FAILED_LENGTH
    return is_long and not (op.type == "reduce_max" and _is_never_negative(flow, op.operand("x")))


def _reduced(op: Operation) -> list[int | None]:
    of = operand_type(op)
    return [size_of(of, axis) for axis in integers(op, "axes") or range(len(of.shape))]


def _is_never_negative(flow: Flow, x: Operand) -> bool:
    while (op := flow.producer(x, *VIEWS, "cast")) is not None:
        x = op.operand("x")
    if choice := flow.producer(x, "select"):
        values = (inline(choice.operand(name)) for name in "ab")
        return all(v is not None and v.dtype.kind != "U" and (v >= 0).all() for v in values)
    return tensor(x).dtype is DType.BOOL or flow.producer(x, *_NEVER_NEGATIVE) is not None


@in_function("H-RANGE-POOL")
def masked_pooling(graph: Graph) -> Hits:
    if not graph.range_inputs:
        return
    layers = graph.descendants(graph.of("linear", "conv", "matmul"))
    for op in graph.of("reduce_sum"):
        product = graph.producer(graph.behind(op.operand("x")), "mul")
        if product and None in _reduced(op) and len(operand_type(op).shape) == 3:
            computed = [each for each in product.operands() if None in tensor(each).shape]
            if len(set(computed)) == 2 and not all(graph.producer(x) in layers for x in computed):
                yield Hit(f"it sums the masked {operand_type(op)} along a flexible axis", op)
