"""What the layouts share: lowering a stretch of the graph around a cache indexed by position."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx

from pippin.errors import Refused
from pippin.language import graph
from pippin.language.attention import ATTENTION
from pippin.language.graph import TextGraph
from pippin.language.masks import Mask
from pippin.language.slots import Slots
from pippin.lowering import Lowered, Value, lowers, shapes
from pippin.lowering.function import declare_weights, fixed_feature
from pippin.lowering.interpreter import Interpreter
from pippin.package.interface import Feature, Interface
from pippin.package.language_model import MASKED
from pippin.package.program import Function, Variable
from pippin.package.types import DType, Target


class LayoutBuilder(Interpreter, ABC):
    positions: Value
    """Of the new tokens, with shape (length,)."""
    keys: Value
    """The positions that attention covers."""
    causal_mask: Value

    def __init__(self, text: TextGraph, calls: Sequence[fx.Node], target: Target) -> None:
        super().__init__(target)
        self.text = text
        self.slots = Slots.for_calls(calls)
        self._inputs: list[tuple[Feature, Value]] = []
        self._last_read: dict[Value, Value] = {}
        self._written: set[int] = set()
        self.sizes.ranges.update(text.capture.ranges)

    @abstractmethod
    def store(self, slot: int, x: Value, offset: int = 0) -> None:
        """Writes a tensor of shape (1, heads, length, width) at the tokens' positions."""

    @abstractmethod
    def load(self, slot: int, like: Value) -> Value:
        """A slot's contents at all positions, as tall and wide as `like`."""

    @abstractmethod
    def attended(self, held: Value) -> Value:
        """The stretch of a slot that `keys` lists."""

    @abstractmethod
    def recent(self, held: Value, reach: int) -> Value:
        """The stretch of a slot from the first token's position, `reach` longer than the tokens."""

    @abstractmethod
    def rms_norm(self, x: Value, weight: Value | None, epsilon: float) -> Value: ...

    @abstractmethod
    def swap_halves(self, x: Value) -> Value: ...

    def declare(self, feature: Feature, shape: Sequence[Any] | None = None) -> Value:
        argument = self.variable(feature.name, feature.dtype, tuple(shape or feature.shape))
        self.sizes.learn(argument)
        self._inputs.append((feature, argument))
        return self.cast(argument, DType.FP32) if feature.dtype.is_float else argument

    def lower(self, outputs: Mapping[str, fx.Node], first: Sequence[fx.Node] = ()) -> Lowered:
        """The function that computes `outputs`, starting with the calls in `first`."""
        declare_weights(self, self.text.capture)
        for node in self.text.graph.nodes:
            # Sizes are known without the tensors that they were read from, in whichever part.
            if isinstance(size := node.meta.get("val"), torch.SymInt):
                self.values[node] = self.sizes.resolve(size)
        self.run(first)
        self.run(outputs.values())
        if self.refusals:
            raise Refused(self.refusals.values())
        results = {name: self.values[node] for name, node in outputs.items()}
        self.block.outputs = [result.operand for result in results.values()]
        interface = Interface(
            inputs=[feature for feature, _ in self._inputs],
            outputs=[fixed_feature(*result) for result in results.items()],
            states=[fixed_feature(*state) for state in self.states.items()],
        )
        arguments = [*(value for _, value in self._inputs), *self.states.values()]
        variables = [cast(Variable, argument.operand) for argument in arguments]
        function = Function(self.target.opset, variables, self.block, interface)
        return Lowered(function, self.exact_operations)

    def current(self, state: Value) -> Value:
        if state not in self._last_read:
            self._last_read[state] = self.emit("read_state", input=state)
        return self._last_read[state]

    def update_state(self, state: Value, x: Value, **bounds: Any) -> None:
        """The known-good form: update the last read, write it straight back, and read again."""
        updated = self.emit(
            "slice_update",
            x=self.current(state),
            update=self.emit("cast", x=x, dtype="fp16"),
            stride=[1] * state.rank,
            begin_mask=[False] * state.rank,
            **bounds,
        )
        self.write_state(state, updated)
        # At once: coremltools takes a later read for the one before the write.
        self._last_read[state] = self.emit("read_state", input=state)

    def hiding(self, hidden: Value) -> Value:
        """An additive mask of rank 4 from a bool one."""
        return shapes.with_rank(self.cast(hidden, DType.FP32) * MASKED, 4)

    def mask(self, number: int | None) -> Value:
        if number is None:
            return self.causal_mask
        return self.shared(("mask", number), lambda: self._additive(self.text.masks[number]))

    def _additive(self, mask: Mask) -> Value:
        result = self.causal_mask
        if mask.first.any():
            start = self.emit("gather", x=self.constant(mask.first), indices=self.positions, axis=0)
            window = self.hiding(self.keys < shapes.unsqueeze(start, 1))
            result = self.elementwise("minimum", result, window)
        if mask.slopes is not None:
            ahead = self.keys - shapes.unsqueeze(self.positions, 1)
            distance = self.cast(self.elementwise("minimum", ahead, 0), DType.FP32)
            slopes = self.constant(mask.slopes.view(1, -1, 1, 1))
            result = result + shapes.with_rank(distance, 4) * slopes
        return result

    def rows_at_positions(self, table: Value, axis: int) -> Value:
        if table.shape[axis] == 1:
            return shapes.expand(table, self.result.shape)
        return self.emit("gather", x=table, indices=self.positions, axis=axis)

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        mask_number: int | None,
        scale: float,
        softcap: float | None,
        sinks: Value | None,
    ) -> Value:
        # Reads follow both writes, so that no view of a state outlives a change to it.
        stored = dict(enumerate((key, value), self.slots.first(self.node)))
        for slot in sorted(stored.keys() - self._written):
            self.store(slot, stored[slot])
        self._written.update(stored)
        key, value = (
            self.cast(self.attended(self.load(*item)), DType.FP32) for item in stored.items()
        )
        return self.attend(query, key, value, self.mask(mask_number), scale, softcap, sinks)

    def attend(
        self,
        query: Value,
        key: Value,
        value: Value,
        mask: Value,
        scale: float,
        softcap: float | None,
        sinks: Value | None,
    ) -> Value:
        """Decomposed. The queries that share a key head are stacked, so no head is repeated."""
        _, heads, length, _ = query.shape
        groups, span = key.shape[1:3]

        def stacked(x: Value) -> Value:
            return shapes.reshape(x, (1, groups, heads // groups * length, x.shape[-1]))

        # Scaled before the product, which could overflow fp16 otherwise.
        scores = self.emit(
            "matmul", x=stacked(query * (scale / (softcap or 1))), y=key, transpose_y=True
        )
        scores = shapes.reshape(scores, (1, heads, length, span))
        if softcap:
            scores = self.emit("tanh", x=scores) * softcap
        scores = scores + mask
        if sinks is not None:
            column = shapes.expand(shapes.reshape(sinks, (1, heads, 1, 1)), (1, heads, length, 1))
            scores = shapes.concat([column, scores], 3)
        weights = self.emit("softmax", x=scores, axis=-1)
        if sinks is not None:
            weights = shapes.narrow(weights, 3, 1, span + 1)
        mixed = self.emit("matmul", x=stacked(weights), y=value)
        return shapes.reshape(mixed, self.result.shape)

    def with_history(self, x: Value, reach: int) -> Value:
        """Keeps a convolution's input, (1, channels, length), in slots as if it were heads."""
        _, channels, length = x.shape
        width = math.gcd(channels, self.slots.width)
        rows = channels // width
        as_heads = shapes.transpose(shapes.reshape(x, (1, rows, width, length)), 2, 3)
        stored = {
            slot: shapes.narrow(as_heads, 1, row, min(row + self.slots.heads, rows))
            for slot, row in enumerate(
                range(0, rows, self.slots.heads), self.slots.first(self.node)
            )
        }
        for slot, piece in stored.items():
            self.store(slot, piece, reach)
        pieces = [
            self.cast(self.recent(self.load(*item), reach), DType.FP32) for item in stored.items()
        ]
        return shapes.reshape(shapes.transpose(shapes.concat(pieces, 1), 2, 3), self.result.shape)


def _lower_by_method(op: Any, name: str) -> None:
    lowers(op, fold=False)(lambda b, *arguments: getattr(b, name)(*arguments))


_lower_by_method(ATTENTION, "attention")
for _call in graph.LAYOUT_CALLS:
    _lower_by_method(_call, _call.__name__)
