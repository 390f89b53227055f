"""The grouped matrix product of mixture-of-experts layers."""

from typing import Any

from torch import ops

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.products import linear, matmul
from pippin.lowering.ops.sorting import search
from pippin.lowering.registry import lowers
from pippin.lowering.value import Value

aten = ops.aten


# transformers defines its own op only once a model with experts is imported, hence the name.
@lowers(aten._grouped_mm, "transformers.grouped_mm_fallback")
def grouped_mm(b: Builder, rows: Value, weights: Value, ends: Value | None) -> Any:
    """Rows come sorted by expert, and each expert's rows stop at its entry in `ends`."""
    if ends is None:
        return matmul(b, rows, weights)
    if (rows.rank, weights.rank) != (2, 3):
        return NotImplemented
    count, (experts, _, width) = rows.shape[0], weights.shape
    expert = b.elementwise("minimum", search(ends, b.iota(count), right=True), experts - 1)
    # Both ways read one matrix, so that functions for different lengths share it.
    stacked = shapes.flatten(shapes.transpose(weights, 1, 2), 0, 1)
    if b.sizes.is_at_most(count, experts):
        own = indices.take(stacked, 0, shapes.unsqueeze(expert * width, 1) + b.iota(width))
        return shapes.squeeze(matmul(b, shapes.unsqueeze(rows, 1), shapes.transpose(own, 1, 2)), 1)
    # A copy of its expert's weights for each row would outgrow the model, so all experts run.
    products = shapes.reshape(linear(b, rows, stacked), (count * experts, width))
    return indices.take(products, 0, b.iota(count) * experts + expert)
