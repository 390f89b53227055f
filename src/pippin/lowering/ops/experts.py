"""The matrix products of mixture-of-experts layers."""

from typing import Any

from torch import ops

from pippin.graph.ops import tokenwise
from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.products import matmul
from pippin.lowering.ops.sorting import search
from pippin.lowering.registry import lowers
from pippin.lowering.value import Size, Value, plain
from pippin.package.types import DType

aten = ops.aten


@lowers(tokenwise.expert_linear)
def expert_linear(b: Builder, x: Value, weights: Value, chosen: Value, gathers: bool) -> Value:
    """Runs every token through every expert, or through as many as the tokens can have chosen."""
    choices, experts = plain(shapes.volume(chosen.shape)), weights.shape[0]
    if gathers and b.sizes.is_at_most(choices, experts):
        own = b.emit("gather", x=weights, indices=chosen, axis=0)
        return shapes.squeeze(
            b.emit("matmul", x=shapes.unsqueeze(x, 2), y=own, transpose_y=True), 2
        )

    def one_hot(numbers: Value, count: Size) -> Value:
        is_hit = b.elementwise("equal", shapes.unsqueeze(numbers, 2), b.iota(count))
        return b.cast(is_hit, DType.FP32)

    hits = one_hot(chosen, experts)
    if gathers and not b.sizes.is_at_most(experts, choices):
        # The length sets how many run, so one function serves prompts and tokens with no branch.
        count = b.sizes.minimum(choices, experts)
        is_used = b.emit("reduce_max", x=hits, axes=[0, 1], keep_dims=False)
        ranks = b.emit("cumsum", x=b.cast(is_used, DType.INT32), axis=0) - 1
        running = b.elementwise("minimum", search(ranks, b.iota(count), right=False), experts - 1)
        weights = b.emit("gather", x=weights, indices=running, axis=0)
        hits = one_hot(b.emit("gather", x=ranks, indices=chosen, axis=0), count)
    if x.shape[1] != 1:
        # An expert that a token chose twice has the same input both times.
        times = b.elementwise("maximum", b.emit("reduce_sum", x=hits, axes=[1], keep_dims=True), 1)
        x = matmul(b, shapes.transpose(hits / times, 1, 2), x)
    products = b.emit("matmul", x=shapes.transpose(x, 0, 1), y=weights, transpose_y=True)
    return matmul(b, hits, shapes.transpose(products, 0, 1))


# transformers defines its own op only once a model with experts is imported, hence the name.
@lowers(aten._grouped_mm, "transformers.grouped_mm_fallback")
def grouped_mm(b: Builder, rows: Value, weights: Value, ends: Value | None) -> Any:
    """Rows come sorted by expert, and each expert's rows stop at its entry in `ends`."""
    if ends is None:
        return matmul(b, rows, weights)
    if (rows.rank, weights.rank) != (2, 3):
        return NotImplemented
    expert = search(ends, b.iota(rows.shape[0]), right=True)
    chosen = shapes.unsqueeze(b.elementwise("minimum", expert, weights.shape[0] - 1), 1)
    operands = shapes.unsqueeze(rows, 1), shapes.transpose(weights, 1, 2), chosen
    return shapes.squeeze(expert_linear(b, *operands, gathers=True), 1)
