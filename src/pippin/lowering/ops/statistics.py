"""Variances, quantiles, norms and the softmax family."""

import contextlib
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, ops

from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.ops.reductions import Dims, axes_of, largest, reduce
from pippin.lowering.ops.transcendental import power
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.value import Scalar, Size, Value, plain
from pippin.package.types import DType

aten, prims = ops.aten, ops.prims

_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def _count(x: Value, dims: Dims) -> Size:
    return math.prod(x.shape[axis] for axis in axes_of(x, dims))


@lowers(aten.var_mean.correction)
def var_mean(
    b: Builder, x: Value, dims: Dims, *, correction: Scalar | None, keepdim: bool
) -> tuple[Value, Value]:
    mean = reduce(x, "reduce_mean", dims, keepdim=True)
    variance = reduce((x - mean) * (x - mean), "reduce_mean", dims, keepdim)
    if correction != 0:
        count = _count(x, dims)
        freedom = b.value(plain(count - (1 if correction is None else correction)))
        with b.exact():
            factor = count / formulas.clamp(freedom, 0, None)
        variance = variance * factor
    return variance, shapes.reshape(mean, variance.shape)


@lowers(aten.var.correction)
def var(b: Builder, x: Value, dims: Dims, *, correction: Scalar | None, keepdim: bool) -> Value:
    return var_mean(b, x, dims, correction=correction, keepdim=keepdim)[0]


@lowers(prims.var)
def var_over(b: Builder, x: Value, dims: Dims, correction: Scalar | None) -> Value:
    return var(b, x, dims, correction=correction, keepdim=False)


def _quantile(
    skips_nan: bool,
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    shape = x.sum(dim, keepdim).shape
    levels = q if isinstance(q, Tensor) else x.new_full((), q)
    x = x.flatten() if dim is None else torch.atleast_1d(x).movedim(dim, -1)
    count = (~x.isnan()).sum(-1, keepdim=True)
    ordered = x.masked_fill(x.isnan(), math.inf).sort().values
    rank = levels.flatten() * (count - 1).clamp(min=0)
    if interpolation in _ROUNDINGS:
        found = ordered.gather(-1, _ROUNDINGS[interpolation](rank).long())
    else:
        below, above = (ordered.gather(-1, end.long()) for end in (rank.floor(), rank.ceil()))
        found = below.lerp(above, 0.5 if interpolation == "midpoint" else rank - rank.floor())
    found = found.masked_fill(count < (1 if skips_nan else x.shape[-1]), math.nan)
    return found.movedim(-1, 0).reshape((*levels.shape, *shape))


decomposes(aten.quantile)(functools.partial(_quantile, False))
decomposes(aten.nanquantile)(functools.partial(_quantile, True))


@lowers(aten.linalg_vector_norm, promote=True)
def vector_norm(b: Builder, x: Value, order: float, dims: Dims, keepdim: bool) -> Value:
    if order == 0:
        return reduce(b.cast(x, DType.BOOL), "reduce_sum", dims, keepdim)
    if math.isinf(order) or not x.rank:
        return reduce(abs(x), "reduce_max" if order > 0 else "reduce_min", dims, keepdim)
    if order == 1:
        return reduce(x, "reduce_l1_norm", dims, keepdim)
    # In fp16, a square overflows above 256.
    with b.exact():
        if order == 2:
            return reduce(x, "reduce_l2_norm", dims, keepdim)
        return power(b, reduce(power(b, abs(x), order), "reduce_sum", dims, keepdim), 1 / order)


@lowers(aten.softmax, aten._softmax, promote=True)
def softmax(b: Builder, x: Value, dim: int) -> Value:
    return b.emit("softmax", x=x, axis=dim) if x.rank else x - x + 1


@lowers(aten.log_softmax, aten._log_softmax, promote=True)
def log_softmax(b: Builder, x: Value, dim: int) -> Value:
    """The logarithm of a softmax would be -inf for every unlikely class."""
    shifted = x - largest(x, dim, True, -math.inf)
    return shifted - _log_sum_exp(shifted, dim)


@lowers(aten.logsumexp, promote=True)
def logsumexp(b: Builder, x: Value, dims: Dims, keepdim: bool) -> Value:
    """Core ML's own op overflows in fp16 (apple/coremltools#2690)."""
    peak = largest(x, dims, True, -math.inf)
    shift = b.where(formulas.isinf(peak), 0, peak)
    return shapes.reshape(_log_sum_exp(x - shift, dims) + shift, b.result.shape)


def _log_sum_exp(shifted: Value, dims: Dims) -> Value:
    """log(sum(exp(x))) where no term is above 1, so that only their number can overflow fp16."""
    b = shifted.builder
    fits = b.sizes.is_at_most(_count(shifted, dims), int(np.finfo(np.float16).max))
    precision: Any = contextlib.nullcontext() if fits else b.exact()
    with precision:
        return b.unary("log", reduce(b.unary("exp", shifted), "reduce_sum", dims, keepdim=True))
