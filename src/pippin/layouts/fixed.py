"""A step of fixed shapes. An input gives the position, and attention covers a fixed stretch."""

from collections.abc import Sequence

import torch
from torch import fx

from pippin.graph.ops.cache import ring_positions, ring_row
from pippin.graph.ops.recurrence import RECURRENT
from pippin.layouts.caches import Allocation, Cache, Place, in_one_state
from pippin.layouts.step import Step
from pippin.package.language_model import CAUSAL_MASK, POSITION, TOKEN_COUNT, StateInfo

aten = torch.ops.aten


class FixedStep(Step):
    def locate(self) -> None:
        (self._length,) = self.sizes.values()
        number = self.example(1, dtype=torch.int32)
        self._position = self.declare(POSITION, number, "position")
        self._width = self.reach or self.decoder.context
        mask = self.example(1, 1, self.tokens, self._width, dtype=torch.float16)
        self.causal = self.declare(CAUSAL_MASK, mask, self.layout.mask)
        if self._length > 1 and any(node.target in RECURRENT for node in self.piece.nodes):
            self.count = self.declare(TOKEN_COUNT, number, "token_count")
        example = self.example(self.tokens, dtype=torch.long)
        offsets = self._range(self._length)
        self.positions = self.call(aten.add.Tensor, self._position, offsets, example=example)

    def allocate(self, attentions: Sequence[fx.Node]) -> Allocation:
        return in_one_state(attentions, self.decoder.context)

    def key_positions(self, cache: Cache) -> fx.Node:
        rows = self._range(self._attended(cache))
        if not cache.window:
            return rows
        self._ring_rows(cache)
        number = self._position.meta["val"]
        end = self.call(aten.add.Tensor, self._position, self._length, example=number)
        return self.call(ring_positions, rows, end, cache.rows, example=rows.meta["val"])

    def store(self, cache: Cache, place: Place, x: fx.Node) -> None:
        for row in self._ring_rows(cache) if cache.window else [self._position]:
            self.write(place, x, row)

    def recall(self, cache: Cache, place: Place, x: fx.Node) -> fx.Node:
        rows = self._attended(cache)
        return self.read(cache._replace(rows=rows), place, x, rows)

    def recur(self, call: fx.Node, name: str) -> fx.Node:
        """Every form of a second state has failed on the Neural Engine, so this one is I/O."""
        copy, after = self.with_state(call, self.declare(name, call.meta["val"][1]))
        self.capture.outputs[f"{name}Out"] = after
        self.states[name] = StateInfo(kind="recurrent", output=f"{name}Out")
        return copy

    def _attended(self, cache: Cache) -> int:
        return cache.rows if cache.window else self._width

    def _range(self, length: int) -> fx.Node:
        return self.call(
            aten.arange.default, length, example=self.example(length, dtype=torch.long)
        )

    def _ring_rows(self, cache: Cache) -> list[fx.Node]:
        """A block that may wrap around is written twice, as only a write's offset can vary."""
        number = self._position.meta["val"]
        return [
            self.call(ring_row, self._position, cache.rows, wrapped, example=number)
            for wrapped in ([0, self._length] if self._length > 1 else [0])
        ]
