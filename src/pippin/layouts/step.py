"""The graph of one function: part of a decoder, on a stretch of a text, with its state."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from pippin.capture.program import State
from pippin.graph.decoder import BIDIRECTIONAL, Decoder, shape_of
from pippin.graph.ops.attention import (
    MEMORY_AXES,
    attend,
    attention_bias,
    cached_attention,
    relative_bias,
)
from pippin.graph.ops.cache import read_cache, write_cache
from pippin.graph.ops.recurrence import RECURRENT
from pippin.graph.ops.tokenwise import at_positions, embed_in_pieces, take
from pippin.layouts.caches import SLACK, Allocation, Cache, Pair, Place, pair_of
from pippin.layouts.copying import Copier
from pippin.layouts.layout import Layout
from pippin.layouts.parts import Piece
from pippin.package.language_model import INPUT_IDS, LAST_SEEN, InputRole, StateInfo


class Step(Copier, ABC):
    """Copies a piece's calls into a new graph, and gives each stateful call its state."""

    positions: fx.Node
    causal: fx.Node | None = None
    """The causal mask over the keys, if the caller gives it."""
    count: fx.Node | None = None
    """How many of the tokens are not padding, if some may be."""

    def __init__(
        self,
        decoder: Decoder,
        piece: Piece,
        layout: Layout,
        lengths: range,
        reach: int | None = None,
    ) -> None:
        """`reach` limits attention to that many positions from the start."""
        super().__init__(decoder, lengths)
        self.piece, self.layout, self.reach = piece, layout, reach
        self.roles: dict[str, InputRole] = {}
        self.states: dict[str, StateInfo] = {}
        self._caches: dict[str, fx.Node] = {}
        self._stored: set[Pair] = set()
        self._build()

    @abstractmethod
    def locate(self) -> None:
        """Declares the inputs that say where the tokens are, and sets `positions`."""

    @abstractmethod
    def allocate(self, attentions: Sequence[fx.Node]) -> Allocation: ...

    @abstractmethod
    def key_positions(self, cache: Cache) -> fx.Node:
        """The position of each of the keys that `recall` gives."""

    @abstractmethod
    def store(self, cache: Cache, place: Place, x: fx.Node) -> None: ...

    @abstractmethod
    def recall(self, cache: Cache, place: Place, x: fx.Node) -> fx.Node:
        """The keys or values to attend to, once `x` is stored."""

    @abstractmethod
    def recur(self, call: fx.Node, name: str) -> fx.Node:
        """Declares a recurrent call's state, and makes the call with `with_state`."""

    def declare(self, name: str, example: Any, role: InputRole | None = None) -> fx.Node:
        self.roles |= {name: role} if role else {}
        return self.capture.inputs.setdefault(name, self.placeholder(name, example))

    def write(self, place: Place, x: fx.Node, row: Any) -> None:
        before = self._caches[place.state]
        arguments = before, x, place.slot, place.offset, row
        self._caches[place.state] = self.call(write_cache, *arguments, example=before.meta["val"])

    def read(self, cache: Cache, place: Place, like: fx.Node, rows: Any) -> fx.Node:
        _, heads, _, width = shape_of(like)
        arguments = self._caches[place.state], place.slot, place.offset, [heads, cache.rows, width]
        size = rows.meta["val"] if isinstance(rows, fx.Node) else rows
        return self.call(read_cache, *arguments, rows, example=self.example(1, heads, size, width))

    def with_state(self, call: fx.Node, state: fx.Node) -> tuple[fx.Node, fx.Node]:
        """A recurrent call that starts from `state`, and the state after it."""
        copy = self.copy(call)
        copy.args = *copy.args[:-2], state, self.count
        return copy, self.call(operator.getitem, copy, 1, example=state.meta["val"])

    def _build(self) -> None:
        for name, node in self.piece.inputs.items():
            role = "token_ids" if name == INPUT_IDS else self.decoder.roles.get(name)
            self.copies[node] = self.declare(name, node.meta["val"], role)
        if self.piece.stage == "layers":
            self.locate()
            self.copies[self.decoder.positions] = self.positions
        attentions = [node for node in self.piece.nodes if node.target is cached_attention]
        self._allocation = self.allocate(attentions)
        for name, shape in self._allocation.shapes.items():
            self._caches[name] = self.placeholder(name, self.example(*shape))
        before = dict(self._caches)

        # Lookups run on the CPU, so they all come before the Neural Engine takes over.
        for node in attentions:
            self._bias(node)
        needed = self.to_copy(list(self.piece.outputs.values()))
        self._copy_all([node for node in needed if node.target in (at_positions, embed_in_pieces)])
        self._copy_all(needed)

        self.capture.outputs |= {name: self.copies[x] for name, x in self.piece.outputs.items()}
        for name, after in self._caches.items():
            self.capture.states.append(State(name, before[name], after, torch.zeros(())))
            window = self._allocation.window(name)
            self.states[name] = StateInfo(kind="positional", window=window, slack=window and SLACK)
        self.graph.output((*self.capture.outputs.values(), *(s.after for s in self.capture.states)))

    def _copy_all(self, wanted: list[fx.Node]) -> None:
        stateful = {node: number for number, node in enumerate(self.decoder.stateful_calls())}
        for node in self.to_copy(wanted):
            self.origin = node.meta
            if node.target is cached_attention:
                self.copies[node] = self._attend(node)
            elif node.target in RECURRENT:
                self.copies[node] = self.recur(node, f"recurrentState{stateful[node]}")
            else:
                self.copy(node)

    def _attend(self, call: fx.Node) -> fx.Node:
        pair: Pair = pair_of(call)
        cache = self._allocation.caches[pair]
        held = list(zip(cache.places, map(self.copies.__getitem__, pair), strict=True))
        # Reads follow both writes, so that no view of a state outlives a change to it.
        if pair not in self._stored:
            self._stored.add(pair)
            for each in held:
                self.store(cache, *each)
        key, value = (self.recall(cache, *each) for each in held)
        given: Any = fx.map_arg(call.args, self.copies.__getitem__)
        query, _, _, _, scale, softcap, sinks, relative, *memory = given
        bias = self._bias(call)
        if relative:
            example = self.example(*query.meta["val"].shape[:3], key.meta["val"].shape[2])
            arguments = *relative, self.positions, self.key_positions(cache), bias
            bias = self.call(relative_bias, *arguments, example=example)
        if any(memory):
            key, value, bias = map(self._joined_to, (key, value, bias), *memory, MEMORY_AXES)
        arguments = query, key, value, bias, scale, softcap, sinks
        return self.call(attend, *arguments, example=call.meta["val"], **call.kwargs)

    def _joined_to(self, own: fx.Node, other: fx.Node, axis: int) -> fx.Node:
        shape = list(own.meta["val"].shape)
        shape[axis] += other.meta["val"].shape[axis]
        return self.call(
            torch.ops.aten.cat.default, [own, other], axis, example=self.example(*shape)
        )

    def _up_to_last_seen(self, cache: Cache) -> fx.Node:
        if LAST_SEEN not in self.roles:
            self.declare(LAST_SEEN, self.example(self.tokens, dtype=torch.int32), "last_seen")
        last, keys = self.capture.inputs[LAST_SEEN], self.key_positions(cache)
        example = self.example(1, 1, self.tokens, keys.meta["val"].shape[0])
        return self.call(attention_bias, last, keys, None, None, None, example=example)

    def _bias(self, call: fx.Node) -> fx.Node:
        cache = self._allocation.caches[pair_of(call)]
        mask: Any = call.args[3]
        causal = None if cache.window else self.causal
        if call.meta.get(BIDIRECTIONAL):
            causal = self._up_to_last_seen(cache)
        first = None
        if mask.first.any():
            table = self.constant(mask.first)
            first = self.call(take, table, 0, self.positions, example=self.positions.meta["val"])
        by_head = [mask.slopes, mask.by_distance]
        slopes, by_distance = (None if x is None else self.constant(x) for x in by_head)
        if causal and not (first or slopes or by_distance):
            return causal
        keys = self.key_positions(cache)
        heads = max((len(x) for x in by_head if x is not None), default=1)
        example = self.example(1, heads, self.tokens, keys.meta["val"].shape[0])
        arguments = self.positions, keys, first, slopes, causal, by_distance
        return self.call(attention_bias, *arguments, example=example)
