"""Finds the idioms of language models that a layout has a better form for."""

from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import arguments_of, operator_of
from pippin.capture.program import Weight
from pippin.errors import Refused
from pippin.language.attention import ATTENTION, MASK
from pippin.language.graph import (
    RMS_NORM,
    SWAP_HALVES,
    WITH_HISTORY,
    TextGraph,
    flexible_axes,
    refusal,
    shape_of,
)

aten = torch.ops.aten

_CHANGE_TYPE_AT_MOST = {
    *(aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone, aten.alias, aten.detach),
    *(aten.slice, aten.view, aten.reshape, aten.expand),
}


def simplify(text: TextGraph) -> None:
    for node in list(text.graph.nodes):
        _skip_identity(text, node)
    _require_constant_buffers(text)
    for node in text.calls_of(ATTENTION):
        if getattr(mask := node.args[3], "target", None) is MASK:
            node.update_arg(3, mask.args[1])  # type: ignore[union-attr]
    text.prune()
    from_tokens = text.from_tokens()
    signs: dict[int, fx.Node] = {}
    for node in list(from_tokens):
        if norm := _match_rms_norm(node):
            _fuse_rms_norm(text, node, norm, from_tokens)
        elif operator_of(node) is aten.cat:
            _fuse_rotation(text, node, from_tokens, signs)
        elif operator_of(node) is aten.conv1d:
            _give_history(text, node)
    text.prune()


def _skip_identity(text: TextGraph, node: fx.Node) -> None:
    if operator_of(node) in _CHANGE_TYPE_AT_MOST:
        source: Any = node.args[0]
        if (
            shape_of(source) == shape_of(node)
            and source.meta["val"].dtype == node.meta["val"].dtype
        ):
            node.replace_all_uses_with(source)
            text.graph.erase_node(node)


def _require_constant_buffers(text: TextGraph) -> None:
    """A buffer that is only cast to its own type is a weight. No layout keeps one that changes."""
    logits, *updates = text.outputs
    for state in text.capture.states:
        if state.before not in updates:
            reason = f"it changes the buffer {state.name} at each call, which a cache cannot rewind"
            raise Refused([refusal(state.after, reason)])
        text.capture.weights[state.before] = Weight(state.name, state.initial)
    text.graph.output_node().args = ((logits,),)


def _operands(node: Any, op: Any) -> tuple[Any, ...]:
    return node.args if operator_of(node) is op and not node.kwargs else ()


def _match_rms_norm(node: fx.Node) -> tuple[fx.Node, Any, float] | None:
    """The input, weight and epsilon of `x * rsqrt(mean(x ** 2, -1) + epsilon)`, however spelled."""
    if operator_of(node) is aten.rms_norm:
        x, shape, weight, epsilon = arguments_of(node).values()
        epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
        return (x, weight, epsilon) if len(shape) == 1 else None
    match _operands(node, aten.mul), _operands(node, aten.div):
        case (x, root), _ if operator_of(root) is aten.rsqrt or _operands(root, aten.pow)[1:] == (
            -0.5,
        ):
            pass
        case _, (x, root) if operator_of(root) is aten.sqrt:
            pass
        case _:
            return None
    match _operands(root.args[0], aten.add):
        case mean, float(epsilon) if operator_of(mean) is aten.mean:
            square, options = mean.args[0], arguments_of(mean)
        case _:
            return None
    is_square = (
        _operands(square, aten.pow) == (x, 2)
        or _operands(square, aten.mul) == (x, x)
        or _operands(square, aten.square) == (x,)
    )
    is_last_axis = options.get("dim") in ([-1], [len(shape_of(x)) - 1]) and options["keepdim"]
    return (x, None, epsilon) if is_square and is_last_axis else None


def _fuse_rms_norm(
    text: TextGraph,
    node: fx.Node,
    norm: tuple[fx.Node, Any, float],
    from_tokens: dict[fx.Node, None],
) -> None:
    x, weight, epsilon = norm
    user, *others = node.users
    factors = [factor for factor in _operands(user, aten.mul) if factor is not node]
    if weight is None and not others and factors and _is_gain(factors[0], x, from_tokens):
        node, weight = user, factors[0]
    fused = text.call(node, RMS_NORM, x, weight, epsilon)
    node.replace_all_uses_with(fused)
    from_tokens[fused] = None


def _is_gain(factor: Any, x: fx.Node, from_tokens: dict[fx.Node, None]) -> bool:
    return shape_of(factor) == shape_of(x)[-1:] and factor not in from_tokens


def _fuse_rotation(
    text: TextGraph, node: fx.Node, from_tokens: dict[fx.Node, None], signs: dict[int, fx.Node]
) -> None:
    """cat(-x2, x1) * sin = cat(x2, x1) * (signs * sin), and the signs then join the table."""
    parts, axis = arguments_of(node).values()
    if len(parts) != 2 or len(node.users) != 1 or operator_of(parts[0]) is not aten.neg:
        return
    (product,) = node.users
    halves = parts[1], parts[0].args[0]
    if any(operator_of(half) is not aten.slice for half in halves):
        return
    x, rank, width = halves[0].args[0], len(shape_of(node)), shape_of(node)[-1]
    cuts = [
        (cut["self"], cut["dim"] % rank, cut["start"] or 0, cut["step"])
        for cut in map(arguments_of, halves)
    ]
    expected = [(x, rank - 1, 0, 1), (x, rank - 1, width // 2, 1)]
    is_halved = shape_of(x) == shape_of(node) and shape_of(halves[0])[-1] * 2 == width
    match _operands(product, aten.mul):
        case first, sine if first is node and shape_of(sine)[-1:] == (width,):
            if sine in from_tokens or cuts != expected or not is_halved or axis % rank != rank - 1:
                return
        case _:
            return
    if width not in signs:
        signs[width] = text.constant(torch.tensor([-1.0, 1.0]).repeat_interleave(width // 2))
    signed = text.call(product, aten.mul.Tensor, sine, signs[width], example=sine.meta["val"])
    product.args = (text.call(node, SWAP_HALVES, x), signed)


def _give_history(text: TextGraph, node: fx.Node) -> None:
    """A convolution padded and cut so as to be causal reads earlier inputs from the cache."""
    x, weight, bias, stride, padding, dilation, groups = arguments_of(node).values()
    reach = (shape_of(weight)[-1] - 1) * dilation[0]
    if flexible_axes(x) != [2] or list(stride) != [1] or list(padding) != [reach] or not reach:
        return
    cut, *others = node.users
    if others or operator_of(cut) is not aten.slice or arguments_of(cut)["start"]:
        return
    if shape_of(cut)[-1] == shape_of(x)[-1]:
        example = x.meta["val"].new_empty((*x.meta["val"].shape[:2], node.meta["val"].shape[2]))
        extended = text.call(node, WITH_HISTORY, x, reach, example=example)
        arguments = extended, weight, bias, [1], [0], dilation, groups
        cut.replace_all_uses_with(text.call(cut, aten.conv1d.default, *arguments))
