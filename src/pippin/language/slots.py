"""How much room the cache needs, and where each layer's tensors go in it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from torch import fx

from pippin.language.attention import ATTENTION
from pippin.language.graph import shape_of


class Slots(NamedTuple):
    """The cache's room: each slot holds a tensor of up to (1, heads, context + margin, width)."""

    by_tensors: dict[tuple[Any, ...], int]
    """A call's first slot. Layers that share keys and values share their slots."""
    total: int
    heads: int
    width: int
    margin: int
    """The zeros that a convolution reads before the first token."""

    @classmethod
    def for_calls(cls, calls: Sequence[fx.Node]) -> "Slots":
        attentions = [call for call in calls if call.target is ATTENTION]
        stored = [shape_of(tensor) for call in attentions for tensor in _stored(call)]
        heads = max((shape[1] for shape in stored), default=1)
        width = max((shape[3] for shape in stored), default=shape_of(calls[0])[1] if calls else 1)
        first: dict[tuple[Any, ...], int] = {}
        total = 0
        for call in calls:
            if _stored(call) not in first:
                first[_stored(call)] = total
                channels = shape_of(call)[1]
                rows = channels // math.gcd(channels, width)
                total += 2 if call.target is ATTENTION else math.ceil(rows / heads)
        reaches = (cast(int, call.args[1]) for call in calls if call.target is not ATTENTION)
        return cls(first, total, heads, width, max(reaches, default=0))

    def first(self, call: fx.Node) -> int:
        return self.by_tensors[_stored(call)]


def _stored(call: fx.Node) -> tuple[Any, ...]:
    return call.args[1:3] if call.target is ATTENTION else call.args[:1]
