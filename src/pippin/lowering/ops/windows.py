"""Windows along one axis: what pooling, resizing and padding do where Core ML has no op for it.

Places and weights are values: constants when the sizes are fixed, and computed otherwise.
"""

import torch

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.value import Size, Value, is_static

# Up to this size, one product with a mostly empty matrix beats gathering the windows.
_LARGEST_MATRIX = 1 << 21


def column(b: Builder, length: Size) -> Value:
    return shapes.unsqueeze(b.iota(length), 1)


def gather(x: Value, axis: int, places: Value) -> Value:
    """Shape (before, windows, taps, after), from `places` of shape (windows, taps)."""
    return indices.take(shapes.around(x, x.axis(axis)), 1, places)


def reduce(op_type: str, windows: Value, like: Value, axis: int) -> Value:
    """Reduces the taps of what `gather` took from `like`, and restores the other axes."""
    axis = like.axis(axis)
    reduced = windows.builder.emit(op_type, x=windows, axes=[2], keep_dims=False)
    return shapes.reshape(reduced, shapes.replaced(like.shape, axis, windows.shape[1]))


def weighted_sum(x: Value, axis: int, places: Value, weights: Value) -> Value:
    """Each result is the sum of one row of `weights` times the entries at that of `places`."""
    b, size = x.builder, x.shape[axis]
    is_fixed = places.is_constant and weights.is_constant and is_static(size)
    if not is_fixed or places.shape[0] * size > _LARGEST_MATRIX:
        weighted = gather(x, axis, places) * shapes.unsqueeze(weights, -1)
        return reduce("reduce_sum", weighted, x, axis)
    dense = torch.zeros(places.shape[0], size)
    matrix = b.constant(dense.scatter_add_(1, places.data().long(), weights.data().float()))
    if x.axis(axis) == x.rank - 2:
        return b.emit("matmul", x=matrix, y=x)
    mixed = b.emit("matmul", x=shapes.transpose(x, axis, -1), y=matrix, transpose_y=True)
    return shapes.transpose(mixed, axis, -1)
