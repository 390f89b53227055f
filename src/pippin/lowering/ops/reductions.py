"""Reductions."""

from torch import ops

from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.value import Value

aten = ops.aten


@lowers(aten.mean, promote=True)
def mean(b: Builder, x: Value, dims: list[int] | None = None, keepdim: bool = False) -> Value:
    axes = sorted(map(x.axis, dims or range(x.rank)))
    return b.emit("reduce_mean", x=x, axes=axes, keep_dims=keepdim) if x.rank else x


@lowers(aten.softmax, aten._softmax, promote=True)
def softmax(b: Builder, x: Value, dim: int) -> Value:
    return b.emit("softmax", x=x, axis=dim)
