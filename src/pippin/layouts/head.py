"""Splits the head, and a table tied to it, into pieces narrow enough for the Neural Engine."""

import math
from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import operator_of
from pippin.graph.decoder import Decoder, shape_of
from pippin.graph.ops.tokenwise import embed_in_pieces

aten = torch.ops.aten

WIDEST_AXIS = 16384
# Whole groups for compression, and whole 64-byte rows for the Neural Engine.
_ALIGNMENT = 64


def split_head(decoder: Decoder) -> None:
    """The graph then has one output for each piece."""
    (logits,) = decoder.outputs
    vocabulary = shape_of(logits)[-1]
    head, *scalings = _from_head_to(logits)
    weights = decoder.capture.weights
    parameters: list[Any] = [parameter for parameter in head.args[1:] if parameter is not None]
    is_plain = operator_of(head) is aten.linear and all(item in weights for item in parameters)
    if vocabulary <= WIDEST_AXIS or not is_plain:
        return
    count = math.ceil(vocabulary / WIDEST_AXIS)
    size = math.ceil(vocabulary / count / _ALIGNMENT) * _ALIGNMENT

    def pieces(node: fx.Node) -> list[fx.Node]:
        name, tensor = weights[node]
        return [decoder.constant(piece, name) for piece in tensor.split(size)]

    output, results = decoder.graph.output_node(), []
    split = list(map(pieces, parameters))
    for own in zip(*split, strict=True):
        example = logits.meta["val"][..., : shape_of(own[0])[0]]
        result, previous = (
            decoder.call(head, head.target, head.args[0], *own, example=example),
            head,
        )
        for scaling in scalings:
            arguments = (result if item is previous else item for item in scaling.args)
            result = decoder.call(scaling, scaling.target, *arguments, example=example)
            result.kwargs, previous = scaling.kwargs, scaling
        results.append(result)
    output.args = (tuple(results),)

    table = weights[parameters[0]].tensor
    for node in decoder.from_tokens():
        looked_up = (
            weights.get(node.all_input_nodes[0]) if operator_of(node) is aten.embedding else None
        )
        if looked_up and looked_up.tensor.is_set_to(table):
            node.replace_all_uses_with(decoder.call(node, embed_in_pieces, node.args[1], split[0]))
    decoder.prune()


def _from_head_to(logits: fx.Node) -> list[fx.Node]:
    """The last call that is more than a scaling or a soft cap, and those that follow it."""
    chain = [logits]
    while torch.Tag.pointwise in getattr(chain[0].target, "tags", ()):
        if len(chain[0].all_input_nodes) != 1:
            break
        chain.insert(0, chain[0].all_input_nodes[0])
    return chain
