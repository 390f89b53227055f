"""The graph of one function: part of a decoder, on a stretch of a text, with its state."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import needed_by
from pippin.capture.program import Capture, State, size_at
from pippin.capture.trace.internals import ValueRanges
from pippin.graph.decoder import Decoder, shape_of
from pippin.graph.ops.attention import attend, attention_bias, cached_attention, relative_bias
from pippin.graph.ops.cache import read_cache, write_cache
from pippin.graph.ops.recurrence import RECURRENT
from pippin.graph.ops.tokenwise import at_positions, embed_in_pieces, take
from pippin.layouts.caches import SLACK, Allocation, Cache, Pair, Place, pair_of
from pippin.layouts.layout import Layout
from pippin.layouts.parts import Part
from pippin.package.language_model import INPUT_IDS, InputRole, StateInfo


class Step(ABC):
    """Copies a part's calls into a new graph, and gives each stateful call its state."""

    positions: fx.Node
    causal: fx.Node | None = None
    """The causal mask over the whole cache, if the caller gives it."""
    count: fx.Node | None = None
    """How many of the tokens are not padding, if some may be."""

    def __init__(self, decoder: Decoder, part: Part, layout: Layout, lengths: range) -> None:
        """`lengths` are the numbers of tokens that the function takes."""
        self.decoder, self.part, self.layout, self.lengths = decoder, part, layout, lengths
        self.sizes = {decoder.length: lengths[0]} if len(lengths) == 1 else {}
        """What `lower` is to fix."""
        self.roles: dict[str, InputRole] = {}
        self.states: dict[str, StateInfo] = {}
        self.capture: Capture = replace(
            decoder.capture,
            module=fx.GraphModule(torch.nn.Module(), fx.Graph()),
            inputs={},
            outputs={},
            weights={},
            states=[],
            ranges=decoder.capture.ranges | {decoder.length: ValueRanges(1, lengths[-1])},
            stretched={decoder.length: 1},
            conditions=[],
            assertions=[],
        )
        for name, child in decoder.capture.module.named_children():
            self.capture.module.add_module(name, child)
        self.graph = self.capture.graph
        self.tokens = decoder.ids.meta["val"].shape[1]
        self._origin: dict[str, Any] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        self._made: dict[Any, Any] = {}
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

    def example(self, *shape: Any, dtype: torch.dtype = torch.float32) -> Any:
        return self.decoder.ids.meta["val"].new_empty(shape, dtype=dtype)

    def call(self, target: Any, *args: Any, example: Any, **kwargs: Any) -> fx.Node:
        """A call with the origin of the node being copied. Equal calls are made once."""
        key = target, repr(args)
        if key not in self._made:
            node = self._made[key] = self.graph.call_function(target, args, kwargs)
            node.meta = self._origin | {"val": example}
        return self._made[key]

    def placeholder(self, name: str, example: Any) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = example
        return node

    def declare(self, name: str, example: Any, role: InputRole | None = None) -> fx.Node:
        self.roles |= {name: role} if role else {}
        return self.capture.inputs.setdefault(name, self.placeholder(name, example))

    def constant(self, tensor: torch.Tensor) -> fx.Node:
        if tensor not in self._made:
            self._made[tensor] = self._copy(self.decoder.constant(tensor))
        return self._made[tensor]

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
        copy = self._copy(call)
        copy.args = *copy.args[:-2], state, self.count
        return copy, self.call(operator.getitem, copy, 1, example=state.meta["val"])

    def _build(self) -> None:
        for name, node in self.part.inputs.items():
            role: InputRole | None = "token_ids" if name == INPUT_IDS else None
            self._copies[node] = self.declare(name, node.meta["val"], role)
        self.locate()
        self._copies[self.decoder.positions] = self.positions
        attentions = [node for node in self.part.nodes if node.target is cached_attention]
        self._allocation = self.allocate(attentions)
        for name, shape in self._allocation.shapes.items():
            self._caches[name] = self.placeholder(name, self.example(*shape))
        before = dict(self._caches)

        # Lookups run on the CPU, so they all come before the Neural Engine takes over.
        for node in attentions:
            self._bias(node)
        needed = self._needed(list(self.part.outputs.values()))
        self._copy_all([node for node in needed if node.target in (at_positions, embed_in_pieces)])
        self._copy_all(needed)

        self.capture.outputs |= {name: self._copies[x] for name, x in self.part.outputs.items()}
        for name, after in self._caches.items():
            self.capture.states.append(State(name, before[name], after, torch.zeros(())))
            held = (
                c for c in self._allocation.caches.values() if name in [p.state for p in c.places]
            )
            window = min((cache.window for cache in held if cache.window), default=None)
            self.states[name] = StateInfo(kind="positional", window=window, slack=window and SLACK)
        self.graph.output((*self.capture.outputs.values(), *(s.after for s in self.capture.states)))

    def _needed(self, wanted: list[fx.Node]) -> list[fx.Node]:
        return needed_by(
            wanted, {*self._copies, *filter(self._is_settled, self.decoder.graph.nodes)}
        )

    def _is_settled(self, node: fx.Node) -> bool:
        """Whether it is a size that is known without its tensor, which another part may hold."""
        size = node.meta.get("val")
        return isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= self.sizes.keys()

    def _copy_all(self, wanted: list[fx.Node]) -> None:
        stateful = {node: number for number, node in enumerate(self.decoder.stateful_calls())}
        for node in self._needed(wanted):
            if node in self._copies:
                continue
            self._origin = node.meta
            if node.target is cached_attention:
                self._copies[node] = self._attend(node)
            elif node.target in RECURRENT:
                self._copies[node] = self.recur(node, f"recurrentState{stateful[node]}")
            else:
                self._copy(node)

    def _copy(self, node: fx.Node) -> fx.Node:
        if self._is_settled(node):
            copy = self.graph.call_function(int, (size_at(node.meta["val"], self.sizes),))
            copy.meta = node.meta
        else:
            copy = self.graph.node_copy(node, self._copies.__getitem__)
        if node in self.decoder.capture.weights:
            self.capture.weights[copy] = self.decoder.capture.weights[node]
        self._copies[node] = copy
        return copy

    def _attend(self, call: fx.Node) -> fx.Node:
        pair: Pair = pair_of(call)
        cache = self._allocation.caches[pair]
        held = list(zip(cache.places, map(self._copies.__getitem__, pair), strict=True))
        # Reads follow both writes, so that no view of a state outlives a change to it.
        if pair not in self._stored:
            self._stored.add(pair)
            for each in held:
                self.store(cache, *each)
        key, value = (self.recall(cache, *each) for each in held)
        given: Any = fx.map_arg(call.args, self._copies.__getitem__)
        query, *_, scale, softcap, sinks, relative = given
        bias = self._bias(call)
        if relative:
            example = self.example(*query.meta["val"].shape[:3], key.meta["val"].shape[2])
            arguments = *relative, self.positions, self.key_positions(cache), bias
            bias = self.call(relative_bias, *arguments, example=example)
        arguments = query, key, value, bias, scale, softcap, sinks
        return self.call(attend, *arguments, example=call.meta["val"], **call.kwargs)

    def _bias(self, call: fx.Node) -> fx.Node:
        cache = self._allocation.caches[pair_of(call)]
        mask: Any = call.args[3]
        causal = None if cache.window else self.causal
        first = slopes = None
        if mask.first.any():
            table = self.constant(mask.first)
            first = self.call(take, table, 0, self.positions, example=self.positions.meta["val"])
        if mask.slopes is not None:
            slopes = self.constant(mask.slopes)
        if causal and not first and not slopes:
            return causal
        keys = self.key_positions(cache)
        heads = len(mask.slopes) if slopes else 1
        example = self.example(1, heads, self.tokens, keys.meta["val"].shape[0])
        return self.call(
            attention_bias, self.positions, keys, first, slopes, causal, example=example
        )
