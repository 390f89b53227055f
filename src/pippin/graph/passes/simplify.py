"""Drops calls that do nothing, and finds the rotation of RoPE."""

import operator
from typing import Any

import torch
from torch import fx

from pippin.capture.movement import CASTS, COPIES, SPLITS
from pippin.capture.nodes import arguments_of, dtype_of, operator_of
from pippin.capture.origins import refusal_of
from pippin.capture.program import Weight
from pippin.errors import Refused
from pippin.graph.decoder import Decoder, shape_of
from pippin.graph.ops.tokenwise import swap_halves

aten = torch.ops.aten

_CHANGE_TYPE_AT_MOST = {*CASTS, *COPIES, aten.slice, aten.view, aten.reshape, aten.expand}
_SPLITS = SPLITS | {aten.tensor_split}


def simplify(decoder: Decoder) -> None:
    for node in list(decoder.graph.nodes):
        _skip_identity(decoder, node)
    _require_constant_buffers(decoder)
    decoder.prune()


def fuse_rotations(decoder: Decoder) -> None:
    from_tokens = decoder.from_tokens()
    signs: dict[int, fx.Node] = {}
    for node in from_tokens:
        if operator_of(node) is aten.cat:
            _fuse_rotation(decoder, node, from_tokens, signs)
    decoder.prune()


def _skip_identity(decoder: Decoder, node: fx.Node) -> None:
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem and operator_of(source) in _SPLITS:
        source = source.args[0]
    elif operator_of(node) is aten.cat and len(source) == 1:
        source = source[0]
    elif operator_of(node) not in _CHANGE_TYPE_AT_MOST:
        return
    if shape_of(source) == shape_of(node) and dtype_of(source) == dtype_of(node):
        node.replace_all_uses_with(source)
        decoder.graph.erase_node(node)


def _require_constant_buffers(decoder: Decoder) -> None:
    """A buffer that is only cast to its own type is a weight. No layout keeps one that changes."""
    logits, *updates = decoder.outputs
    for state in decoder.capture.states:
        if state.before not in updates:
            reason = f"it changes the buffer {state.name} at each call, which a cache cannot rewind"
            raise Refused([refusal_of(state.after, reason, "", "state")])
        decoder.capture.weights[state.before] = Weight(state.name, state.initial)
    decoder.graph.output_node().args = ((logits,),)


def _fuse_rotation(
    decoder: Decoder, node: fx.Node, from_tokens: dict[fx.Node, None], signs: dict[int, fx.Node]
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
    factors: Any = product.args if operator_of(product) is aten.mul else ()
    match factors:
        case first, sine if first is node and shape_of(sine)[-1:] == (width,):
            if sine in from_tokens or cuts != expected or not is_halved or axis % rank != rank - 1:
                return
        case _:
            return
    if width not in signs:
        signs[width] = decoder.constant(torch.tensor([-1.0, 1.0]).repeat_interleave(width // 2))
    signed = decoder.call(product, aten.mul.Tensor, sine, signs[width], example=sine.meta["val"])
    product.args = (decoder.call(node, swap_halves, x), signed)
