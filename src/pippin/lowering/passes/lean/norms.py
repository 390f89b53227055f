"""Finds layer norms written by hand."""

from pippin.lowering.passes.lean.graph import Graph, number, shape_of
from pippin.package.program import Operand, Operation


def fuse_layer_norm(graph: Graph, operation: Operation) -> bool:
    """c / sqrt(mean(c c) + epsilon), where c = x - mean(x), is `layer_norm`."""
    found = _normalized(graph, operation)
    if found is None:
        return False
    centred, mean_square, epsilon = found
    difference = graph.producer(centred, "sub")
    mean = difference and graph.producer(difference.operand("y"), "reduce_mean")
    if not difference or not mean or mean.operand("x") is not difference.operand("x"):
        return False
    if not mean.literal("keep_dims") or _axes(mean) != _axes(mean_square):
        return False
    return graph.become(
        operation, "layer_norm", x=mean.operand("x"), axes=_axes(mean), epsilon=epsilon
    )


def _normalized(graph: Graph, operation: Operation) -> tuple[Operand, Operation, float] | None:
    """For x / sqrt(mean(x x) + epsilon): x, the op that takes the mean, and epsilon."""
    root_type = {"mul": "rsqrt", "real_div": "sqrt"}.get(operation.type)
    root = root_type and graph.producer(operation.operand("y"), root_type)
    if not root:
        return None
    x, variance, epsilon = operation.operand("x"), root.operand("x"), root.literal("epsilon", 0.0)
    if (added := graph.producer(variance, "add")) and (term := number(added.operand("y"))):
        variance, epsilon = added.operand("x"), epsilon + term
    mean = graph.producer(variance, "reduce_mean")
    square = mean and graph.producer(mean.operand("x"), "mul", "square")
    if not mean or not square or set(square.operands()) != {x} or not mean.literal("keep_dims"):
        return None
    return (x, mean, epsilon) if epsilon > 0 else None


def _axes(reduction: Operation) -> list[int]:
    rank = len(shape_of(reduction.operand("x")))
    return sorted(axis % rank for axis in reduction.literal("axes", range(rank)))
