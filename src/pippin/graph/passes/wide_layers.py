"""Splits a layer that is too wide for the Neural Engine, such as a head over a vocabulary."""

import math
from typing import Any

import torch
from torch import fx

from pippin.graph.editor import Editor
from pippin.graph.ops.tokenwise import embed_in_pieces
from pippin.package.bandwidth import is_slow_to_stream

aten = torch.ops.aten

WIDEST_AXIS = 16384
# Whole groups for compression, and whole 64-byte rows for the Neural Engine.
_ALIGNMENT = 64
# A package may be compressed later, to any of these.
_WEIGHT_BITS = (16, 8, 6, 4)


def split_wide_layers(editor: Editor, *, for_bandwidth: bool = False) -> None:
    """Each becomes the `cat` of several. A table that is tied to one is looked up in its pieces.

    `for_bandwidth` also splits the layers whose weights have a size that is slow to read.
    """
    weights = editor.capture.weights
    for layer in editor.calls_of(aten.linear.default):
        parameters: list[Any] = [each for each in layer.args[1:] if each is not None]
        if layer.kwargs or not all(each in weights for each in parameters):
            continue
        table = weights[parameters[0]].tensor
        if table.ndim != 2 or (size := _piece_rows(table.shape, for_bandwidth)) >= len(table):
            continue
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


def _piece_rows(shape: torch.Size, for_bandwidth: bool) -> int:
    """The rows in each of the fewest pieces that will do. The last may have fewer."""
    rows, columns = shape
    fewest = math.ceil(rows / WIDEST_AXIS) or 1
    counts = range(fewest, 2 * fewest + 8)
    sizes = [math.ceil(rows / count / _ALIGNMENT) * _ALIGNMENT for count in counts]

    def is_fast(size: int) -> bool:
        pieces = min(size, rows), rows % size
        return not any(is_slow_to_stream(n, columns, bits) for n in pieces for bits in _WEIGHT_BITS)

    return next(filter(is_fast, sizes), sizes[0]) if for_bandwidth else sizes[0]


def _narrowed(layer: fx.Node, weight: fx.Node) -> Any:
    return layer.meta["val"][..., : len(weight.meta["val"])]
