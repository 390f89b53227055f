"""Reductions, running sums and sorting."""

from collections.abc import Callable

import torch
from torch import Tensor

from pippin.runtime.ops.registry import Results, Wide, op


def _product(x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    x = x if x.is_floating_point() else x.double()  # int64 would wrap too.
    for axis in sorted((axis % max(x.ndim, 1) for axis in axes), reverse=True):
        x = x.prod(axis, keep_dims)
    return x


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _reduction(name: str, function: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @op(f"reduce_{name}")
    def kernel(x: Wide, axes: list[int] | None = None, keep_dims: bool = False) -> Tensor:
        if axes == [] or x.ndim == 0:
            return function(x[None], [0], False)
        return function(x, list(range(x.ndim)) if axes is None else axes, keep_dims)


_reduction("sum", torch.sum)
_reduction("max", torch.amax)
_reduction("min", torch.amin)
_reduction("prod", _product)
_reduction("mean", lambda x, *how: _real(x).mean(*how))
_reduction("l1_norm", lambda x, *how: x.abs().sum(*how))
_reduction("l2_norm", lambda x, *how: _real(x).square().sum(*how).sqrt())
_reduction("sum_square", lambda x, *how: _real(x).square().sum(*how))
_reduction("log_sum", lambda x, *how: x.sum(*how).log())
_reduction("log_sum_exp", lambda x, *how: _real(x).logsumexp(*how))


@op()
def reduce_argmax(
    x: Wide, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Tensor:
    return x.argmax(axis, keep_dims)


@op()
def reduce_argmin(
    x: Wide, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Tensor:
    return x.argmin(axis, keep_dims)


@op()
def cumsum(x: Wide, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    sums = (x.flip(axis) if reverse else x).cumsum(axis)
    if exclusive:
        sums = sums.roll(1, axis)
        sums.select(axis, 0).zero_()
    return sums.flip(axis) if reverse else sums


@op()
def argsort(x: Tensor, axis: int = -1, ascending: bool = False) -> Tensor:
    return x.argsort(dim=axis, descending=not ascending, stable=True)


@op()
def topk(
    x: Tensor,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> Results:
    found = torch.topk(x, k, axis, largest=not ascending)
    return found if return_indices else found[:1]
