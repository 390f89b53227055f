"""Gathers, scatters and other ops whose indices are data.

A negative index counts from the end until iOS 16, and is undefined from iOS 17. What a device
leaves undefined is refused here, whatever `validate_indices` says.
"""

import math

import torch
from torch import Tensor

from pippin.package.types import Target
from pippin.runtime.ops.registry import Wide, choose, op
from pippin.runtime.packed import Packed
from pippin.runtime.tensors import extremes, within_limit

_REDUCTIONS = {
    "update": None,
    "add": "sum",
    "sub": "sum",
    "mul": "prod",
    "div": "prod",
    "max": "amax",
    "min": "amin",
}


def in_range(indices: Tensor, size: int, wrap: bool = False) -> Tensor:
    """The indices as non-negative int64, provided that they are all inside an axis."""
    indices = indices.long()
    if not (outermost := extremes(indices)):
        return indices
    low, high = min(outermost), max(outermost)
    if high >= size or low < (-size if wrap else 0):
        bad = high if high >= size else low
        raise ValueError(f"index {bad} is out of range for an axis of size {size}")
    return indices % size if low < 0 else indices


def _flat_places(x: Tensor, indices: Tensor, first_axis: int, wrap: bool) -> Tensor:
    """Each vector along the last axis of `indices`, as one index into the axes that it spans."""
    if indices.shape[-1] > x.ndim - first_axis:
        raise ValueError(f"indices of length {indices.shape[-1]} do not suit {tuple(x.shape)}")
    places = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for size, column in zip(x.shape[first_axis:], indices.unbind(-1), strict=False):
        places = places * size + in_range(column, size, wrap)
    return places


def _take(x: Tensor, places: Tensor, axis: int, batch_dims: int) -> Tensor:
    if places.ndim == 1 and batch_dims == 0 and len(places) <= x.shape[axis]:
        if axis == x.ndim - 1:  # `index_select` is slow on this axis.
            return x.gather(axis, places.expand(*x.shape[:-1], -1))
        return x.index_select(axis, places)
    shape = within_limit([*x.shape[:axis], *places.shape[batch_dims:], *x.shape[axis + 1 :]])
    if batch_dims == 0:
        return x.index_select(axis, places.reshape(-1)).reshape(shape)
    batch = x.shape[:batch_dims]
    if batch_dims > axis or places.shape[:batch_dims] != batch:
        raise ValueError(f"batch_dims {batch_dims} does not suit x and indices")
    rows = x.reshape(math.prod(batch), math.prod(x.shape[batch_dims:axis]), x.shape[axis], -1)
    return rows.take_along_dim(places.reshape(len(rows), 1, -1, 1), 2).reshape(shape)


def _scatter(data: Tensor, places: Tensor, updates: Tensor, axis: int, mode: str) -> Tensor:
    if (reduction := choose("mode", mode, _REDUCTIONS)) is None:
        return data.scatter(axis, places, updates)
    wide = torch.float32 if data.is_floating_point() else torch.float64
    data, updates = data.to(wide), updates.to(wide)
    if mode == "div":
        return data / torch.ones_like(data).scatter_reduce_(axis, places, updates, reduction)
    return data.scatter_reduce(axis, places, -updates if mode == "sub" else updates, reduction)


def _scatter_rows(data: Tensor, places: Tensor, updates: Tensor, axis: int, mode: str) -> Tensor:
    before, after = data.shape[:axis], data.shape[axis + 1 :]
    if updates.shape != (wanted := (*before, *places.shape, *after)):
        raise ValueError(f"updates have shape {tuple(updates.shape)}, and must have {wanted}")
    updates = updates.reshape(*before, places.numel(), *after)
    places = places.reshape(-1, *[1] * len(after)).expand_as(updates)
    return _scatter(data, places, updates, axis, mode)


def _register(since: Target, wrap: bool) -> None:
    @op(since=since)
    def gather(
        x: Tensor | Packed,
        indices: Wide,
        axis: int = 0,
        batch_dims: int = 0,
        validate_indices: bool | None = None,
    ) -> Tensor:
        if validate_indices is None and not wrap:
            raise ValueError("required parameter 'validate_indices' is missing")
        places = in_range(indices, x.shape[axis], wrap)
        if isinstance(x, Packed):
            if axis % x.ndim == batch_dims == 0:
                within_limit([*places.shape, *x.shape[1:]])
                return x.rows(places)
            x = x.decoded()
        return _take(x, places, axis % x.ndim, batch_dims)

    @op(since=since)
    def gather_along_axis(
        x: Tensor, indices: Tensor, axis: int = 0, validate_indices: bool = False
    ) -> Tensor:
        return x.gather(axis, in_range(indices, x.shape[axis], wrap))

    @op(since=since)
    def gather_nd(
        x: Tensor, indices: Tensor, batch_dims: int = 0, validate_indices: bool = False
    ) -> Tensor:
        places = _flat_places(x, indices, batch_dims, wrap)
        rows = x.flatten(batch_dims, batch_dims + indices.shape[-1] - 1)
        return _take(rows, places, batch_dims, batch_dims)

    @op(since=since, alike=("data", "updates"))
    def scatter(
        data: Tensor,
        indices: Tensor,
        updates: Tensor,
        axis: int = 0,
        mode: str = "add",
        validate_indices: bool = False,
    ) -> Tensor:
        places = in_range(indices, data.shape[axis], wrap)
        return _scatter_rows(data, places, updates, axis % data.ndim, mode)

    @op(since=since, alike=("data", "updates"))
    def scatter_along_axis(
        data: Tensor,
        indices: Tensor,
        updates: Tensor,
        axis: int = 0,
        mode: str = "add",
        validate_indices: bool = False,
    ) -> Tensor:
        if indices.shape != updates.shape:
            raise ValueError(
                f"indices {tuple(indices.shape)} and updates {tuple(updates.shape)} differ"
            )
        return _scatter(data, in_range(indices, data.shape[axis], wrap), updates, axis, mode)

    @op(since=since, alike=("data", "updates"))
    def scatter_nd(
        data: Tensor,
        indices: Tensor,
        updates: Tensor,
        mode: str = "add",
        validate_indices: bool = False,
    ) -> Tensor:
        places = _flat_places(data, indices, 0, wrap)
        rows = data.flatten(0, indices.shape[-1] - 1)
        return _scatter_rows(rows, places, updates, 0, mode).reshape(data.shape)


_register(Target.IOS15, wrap=True)
_register(Target.IOS17, wrap=False)


@op()
def one_hot(
    indices: Tensor,
    one_hot_vector_size: int,
    axis: int = -1,
    on_value: Tensor | None = None,
    off_value: Tensor | None = None,
) -> Tensor:
    within_limit([*indices.shape, one_hot_vector_size])
    hot = indices[..., None] == torch.arange(one_hot_vector_size, device=indices.device)
    on, off = 1 if on_value is None else on_value, 0 if off_value is None else off_value
    return torch.where(hot.movedim(-1, axis), on, off)


@op()
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero()


@op()
def reverse_sequence(x: Tensor, lengths: Tensor, seq_axis: int = 0, batch_axis: int = 0) -> Tensor:
    rows = x.movedim((batch_axis, seq_axis), (-2, -1))
    lengths = in_range(lengths, rows.shape[-1] + 1)[:, None]
    steps = torch.arange(rows.shape[-1], device=x.device)
    places = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return rows.gather(-1, places.expand_as(rows)).movedim((-2, -1), (batch_axis, seq_axis))
