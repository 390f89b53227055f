"""Finds the calls at a decoder's two ends that need no state or position: embedding and head."""

from collections.abc import Container, Iterable

import torch
from torch import fx

from pippin.capture.nodes import dtype_of, needed_by, operator_of
from pippin.graph.decoder import Decoder, flexible_axes, shape_of
from pippin.graph.ops.tokenwise import embed_in_pieces

aten = torch.ops.aten


def embedding_calls(decoder: Decoder, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Among `nodes`, the lookups of token ids, with any arithmetic on the ids before them."""
    tokens, indices, lookups = decoder.from_tokens(), {decoder.ids}, []
    for node in nodes:
        if not (dtype := dtype_of(node)) or not _reads_only(node, indices, tokens):
            continue
        if operator_of(node) in (aten.embedding, embed_in_pieces):
            lookups.append(node)
        elif not dtype.is_floating_point:
            indices.add(node)
    return needed_by(lookups, within={*indices, *lookups} - {decoder.ids})


def head_layer(logits: fx.Node, within: Container[fx.Node]) -> fx.Node:
    """The last linear layer on the way to these logits."""
    while operator_of(logits) is not aten.linear and logits.all_input_nodes[0] in within:
        logits = logits.all_input_nodes[0]
    return logits


def head_calls(decoder: Decoder) -> tuple[fx.Node, list[fx.Node]]:
    """A tensor of shape (1, tokens, width), and the calls that make logits of any of its rows.

    If no head can be told apart, they are the logits themselves, and no calls.
    """
    tokens = decoder.from_tokens()
    hidden = head_layer(decoder.outputs[0], tokens).all_input_nodes[0]
    inside = dict.fromkeys(needed_by(decoder.outputs, {hidden}, tokens))
    calls = [node for node in inside if node is not hidden]
    is_head = (
        all(shape_of(x)[:-1] == (1, decoder.length) and flexible_axes(x) == [1] for x in inside)
        and all(_reads_only(node, inside, tokens) for node in calls)
        and all(user in inside for user in hidden.users)
    )
    return (hidden, calls) if is_head else (decoder.outputs[0], [])


def _reads_only(node: fx.Node, allowed: Container[fx.Node], tokens: Container[fx.Node]) -> bool:
    """Whether all else that it reads is the same for every text."""
    return all(
        x in allowed or (x not in tokens and dtype_of(x) and not flexible_axes(x))
        for x in node.all_input_nodes
    )
