"""The `ane` layout: fixed shapes, all fp16, and one state that attention covers whole."""

import math
from collections import Counter
from collections.abc import Callable, Hashable

import sympy
import torch

from pippin.language.attention import ATTENTION
from pippin.language.builder import LayoutBuilder
from pippin.language.graph import EMBED_IN_PIECES, ROWS_AT_POSITIONS, TextGraph
from pippin.language.parts import Part
from pippin.lowering import Lowered, Value, shapes
from pippin.lowering.value import Shape
from pippin.package.constant import Constant
from pippin.package.interface import Feature
from pippin.package.language_model import CAUSAL_MASK, INPUT_IDS, POSITION
from pippin.package.types import DType, Target

_STATE = "kvCache"
# A state whose last axis is not a multiple of this fails to load (apple/coremltools#2631).
_STATE_WIDTH = 32


class AneBuilder(LayoutBuilder):
    def __init__(
        self,
        text: TextGraph,
        part: Part,
        length: int,
        target: Target,
        shared: dict[Hashable, Constant],
    ) -> None:
        """`shared` passes the constants of one function to the next, which makes them alike."""
        super().__init__(text, [call for call in text.cached_calls() if call in part.nodes], target)
        self.part, self.length = part, length
        self._shared, self._made = shared, Counter[Hashable]()
        self.sizes.fixed[text.length] = sympy.Integer(length)
        for name, node in part.inputs.items():
            expected = self.expected(node.meta["val"])
            dtype = DType.INT32 if name == INPUT_IDS else DType.FP16
            given = self.declare(Feature(name, dtype, expected.shape))
            self.values[node] = self.cast(given, expected.dtype)
        self.position = self.declare(Feature(POSITION, DType.INT32, (1,)))
        self.positions = self.position + self.constant(torch.arange(length))
        self.keys = self.constant(torch.arange(text.context))
        self.causal_mask = self.declare(
            Feature(CAUSAL_MASK, DType.FP16, (1, 1, length, text.context))
        )

    def lower_part(self) -> Lowered:
        # Lookups run on the CPU, so they all come before the Neural Engine takes over.
        for node in self.part.nodes:
            if node.target is ATTENTION:
                self.mask(node.args[3])  # type: ignore[arg-type]
        sources = (source for node in self.part.nodes for source in (*node.all_input_nodes, node))
        lookups = [
            source
            for source in dict.fromkeys(sources)
            if source.target is ROWS_AT_POSITIONS
            or (source in self.part.nodes and source.target is EMBED_IN_PIECES)
        ]
        return self.lower(self.part.outputs, first=lookups)

    def lazy(
        self, compute: Callable[[], torch.Tensor], dtype: DType, shape: Shape, name: str = ""
    ) -> Value:
        value = super().lazy(compute, dtype, shape, name)
        if name and isinstance(value.operand, Constant):
            key = self.origin.call, name, dtype, shape
            self._made[key] += 1
            value.operand = self._shared.setdefault((key, self._made[key]), value.operand)
        return value

    def store(self, slot: int, x: Value, offset: int = 0) -> None:
        state, (_, heads, length, width) = self._cache(), x.shape
        self.update_state(
            state,
            x,
            begin=self._bounds([slot, 0], offset, 0),
            end=self._bounds([slot + 1, heads], offset + length, width),
            end_mask=[False, heads == state.shape[1], False, width == state.shape[3]],
            squeeze_mask=[False] * 4,
        )

    def load(self, slot: int, like: Value) -> Value:
        state, (_, heads, _, width) = self._cache(), like.shape
        end = [slot + 1, heads, state.shape[2], width]
        return self.emit("slice_by_index", x=self.current(state), begin=[slot, 0, 0, 0], end=end)

    def attended(self, held: Value) -> Value:
        return shapes.narrow(held, 2, 0, self.text.context)

    def recent(self, held: Value, reach: int) -> Value:
        size = [*held.shape[:2], self.length + reach, held.shape[3]]
        return self.emit("slice_by_size", x=held, begin=self._bounds([0, 0], 0, 0), size=size)

    def rms_norm(self, x: Value, weight: Value | None, epsilon: float) -> Value:
        """Beside its negation x has mean 0, so layer_norm gives its RMS norm, safely."""
        doubled = self.emit("layer_norm", x=shapes.concat([x, -x], -1), axes=[-1], epsilon=epsilon)
        return shapes.narrow(doubled, -1, 0, x.shape[-1]) * (1 if weight is None else weight)

    def swap_halves(self, x: Value) -> Value:
        first, second = self.emit_several("split", x=x, num_splits=2, axis=x.rank - 1)
        return shapes.concat([second, first], -1)

    def embed_in_pieces(self, ids: Value, tables: list[Value]) -> Value:
        """Looks up in each piece of a table that is tied to a split head, and keeps the one hit."""
        total, start = self.constant(torch.tensor(0.0)), 0
        for table in tables:
            local = ids - start
            rows = self.elementwise("maximum", local, 0)
            rows = self.elementwise("minimum", rows, table.shape[0] - 1)
            is_hit = shapes.unsqueeze(self.elementwise("equal", rows, local), -1)
            total = total + self.emit("gather", x=table, indices=rows, axis=0) * is_hit
            start += table.shape[0]
        return total

    def _cache(self) -> Value:
        slots = self.slots
        width = math.ceil(slots.width / _STATE_WIDTH) * _STATE_WIDTH
        return self.state(
            _STATE, (slots.total, slots.heads, self.text.context + slots.margin, width)
        )

    def _bounds(self, before: list[int], offset: int, after: int) -> Value:
        parts = [self.literal(before), self.position + offset, self.literal([after])]
        return self.emit("concat", values=parts, axis=0)
