"""The `gpu` layout, the stateful recipe with flexible lengths, and its `swift` variant."""

import math
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.value_ranges import ValueRanges

from pippin.language.builder import LayoutBuilder
from pippin.language.graph import TextGraph
from pippin.language.residual import residual_sums
from pippin.lowering import Value, shapes
from pippin.lowering.ops.attention import WIDEST_FUSED_HEAD, fused_attention
from pippin.package.interface import Feature
from pippin.package.language_model import CAUSAL_MASK, INPUT_IDS
from pippin.package.types import DType, Target

_STATES = ("keyCache", "valueCache")
_LAYER_AXIS = [True, False, False, False, False]


class GpuBuilder(LayoutBuilder):
    """The new tokens end where the mask does, so their positions follow from the shapes."""

    def __init__(self, text: TextGraph, target: Target) -> None:
        super().__init__(text, text.cached_calls(), target)
        self._residual_sums = residual_sums(text)
        ids = Feature(INPUT_IDS, DType.INT32, (1, 1), ranges=((1, 1), (1, text.context)))
        self.values[text.ids] = self.declare(ids, (1, text.length))
        self.end = sympy.Symbol("end", integer=True, positive=True)
        self.sizes.ranges[self.end] = ValueRanges(1, text.context)
        self.start = self.end - text.length
        self.declare_mask()

    def declare_mask(self) -> None:
        given = self.declare(self._mask_feature(0), (1, 1, self.text.length, self.end))
        self._list_positions()
        self.causal_mask = given

    def _mask_feature(self, extra: int) -> Feature:
        context = self.text.context
        ranges = (1, 1), (1, 1), (1, context), (1 + extra, context + extra)
        return Feature(CAUSAL_MASK, DType.FP16, (1, 1, 1, 1 + extra), ranges=ranges)

    def _list_positions(self) -> None:
        self.positions, self.keys = (
            self.emit("range_1d", start=start, end=self.end, step=1, sized=[self.end - start])
            for start in (self.start, 0)
        )

    def store(self, slot: int, x: Value, offset: int = 0) -> None:
        (state, layer), (_, heads, _, width) = self._place(slot), x.shape
        self.update_state(
            state,
            x,
            begin=[layer, 0, 0, self.start + offset, 0],
            end=[layer + 1, 1, heads, self.end + offset, width],
            end_mask=[False, True, heads == state.shape[2], False, width == state.shape[4]],
            squeeze_mask=_LAYER_AXIS,
        )

    def load(self, slot: int, like: Value) -> Value:
        (state, layer), (_, heads, _, width) = self._place(slot), like.shape
        return self.emit(
            "slice_by_index",
            x=self.current(state),
            begin=[layer, 0, 0, 0, 0],
            end=[layer + 1, 1, heads, state.shape[3], width],
            squeeze_mask=_LAYER_AXIS,
        )

    def _place(self, slot: int) -> tuple[Value, int]:
        slots, (layer, which) = self.slots, divmod(slot, 2)
        room = self.text.context + slots.margin
        shape = math.ceil(slots.total / 2), 1, slots.heads, room, slots.width
        return self.state(_STATES[which], shape), layer

    def attended(self, held: Value) -> Value:
        return shapes.narrow(held, 2, 0, self.end)

    def recent(self, held: Value, reach: int) -> Value:
        return shapes.narrow(held, 2, self.start, self.end + reach)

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
        _, heads, _, width = query.shape
        if softcap or sinks is not None or width > WIDEST_FUSED_HEAD:
            return super().attend(query, key, value, mask, scale, softcap, sinks)
        if key.shape[1] != heads:
            repeated = self.constant(torch.arange(heads) // (heads // key.shape[1]))
            key, value = (self.emit("gather", x=x, indices=repeated, axis=1) for x in (key, value))
        return fused_attention(query, key, value, mask, scale)

    def rms_norm(self, x: Value, weight: Value | None, epsilon: float) -> Value:
        """x / sqrt(mean(x ** 2) + e) = sqrt(n) * x / sqrt(sum(x ** 2) + n * e), in fp32."""
        size = x.shape[-1]
        with self.exact():
            total = self.emit("reduce_sum_square", x=x, axes=[-1], keep_dims=True)
            unit = x * self.emit("rsqrt", x=total, epsilon=epsilon * size)
            return unit * ((1 if weight is None else weight) * math.sqrt(size))

    def swap_halves(self, x: Value) -> Value:
        order = torch.arange(x.shape[-1]).roll(x.shape[-1] // 2)
        return self.emit("gather", x=x, indices=self.constant(order), axis=x.rank - 1)

    def _evaluate(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        # The norms read the residual stream in fp32, so summing it in fp32 costs no more casts.
        if node in self._residual_sums:
            with self.exact():
                return super()._evaluate(node, values)
        return super()._evaluate(node, values)


class SwiftBuilder(GpuBuilder):
    """swift-transformers sends a mask of zeros, one longer than the text: only its size counts."""

    def declare_mask(self) -> None:
        self.declare(self._mask_feature(1), (1, 1, self.sizes.fresh(), self.end + 1))
        self._list_positions()
        self.causal_mask = self.hiding(self.keys > shapes.unsqueeze(self.positions, 1))
