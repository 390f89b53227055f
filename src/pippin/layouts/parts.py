"""Cuts a model between layers into parts within the Neural Engine's limits of size and depth."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import fx

from pippin.errors import PippinError
from pippin.graph.decoder import Decoder
from pippin.graph.ops.attention import cached_attention
from pippin.graph.ops.recurrence import SCANS
from pippin.layouts.edges import embedding_calls, head_calls, head_layer
from pippin.package.language_model import EMBEDDINGS, INPUT_IDS, LOGITS, Stage

_MOST_BYTES = 0.95e9
_MOST_LAYERS = 32


class Piece(NamedTuple):
    """The calls of one function, and the tensors that it takes and gives."""

    stage: Stage
    nodes: dict[fx.Node, None]
    inputs: dict[str, fx.Node]
    outputs: dict[str, fx.Node]


Part = list[Piece]
"""What one package holds, in the order that it runs."""


def whole(decoder: Decoder) -> list[Part]:
    return _connect(decoder, [{"layers": _calls(decoder)}])


def cut(decoder: Decoder, count: int | None, weight_bits: float) -> list[Part]:
    """`count` parts of about equal size, or else as few as the limits allow.

    The embedding and the head are pieces of their own.
    """
    nodes = _calls(decoder)
    cuts = [0, *_between_layers(decoder, nodes), len(nodes)]
    segments = [nodes[start:stop] for start, stop in itertools.pairwise(cuts)]
    if count is not None and not 1 <= count <= len(segments):
        raise PippinError(f"This model can be cut into 1 to {len(segments)} parts, not {count}.")

    def load(group: Iterable[list[fx.Node]]) -> float:
        """The share of a package's limits that these segments take."""
        held = list(itertools.chain(*group))
        layers = sum(node.target in (cached_attention, *SCANS) for node in held)
        return max(_weights(decoder, held) * weight_bits / 8 / _MOST_BYTES, layers / _MOST_LAYERS)

    sizes = [_weights(decoder, segment) for segment in segments]
    for tried in [count] if count else range(1, len(segments) + 1):
        groups = [segments[start:stop] for start, stop in _even_runs(sizes, tried)]
        if all(len(group) == 1 or load(group) <= 1 for group in groups):
            break
    return _connect(decoder, [_by_stage(decoder, [*itertools.chain(*group)]) for group in groups])


def _calls(decoder: Decoder) -> list[fx.Node]:
    return list(decoder.from_tokens())[len(decoder.capture.inputs) :]


def _by_stage(decoder: Decoder, nodes: list[fx.Node]) -> dict[Stage, list[fx.Node]]:
    embed, (_, head) = embedding_calls(decoder, nodes), head_calls(decoder)
    head = head if set(head) <= set(nodes) else []
    layers = [node for node in nodes if node not in embed and node not in head]
    stages: dict[Stage, list[fx.Node]] = {"embed": embed, "layers": layers, "head": head}
    return {stage: calls for stage, calls in stages.items() if calls}


def _between_layers(decoder: Decoder, nodes: list[fx.Node]) -> list[int]:
    """Before each layer and before the head, the last place where the fewest tensors cross."""
    place = {node: index for index, node in enumerate(nodes)}
    change = np.zeros(len(nodes) + 1, int)
    for node, index in place.items():
        # Several results of one call cannot cross as one feature.
        cost = 1 if isinstance(node.meta["val"], torch.Tensor) else len(nodes)
        change[index + 1] += cost
        change[max(place.get(user, len(nodes) - 1) for user in node.users) + 1] -= cost
    crossing = change.cumsum()
    layers = [place[call] for call in decoder.stateful_calls()]
    head = min(place[head_layer(output, place)] for output in decoder.outputs)
    anchors = [0, *layers, max(head, layers[-1])]
    cuts = [
        stop - int(crossing[start + 1 : stop + 1][::-1].argmin())
        for start, stop in itertools.pairwise(anchors)
        if stop > start and crossing[start + 1 : stop + 1].min() < len(nodes)
    ]
    # Between a layer's convolution and its scan, more cross than on either side of the layer.
    while inner := [
        b
        for a, b, c in zip(cuts, cuts[1:], cuts[2:], strict=False)
        if crossing[b] > max(crossing[a], crossing[c])
    ]:
        cuts = [each for each in cuts if each not in inner]
    return cuts


def _weights(decoder: Decoder, nodes: list[fx.Node]) -> int:
    """How many weights these calls read, directly or through calls on constants."""
    inside, found = set(nodes), {}
    waiting = [source for node in nodes for source in node.all_input_nodes if source not in inside]
    while waiting:
        node = waiting.pop()
        if weight := decoder.capture.weights.get(node):
            found[weight.tensor.data_ptr()] = weight.tensor.numel()
        elif all(isinstance(size, int) for size in getattr(node.meta.get("val"), "shape", [None])):
            waiting += node.all_input_nodes
    return sum(found.values())


def _even_runs(sizes: list[int], count: int) -> list[tuple[int, int]]:
    """Cuts a list into `count` runs, none empty, whose greatest sum is about the least."""
    totals = np.cumsum([0, *sizes])
    cuts = [0]
    for remaining in range(count, 1, -1):
        start = cuts[-1]
        goal = totals[start] + (totals[-1] - totals[start]) / remaining
        nearest = int(np.abs(totals - goal).argmin())
        cuts.append(min(max(nearest, start + 1), len(sizes) - remaining + 1))
    return list(itertools.pairwise([*cuts, len(sizes)]))


def _connect(decoder: Decoder, groups: list[dict[Stage, list[fx.Node]]]) -> list[Part]:
    """Names the tensors that cross. A piece takes the decoder's inputs, or earlier outputs."""
    names = {node: name for name, node in decoder.capture.inputs.items()} | {decoder.ids: INPUT_IDS}
    parts: list[Part] = []
    for number, stages in enumerate(groups, 1):
        parts.append([])
        for stage, calls in stages.items():
            nodes = dict.fromkeys(calls)
            sources = (source for node in nodes for source in node.all_input_nodes)
            inputs = {names[source]: source for source in sources if source in names}
            if number == len(groups) and len(parts[-1]) == len(stages) - 1:
                suffixes = range(len(decoder.outputs)) if len(decoder.outputs) > 1 else [""]
                outputs = {
                    f"{LOGITS}{n}": node for n, node in zip(suffixes, decoder.outputs, strict=True)
                }
            else:
                embeddings = f"{EMBEDDINGS}{number if number > 1 else ''}"
                stem = embeddings if stage == "embed" else f"hidden{number}"
                leaving = [node for node in nodes if any(user not in nodes for user in node.users)]
                outputs = {f"{stem}{f'_{n}' if n else ''}": node for n, node in enumerate(leaving)}
            names |= {node: name for name, node in outputs.items()}
            parts[-1].append(Piece(stage, nodes, inputs, outputs))
    return parts
