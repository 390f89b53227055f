"""Splits a layer that is too wide for the Neural Engine, such as a head over a vocabulary."""

import math
from typing import Any

import torch
from torch import fx

from pippin.graph.editor import Editor
from pippin.graph.ops.tokenwise import embed_in_pieces

aten = torch.ops.aten

WIDEST_AXIS = 16384
# Whole groups for compression, and whole 64-byte rows for the Neural Engine.
_ALIGNMENT = 64


def split_wide_layers(editor: Editor) -> None:
    """Each becomes the `cat` of several. A table that is tied to one is looked up in its pieces."""
    weights = editor.capture.weights
    for layer in editor.calls_of(aten.linear.default):
        parameters: list[Any] = [each for each in layer.args[1:] if each is not None]
        if layer.kwargs or not all(each in weights for each in parameters):
            continue
        table = weights[parameters[0]].tensor
        if table.ndim != 2 or len(table) <= WIDEST_AXIS:
            continue
        count = math.ceil(len(table) / WIDEST_AXIS)
        size = math.ceil(len(table) / count / _ALIGNMENT) * _ALIGNMENT
        split = [
            [
                editor.constant(piece, weights[each].name)
                for piece in weights[each].tensor.split(size)
            ]
            for each in parameters
        ]
        results = [
            editor.call(layer, layer.target, layer.args[0], *own, example=_narrowed(layer, own[0]))
            for own in zip(*split, strict=True)
        ]
        layer.target, layer.args = aten.cat.default, (results, -1)
        for lookup in editor.calls_of(aten.embedding.default):
            if (held := weights.get(lookup.all_input_nodes[0])) and held.tensor.is_set_to(table):
                lookup.target, lookup.args = embed_in_pieces, (lookup.args[1], split[0])


def _narrowed(layer: fx.Node, weight: fx.Node) -> Any:
    return layer.meta["val"][..., : len(weight.meta["val"])]
