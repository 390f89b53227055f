"""A step of flexible length. The new tokens end where the mask does, so shapes give positions."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from pippin.capture.program import State, Update
from pippin.capture.trace.fakes import new_size
from pippin.capture.trace.internals import ValueRanges
from pippin.graph.ops.attention import attention_bias
from pippin.graph.ops.cache import ring_positions, ring_sources
from pippin.graph.ops.recurrence import from_start, with_history
from pippin.graph.ops.tokenwise import last_tokens, take
from pippin.layouts.caches import Allocation, Cache, Place, by_shape
from pippin.layouts.edges import head_calls
from pippin.layouts.step import Step
from pippin.package.language_model import CAUSAL_MASK, INPUT_IDS

aten = torch.ops.aten


class FlexibleStep(Step):
    def locate(self) -> None:
        is_causal = self.layout.mask == "causal_rows"
        rows, end = self._new_size("rows"), self._new_size("end")
        # swift-transformers sends zeros, one more than the text has tokens.
        example = self.example(1, 1, rows, end if is_causal else end + 1, dtype=torch.float16)
        mask = self.declare(CAUSAL_MASK, example, self.layout.mask)
        self._end = self.call(aten.sym_size.int, mask, 3, example=example.shape[3])
        if not is_causal:
            self._end = self._size(operator.sub, self._end, 1)
        length = self.call(
            aten.sym_size.int, self.capture.inputs[INPUT_IDS], 1, example=self.tokens
        )
        self._start = self._size(operator.sub, self._end, length)
        example = self.example(self.tokens, dtype=torch.long)
        self.positions = self.call(aten.arange.start, self._start, self._end, example=example)
        self._joined: dict[Place, fx.Node] = {}
        self._hidden: fx.Node | None
        self._hidden, self._head = head_calls(self.decoder) if is_causal else (None, [])
        if is_causal:
            given = self.call(aten.sym_size.int, mask, 2, example=rows)
            self._scored = self._size(torch.sym_min, given, length)
            self.causal = self._whole_mask(mask, self._size(operator.sub, given, length), given)

    def copy(self, node: fx.Node) -> fx.Node:
        """The head gets only the tokens for which the mask has rows."""
        copy = super().copy(node)
        if node is self._hidden or node in self._head:
            like = node.meta["val"]
            example = self.example(1, self._scored.meta["val"], like.shape[2], dtype=like.dtype)
            if node is self._hidden:
                self.copies[node] = self.call(last_tokens, copy, self._scored, example=example)
            else:
                copy.meta["val"] = example
        return self.copies[node]

    def allocate(self, attentions: Sequence[fx.Node]) -> Allocation:
        return by_shape(attentions, self.decoder.context)

    def key_positions(self, cache: Cache) -> fx.Node:
        rows = self._rows(cache)
        if not cache.window:
            return rows
        held = self.call(ring_positions, rows, self._start, cache.rows, example=rows.meta["val"])
        example = self.example(held.meta["val"].shape[0] + self.tokens, dtype=torch.long)
        return self.call(aten.cat.default, [held, self.positions], example=example)

    def store(self, cache: Cache, place: Place, x: fx.Node) -> None:
        """The new tokens may be more than a ring holds, so attention takes them beside its rows."""
        if not cache.window:
            return self.write(place, x, self._start)
        held, rows = self.read(cache, place, x, self._used(cache)), self._rows(cache)
        _, heads, used, width = held.meta["val"].shape
        example = self.example(1, heads, used + self.tokens, width)
        joined = self._joined[place] = self.call(aten.cat.default, [held, x], 2, example=example)
        arguments = rows, self._start, self._end, cache.rows
        sources = self.call(ring_sources, *arguments, example=rows.meta["val"])
        return self.write(place, self.call(take, joined, 2, sources, example=held.meta["val"]), 0)

    def recall(self, cache: Cache, place: Place, x: fx.Node) -> fx.Node:
        return self._joined[place] if cache.window else self.read(cache, place, x, self._end)

    def recur(self, call: fx.Node, name: str) -> fx.Node:
        example = call.meta["val"][1]
        before = self.placeholder(name, example)
        start = self.call(from_start, before, self._start, example=example)
        copy, after = self.with_state(call, start)
        update = Update.IN_PARTS if call.target is with_history else Update.ACCUMULATED
        zero = torch.zeros((), dtype=example.dtype)
        self.capture.states.append(State(name, before, after, zero, update))
        return copy

    def _whole_mask(self, mask: fx.Node, start: fx.Node, stop: fx.Node) -> fx.Node:
        """A token that has no row takes the first, and no token sees a later one."""
        like, end = self.positions.meta["val"], self._end.meta["val"]
        rows = self.call(aten.arange.start, start, stop, example=like)
        rows = self.call(aten.clamp.default, rows, 0, example=like)
        example = self.example(1, 1, self.tokens, end)
        keys = self._rows(Cache(self.decoder.context, None))
        causal = self.call(attention_bias, self.positions, keys, None, None, None, example=example)
        given = self.call(take, mask, 2, rows, example=example)
        return self.call(aten.minimum.default, given, causal, example=example)

    def _new_size(self, name: str) -> Any:
        context = self.decoder.context
        size = new_size(self.tokens.node.shape_env, f"{name}{id(self)}", 1, context, context)
        self.capture.ranges[size.node.expr] = ValueRanges(1, context)
        self.capture.stretched[size.node.expr] = 1
        return size

    def _size(self, op: Any, *args: Any) -> fx.Node:
        return self.call(op, *args, example=op(*fx.map_arg(args, lambda node: node.meta["val"])))

    def _used(self, cache: Cache) -> fx.Node:
        """How many of a cache's rows the text reaches."""
        return self._size(torch.sym_min, self._end, cache.rows) if cache.window else self._end

    def _rows(self, cache: Cache) -> fx.Node:
        used = self._used(cache)
        example = self.example(used.meta["val"], dtype=torch.long)
        return self.call(aten.arange.default, used, example=example)
