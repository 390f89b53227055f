"""Running sums, products and extremes."""

import functools
import math
import operator
from collections.abc import Callable

from torch import ops

from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.indices import positions, take
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value
from pippin.package.types import DType

aten = ops.aten


def scan(x: Value, dim: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Each pass combines entries twice as far apart, so an axis of n takes log2(n) of them."""
    b = x.builder
    length = x.shape[dim] if x.rank else 1
    _, longest = b.sizes.bounds(length)
    if longest == math.inf:
        raise Unsupported("the axis has no known upper bound", "Bound it with torch._check.")
    for step in range(int(longest - 1).bit_length()):
        sources = positions(x, dim) - (1 << step)
        earlier = take(x, dim, shapes.flatten(formulas.clamp(sources, 0, None)))
        x = b.where(sources >= 0, combine(earlier, x), x)
    return x


@lowers(aten.cumsum, promote=True)
def cumsum(b: Builder, x: Value, dim: int) -> Value:
    (x,) = b.promote(x, at_least=DType.INT32)
    return b.emit("cumsum", x=x, axis=x.axis(dim)) if x.rank else x


@lowers(aten.cumprod, promote=True)
def cumprod(b: Builder, x: Value, dim: int) -> Value:
    (x,) = b.promote(x, at_least=DType.INT32)
    return scan(x, dim, operator.mul)


@lowers(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(b: Builder, x: Value, dim: int) -> Value:
    """`exp` and then `cumsum` overflows (apple/coremltools#2729)."""
    return scan(x, dim, formulas.logaddexp)


def _running_extreme(op_type: str, b: Builder, x: Value, dim: int) -> tuple[Value, Value]:
    """The running extreme, and the index of the latest entry to reach it."""
    if not x.rank:
        return x, b.value(0)
    (x,) = b.promote(x, at_least=DType.INT32)
    with b.exact():
        extremes = scan(x, dim, functools.partial(b.elementwise, op_type))
    reached = b.where(formulas.equal(x, extremes) | formulas.isnan(x), positions(x, dim), 0)
    return extremes, scan(reached, dim, functools.partial(b.elementwise, "maximum"))


lowers(aten.cummax)(functools.partial(_running_extreme, "maximum"))
lowers(aten.cummin)(functools.partial(_running_extreme, "minimum"))
