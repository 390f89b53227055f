"""The matrix products of mixture-of-experts layers."""

from typing import Any

from torch import ops

from pippin.graph.ops import tokenwise
from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.products import matmul
from pippin.lowering.ops.sorting import search
from pippin.lowering.registry import lowers
from pippin.lowering.value import Value
from pippin.package.types import DType

aten = ops.aten


@lowers(tokenwise.expert_linear)
def expert_linear(b: Builder, x: Value, weights: Value, chosen: Value, gathers: bool) -> Value:
    """Both ways read the same weights, so that functions for different lengths share them."""
    (tokens, each), (experts, width, _) = chosen.shape, weights.shape
    if gathers and b.sizes.is_at_most(tokens * each, experts):
        own = b.emit("gather", x=weights, indices=chosen, axis=0)
        product = b.emit("matmul", x=shapes.unsqueeze(x, 2), y=own, transpose_y=True)
        return shapes.squeeze(product, 2)
    # A copy of its experts' weights for each token would outgrow the model, so all experts run.
    hits = b.cast(b.elementwise("equal", shapes.unsqueeze(chosen, 2), b.iota(experts)), DType.FP32)
    if x.shape[1] != 1:
        # An expert that a token chose twice has the same input both times.
        times = b.elementwise("maximum", b.emit("reduce_sum", x=hits, axes=[1], keep_dims=True), 1)
        x = matmul(b, shapes.transpose(hits / times, 1, 2), x)
    products = b.emit("matmul", x=shapes.transpose(x, 0, 1), y=weights, transpose_y=True)
    if not gathers:
        return matmul(b, hits, shapes.transpose(products, 0, 1))
    places = chosen * tokens + shapes.unsqueeze(b.iota(tokens), 1)
    flat = shapes.reshape(products, (experts * tokens, width))
    return b.emit("gather", x=flat, indices=places, axis=0)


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
