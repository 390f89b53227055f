"""Recognises an RMS norm, however it is written."""

from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import arguments_of, dtype_of, is_copy, operator_of, original
from pippin.graph.decoder import shape_of

aten = torch.ops.aten


def fuse_rms_norms(graph: fx.Graph) -> None:
    """The last call of each norm, its gain included, becomes `aten.rms_norm` with all arguments.

    The calls before it are left in the graph, where nothing needs them.
    """
    for node in graph.nodes:
        if operator_of(node) in (aten.mul, aten.div, aten.rms_norm) and (
            found := _plain_norm(node) or _norm_with_gain(node)
        ):
            x, weight, epsilon = found
            width = shape_of(x)[-1]
            if isinstance(width, int) and dtype_of(x) == dtype_of(node) == torch.float32:
                node.target, node.kwargs = aten.rms_norm.default, {}
                node.args = x, [width], weight, epsilon


def _operands(node: Any, op: Any) -> tuple[Any, ...]:
    if operator_of(node) is not op or node.kwargs:
        return ()
    return tuple(original(x) if isinstance(x, fx.Node) else x for x in node.args)


def _plain_norm(node: fx.Node) -> tuple[fx.Node, Any, float] | None:
    """The input, weight and epsilon of `x * rsqrt(mean(x ** 2, -1) + epsilon)`."""
    if operator_of(node) is aten.rms_norm:
        x, shape, weight, epsilon = arguments_of(node).values()
        epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
        return (x, weight, epsilon) if len(shape) == 1 else None
    match _operands(node, aten.mul), _operands(node, aten.div):
        case (x, root), _ if _is_inverse_root(root):
            pass
        case (root, x), _ if _is_inverse_root(root):
            pass
        case _, (x, root) if operator_of(root) is aten.sqrt:
            pass
        case _:
            return None
    match _operands(original(root.args[0]), aten.add):
        case mean, float(epsilon) if operator_of(mean) is aten.mean and epsilon > 0:
            square, options = original(mean.args[0]), arguments_of(mean)
        case _:
            return None
    is_square = (
        _operands(square, aten.pow) == (x, 2)
        or _operands(square, aten.mul) == (x, x)
        or _operands(square, aten.square) == (x,)
    )
    rank = len(shape_of(x))
    is_last_axis = rank and options.get("dim") in ([-1], [rank - 1]) and options["keepdim"]
    return (x, None, epsilon) if is_square and is_last_axis else None


def _is_inverse_root(node: Any) -> bool:
    return operator_of(node) is aten.rsqrt or _operands(node, aten.pow)[1:] == (-0.5,)


def _norm_with_gain(node: fx.Node) -> tuple[fx.Node, Any, float] | None:
    factors: Any = node.args if _operands(node, aten.mul) else ()
    for norm, gain in zip(factors, reversed(factors), strict=True):
        while operator_of(norm) and is_copy(norm) and len(norm.users) == 1:
            norm = norm.args[0]
        if operator_of(norm) is aten.rms_norm and len(norm.users) == 1:
            x, shape, weight, epsilon = arguments_of(norm).values()
            if weight is None and epsilon and shape_of(gain) == tuple(shape) == shape_of(x)[-1:]:
                return x, gain, epsilon
    return None
