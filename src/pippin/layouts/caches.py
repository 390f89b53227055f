"""How much room each layer's keys and values need, and where in Core ML's state they go."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from pippin.graph.decoder import BIDIRECTIONAL, shape_of
from pippin.graph.passes.wide_layers import WIDEST_AXIS
from pippin.layouts.layout import BLOCK

SLACK = BLOCK
"""The rows that a ring buffer has beyond its window: room for padding, and to rewind a little."""
# A state whose last axis is not a multiple of this fails to load (apple/coremltools#2631).
_STATE_WIDTH = 32
# A shorter cache is little beside the weights, and each rung takes time to convert and to load.
_FIRST_RUNG = 512

Pair = tuple[Any, ...]
"""The nodes of a layer's keys and values. Layers that share them share their cache."""


class Place(NamedTuple):
    state: str
    slot: int
    offset: int


class Cache(NamedTuple):
    rows: int
    window: int | None
    """Set for a ring buffer."""
    places: tuple[Place, ...] = ()
    """Of the keys, and of the values."""


class Allocation(NamedTuple):
    caches: dict[Pair, Cache]
    shapes: dict[str, tuple[int, ...]]
    """Of the states, by name."""

    def window(self, state: str) -> int | None:
        """The shortest window among a state's ring buffers, if it has any."""
        rings = ((c.window, place.state) for c in self.caches.values() for place in c.places)
        return min((window for window, name in rings if window and name == state), default=None)


def pair_of(attention: fx.Node) -> Pair:
    return attention.args[1:3]


def by_shape(attentions: Sequence[fx.Node], context: int) -> Allocation:
    """Layers whose caches have one shape share two states. The longest come first."""
    sized = _sized(attentions, context, 0)
    groups: dict[Any, list[Pair]] = defaultdict(list)
    for pair in sorted(sized, key=lambda pair: -sized[pair].rows):
        groups[sized[pair].rows, *(shape_of(x)[1::2] for x in pair)].append(pair)
    shapes: dict[str, tuple[int, ...]] = {}
    for number, ((rows, *sizes), pairs) in enumerate(groups.items(), 1):
        names = [f"{kind}Cache{number if number > 1 else ''}" for kind in ("key", "value")]
        for name, (heads, width) in zip(names, sizes, strict=True):
            shapes[name] = len(pairs), 1, heads, rows, width
        for slot, pair in enumerate(pairs):
            sized[pair] = sized[pair]._replace(places=tuple(Place(n, slot, 0) for n in names))
    return Allocation(sized, shapes)


def in_one_state(attentions: Sequence[fx.Node], context: int) -> Allocation:
    """The Neural Engine is known to work with one state. Short caches share a slot of it.

    A ring has a margin on each side, which takes the part of a block that overruns it.
    """
    sized = _sized(attentions, context, BLOCK)
    if not sized:
        return Allocation({}, {})
    margins = {pair: BLOCK if cache.window else 0 for pair, cache in sized.items()}
    lengths = [cache.rows + 2 * margins[pair] for pair, cache in sized.items()]
    heights = range(max(lengths), max(*lengths, WIDEST_AXIS) + 1, max(lengths))
    rows = min(heights, key=lambda rows: rows * (max(_first_fit(lengths, rows))[0] + 1))
    spots = _first_fit(lengths, rows)
    for pair, (slot, offset) in zip(sized, spots, strict=True):
        places = (Place("kvCache", 2 * slot + half, offset + margins[pair]) for half in (0, 1))
        sized[pair] = sized[pair]._replace(places=tuple(places))
    heads, width = (max(shape_of(x)[axis] for pair in sized for x in pair) for axis in (1, 3))
    width = math.ceil(width / _STATE_WIDTH) * _STATE_WIDTH
    return Allocation(sized, {"kvCache": (2 * max(spots)[0] + 2, heads, rows, width)})


def ladder(attentions: Sequence[fx.Node], context: int) -> list[int]:
    """The shorter contexts that are worth a function. A ring is read whole at any of them."""
    if all(cache.window for cache in _sized(attentions, context, BLOCK).values()):
        return []
    rungs = (_FIRST_RUNG << doublings for doublings in range(context.bit_length()))
    return [rung for rung in rungs if rung * 1.5 <= context]


def _sized(attentions: Sequence[fx.Node], context: int, margin: int) -> dict[Pair, Cache]:
    """A ring buffer wherever that is smaller than the context, unless a call may outgrow it."""
    if any(BIDIRECTIONAL in call.meta for call in attentions):
        return {pair_of(call): Cache(context, None) for call in attentions}
    windows: dict[Pair, int] = defaultdict(int)
    for call in attentions:
        windows[pair_of(call)] = max(windows[pair_of(call)], call.args[3].window)  # type: ignore[union-attr]
    return {
        pair: Cache(window + SLACK, window)
        if window + SLACK + 2 * margin < context
        else Cache(context, None)
        for pair, window in windows.items()
    }


def _first_fit(lengths: list[int], rows: int) -> list[tuple[int, int]]:
    """The slot and the first row of each length."""
    used, spots = [0] * len(lengths), []
    for length in lengths:
        slot = next(slot for slot, taken in enumerate(used) if taken + length <= rows)
        spots.append((slot, used[slot]))
        used[slot] += length
    return spots
