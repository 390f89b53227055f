"""Reading and writing slices."""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from pippin.package.types import Target
from pippin.runtime.ops.registry import op

Masks = list[bool]


def _region(x: Tensor, *bounds: Sequence[int] | None) -> tuple[Tensor, list[int]]:
    """A view of a slice in ascending order, and the axes of it that the slice runs down."""
    hashable = [each and tuple(each) for each in bounds]
    shape, steps, offset, descending = _geometry(x.shape, x.stride(), *hashable)
    return x.as_strided(shape, steps, x.storage_offset() + offset), descending


@lru_cache(maxsize=1024)
def _geometry(
    sizes: Sequence[int],
    memory_steps: Sequence[int],
    begin: Sequence[int],
    end: Sequence[int],
    stride: Sequence[int] | None,
    begin_mask: Sequence[bool] | None,
    end_mask: Sequence[bool] | None,
    squeeze_mask: Sequence[bool] | None,
) -> tuple[list[int], list[int], int, list[int]]:
    if not len(begin) == len(end) == len(sizes):
        raise ValueError(f"begin {begin} and end {end} do not suit shape {tuple(sizes)}")
    shape: list[int] = []
    steps, descending, offset = [], [], 0
    for axis, (size, step) in enumerate(zip(sizes, memory_steps, strict=True)):
        first = None if begin_mask and begin_mask[axis] else begin[axis]
        if squeeze_mask and squeeze_mask[axis]:
            if not -size <= (first or 0) < size:
                raise ValueError(f"index {first} is out of range for axis {axis} of size {size}")
            offset += (first or 0) % size * step
            continue
        last = None if end_mask and end_mask[axis] else end[axis]
        places = range(size)[first : last : stride[axis] if stride else 1]
        if places.step < 0:
            descending.append(len(shape))
            places = places[::-1]
        offset += places.start * step if places else 0
        shape.append(len(places))
        steps.append(places.step * step)
    return shape, steps, offset, descending


@op()
def slice_by_index(
    x: Tensor,
    begin: list[int],
    end: list[int],
    stride: list[int] | None = None,
    begin_mask: Masks | None = None,
    end_mask: Masks | None = None,
    squeeze_mask: Masks | None = None,
) -> Tensor:
    region, descending = _region(x, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    return region.flip(descending) if descending else region


@op(since=Target.IOS18, alike=("x", "update"))
def slice_update(
    x: Tensor,
    update: Tensor,
    begin: list[int],
    end: list[int],
    in_place: bool,
    stride: list[int] | None = None,
    begin_mask: Masks | None = None,
    end_mask: Masks | None = None,
    squeeze_mask: Masks | None = None,
) -> Tensor:
    result = x if in_place else x.clone()
    region, descending = _region(result, begin, end, stride, begin_mask, end_mask, squeeze_mask)
    if region.shape != update.shape:
        raise ValueError(
            f"the update has shape {tuple(update.shape)}, and the slice from {begin} to {end} of"
            f" {tuple(x.shape)} has {tuple(region.shape)}"
        )
    region.copy_(update.flip(descending) if descending else update)
    return result


@op()
def slice_by_size(x: Tensor, begin: list[int], size: list[int]) -> Tensor:
    for axis, (whole, first, count) in enumerate(zip(x.shape, begin, size, strict=True)):
        first += whole if first < 0 else 0
        x = x.narrow(axis, first, whole - first if count == -1 else count)
    return x


@op()
def crop(x: Tensor, crop_height: list[int], crop_width: list[int]) -> Tensor:
    for axis, (before, after) in ((-2, crop_height), (-1, crop_width)):
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x
