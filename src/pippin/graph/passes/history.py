"""Finds where a token reads a fixed number of those before it, or their sum, and gives it state."""

import operator
from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import arguments_of, operator_of
from pippin.graph.decoder import Decoder, flexible_axes, shape_of
from pippin.graph.ops.recurrence import running_sum, with_history

aten = torch.ops.aten


def find_histories(decoder: Decoder) -> None:
    for node in decoder.from_tokens():
        op = operator_of(node)
        if op is aten.cat:
            _token_shift(decoder, node)
        if op not in (aten.conv1d, aten.pad, aten.constant_pad_nd, aten.cumsum):
            continue
        x: Any = node.args[0]
        axes = flexible_axes(x)
        if [shape_of(x)[axis] for axis in axes] != [decoder.length]:
            continue
        if op is aten.conv1d:
            _causal_convolution(decoder, node, x)
        elif op is not aten.cumsum:
            _left_padding(decoder, node, x, *axes)
        elif arguments_of(node)["dim"] % len(shape_of(x)) == axes[0]:
            sums = _stateful(decoder, node, running_sum, (x, *axes), node.meta["val"], 1)
            node.replace_all_uses_with(sums)
    decoder.prune()


def _causal_convolution(decoder: Decoder, node: fx.Node, x: fx.Node) -> None:
    """One that is padded on both sides, and then cut to the text's length."""
    _, weight, bias, stride, padding, dilation, groups = arguments_of(node).values()
    reach = (shape_of(weight)[-1] - 1) * dilation[0]
    if flexible_axes(x) != [2] or list(stride) != [1] or list(padding) != [reach] or not reach:
        return
    cut, *others = node.users
    if others or operator_of(cut) is not aten.slice or arguments_of(cut)["start"]:
        return
    if shape_of(cut)[-1] == shape_of(x)[-1]:
        example = x.meta["val"].new_empty((*x.meta["val"].shape[:2], node.meta["val"].shape[2]))
        extended = _stateful(decoder, node, with_history, (x, 2, reach), example, reach)
        arguments = extended, weight, bias, [1], [0], dilation, groups
        cut.replace_all_uses_with(decoder.call(cut, aten.conv1d.default, *arguments))


def _left_padding(decoder: Decoder, node: fx.Node, x: fx.Node, axis: int) -> None:
    given = arguments_of(node)
    amounts = dict(enumerate(given["pad"]))
    reach = amounts.pop(2 * (len(shape_of(x)) - 1 - axis), 0)
    is_zeros = given.get("mode", "constant") == "constant" and not given["value"]
    if is_zeros and isinstance(reach, int) and reach > 0 and not any(amounts.values()):
        extended = _stateful(decoder, node, with_history, (x, axis, reach), node.meta["val"], reach)
        node.replace_all_uses_with(extended)


def _token_shift(decoder: Decoder, node: fx.Node) -> None:
    """cat(c, x[:-1]) is c plus the shift of x - c, whose history starts at zero."""
    parts, dim = arguments_of(node).values()
    if len(parts) != 2 or operator_of(parts[1]) is not aten.slice or flexible_axes(parts[0]):
        return
    first, (x, *_), cut = parts[0], parts[1].args, arguments_of(parts[1])
    axis = dim % len(shape_of(node))
    is_shift = not cut["start"] and cut["end"] == -1 and cut["step"] == 1
    if not is_shift or flexible_axes(x) != [axis] or shape_of(x) != shape_of(node):
        return
    if shape_of(first)[axis] == 1 and first not in decoder.from_tokens():
        like = x.meta["val"]
        longer = like.new_empty(*like.shape[:axis], like.shape[axis] + 1, *like.shape[axis + 1 :])
        offset = decoder.call(node, aten.sub.Tensor, x, first)
        extended = _stateful(decoder, node, with_history, (offset, axis, 1), longer, 1)
        shifted = decoder.call(node, aten.slice.Tensor, extended, axis, 0, -1)
        node.replace_all_uses_with(decoder.call(node, aten.add.Tensor, shifted, first))


def _stateful(
    decoder: Decoder, before: fx.Node, op: Any, args: tuple[Any, ...], result: Any, kept: int
) -> fx.Node:
    """The result of an op whose state is `kept` long on the axis `args[1]`."""
    state = result.new_empty(*result.shape[: args[1]], kept, *result.shape[args[1] + 1 :])
    call = decoder.call(before, op, *args, None, None, example=(result, state))
    return decoder.call(before, operator.getitem, call, 0, example=result)
