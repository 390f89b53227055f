"""Splits layers into pieces that suit the Neural Engine, and gives the logits in the head's."""

from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import operator_of
from pippin.graph.decoder import Component, Decoder
from pippin.graph.passes.wide_layers import split_wide_layers


def split_layers(decoder: Component) -> None:
    """A decoder then has one output for each piece of the head."""
    head, *scalings = _from_head_to(decoder.outputs[0])
    was_whole = isinstance(decoder, Decoder) and operator_of(head) is torch.ops.aten.linear
    split_wide_layers(decoder, for_bandwidth=True)
    if not was_whole or operator_of(head) is not torch.ops.aten.cat:
        return
    results = []
    for result in head.all_input_nodes:
        previous: Any = head
        for scaling in scalings:
            arguments = [result if item is previous else item for item in scaling.args]
            result = decoder.call(scaling, scaling.target, *arguments, example=result.meta["val"])
            result.kwargs, previous = scaling.kwargs, scaling
        results.append(result)
    decoder.graph.output_node().args = (tuple(results),)
    decoder.prune()


def _from_head_to(logits: fx.Node) -> list[fx.Node]:
    """The last call that is more than a scaling or a soft cap, and those that follow it."""
    chain = [logits]
    while torch.Tag.pointwise in getattr(chain[0].target, "tags", ()):
        if len(chain[0].all_input_nodes) != 1:
            break
        chain.insert(0, chain[0].all_input_nodes[0])
    return chain
