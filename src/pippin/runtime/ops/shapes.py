"""Ops that make tensors, or move their elements without changing them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.package.types import Target
from pippin.runtime.ops.registry import Results, choose, op
from pippin.runtime.tensors import within_limit


@op()
def identity(x: Tensor) -> Tensor:
    return x


@op("shape")
def shape_of(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int32, device=x.device)


@op()
def fill(shape: list[int], device: torch.device, value: Tensor | None = None) -> Tensor:
    if any(size < 0 for size in shape):
        raise ValueError(f"shape {tuple(shape)} has a negative size")
    value = torch.zeros((), device=device) if value is None else value.squeeze()
    return value.expand(within_limit(shape))


@op(since=Target.IOS16)
def fill_like(ref_tensor: Tensor, value: Tensor | None = None) -> Tensor:
    return fill(list(ref_tensor.shape), ref_tensor.device, value)


@op()
def range_1d(start: float, end: float, step: float, device: torch.device) -> Tensor:
    if step == 0:
        raise ValueError("step is 0")
    (count,) = within_limit([max(0, math.ceil((end - start) / step))])
    dtype = torch.int64 if isinstance(step, int) else torch.float64
    return torch.arange(count, dtype=dtype, device=device) * step + start


@op()
def reshape(x: Tensor, shape: list[int]) -> Tensor:
    if 0 in shape and len(shape) != x.ndim:
        raise ValueError(f"a 0 in shape {tuple(shape)} needs the rank of x, {x.ndim}")
    return reshape_from_right(x, shape)


@op("reshape", since=Target.IOS17)
def reshape_from_right(x: Tensor, shape: list[int]) -> Tensor:
    """A 0 copies the size that x has as far from the right, or is 1 if x has no such axis."""
    if 0 in shape:
        sizes = ([1] * len(shape) + list(x.shape))[-len(shape) :]
        shape = [size or kept for size, kept in zip(shape, sizes, strict=True)]
    return x.reshape(shape)


@op(since=Target.IOS16)
def reshape_like(
    x: Tensor,
    ref_tensors: tuple[Tensor, ...],
    begins: tuple[int, ...],
    ends: tuple[int, ...],
    end_masks: tuple[bool, ...],
) -> Tensor:
    parts = zip(ref_tensors, begins, ends, end_masks, strict=True)
    return x.reshape(
        [
            size
            for ref, begin, end, mask in parts
            for size in ref.shape[begin : None if mask else end]
        ]
    )


@op()
def expand_dims(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis + rank if axis < 0 else axis for axis in axes):
        x = x.unsqueeze(axis)
    return x


@op()
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


@op()
def flatten2d(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op()
def transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm)


@op()
def reverse(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.flip(list(range(x.ndim)) if axes is None else axes)


@op(alike=("values",))
def concat(values: tuple[Tensor, ...], axis: int, interleave: bool = False) -> Tensor:
    if values[0].ndim == 0:
        return torch.stack(values)
    if interleave:
        axis = range(values[0].ndim)[axis]
        return torch.stack(values, axis + 1).flatten(axis, axis + 1)
    return torch.cat(values, axis)


@op(alike=("values",))
def stack(values: tuple[Tensor, ...], axis: int) -> Tensor:
    return torch.stack(values, axis)


@op()
def split(
    x: Tensor, axis: int, num_splits: int = 0, split_sizes: list[int] | None = None
) -> Results:
    if split_sizes is not None:
        return x.split_with_sizes(split_sizes, axis)
    if num_splits < 1 or x.shape[axis] % num_splits:
        raise ValueError(f"size {x.shape[axis]} cannot be split into {num_splits} equal parts")
    return x.tensor_split(num_splits, axis)


@op()
def tile(x: Tensor, reps: list[int]) -> Tensor:
    if len(reps) != x.ndim or min(reps, default=1) < 1:
        raise ValueError(f"reps {reps} must be positive, one for each axis of {tuple(x.shape)}")
    shape = within_limit([size * count for size, count in zip(x.shape, reps, strict=True)])
    if all(1 in pair for pair in zip(x.shape, reps, strict=True)):
        return x.expand(shape)
    return x.repeat(reps)


def pad_last_axes(x: Tensor, amounts: list[int], value: float = 0) -> Tensor:
    """Pads with a constant. `amounts` is in MIL's order: before and after, axis by axis."""
    if not any(amounts):
        return x
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    sizes = zip(x.shape[x.ndim - len(pairs) :], pairs, strict=True)
    within_limit([*x.shape[: x.ndim - len(pairs)], *(size + sum(pair) for size, pair in sizes)])
    return F.pad(x, [amount for pair in reversed(pairs) for amount in pair], value=value)


@op("pad")
def pad_op(x: Tensor, pad: list[int], mode: str = "constant", constant_val: float = 0) -> Tensor:
    if min(pad, default=0) < 0:
        raise ValueError(f"pad {pad} has a negative amount")
    if mode == "constant":
        return pad_last_axes(x, pad, constant_val)
    reflect = choose("mode", mode, {"constant": False, "reflect": True, "replicate": False})
    for axis, before, after in zip(range(-len(pad) // 2, 0), pad[::2], pad[1::2], strict=True):
        if before == after == 0:
            continue
        last = x.shape[axis] - 1
        if axis < -2:
            raise ValueError(f"Core ML pads only the last two axes in mode {mode!r}")
        if reflect and max(before, after) > last:
            raise ValueError(f"cannot reflect by {max(before, after)} on a size of {last + 1}")
        within_limit([x.numel() // (last + 1), before + last + after])
        places = torch.arange(-before, last + 1 + after, device=x.device)
        places = last - (last - places.abs()).abs() if reflect else places.clamp(0, last)
        x = x.index_select(axis, places)
    return x


@op()
def band_part(x: Tensor, lower: int = -1, upper: int = -1) -> Tensor:
    x = x if lower < 0 else x.triu(-lower)
    return x if upper < 0 else x.tril(upper)


@op()
def sliding_windows(x: Tensor, axis: int, size: int, stride: int = 1) -> Tensor:
    axis = range(x.ndim)[axis]
    return x.unfold(axis, size, stride).movedim(-1, axis + 1)


@op()
def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    return F.pixel_shuffle(x, upscale_factor)


@op(since=Target.IOS16)
def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    return F.pixel_unshuffle(x, downscale_factor)


@op()
def depth_to_space(x: Tensor, block_size: int) -> Tensor:
    blocks = x.unflatten(1, (block_size, block_size, -1))
    return blocks.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)


@op()
def space_to_depth(x: Tensor, block_size: int) -> Tensor:
    blocks = x.unflatten(3, (-1, block_size)).unflatten(2, (-1, block_size))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


@op()
def space_to_batch(x: Tensor, block_shape: list[int], paddings: list[int]) -> Tensor:
    x = pad_last_axes(x, paddings)
    for block in reversed(block_shape):
        # Each turn moves the last axis's blocks to the batch, and the axis itself to the front.
        x = x.unflatten(-1, (-1, block)).movedim(-1, 0).flatten(0, 1).movedim(-1, 2)
    return x


@op()
def batch_to_space(x: Tensor, block_shape: list[int], crops: list[int]) -> Tensor:
    for block, before, after in zip(block_shape, crops[::2], crops[1::2], strict=True):
        x = x.movedim(2, -1).unflatten(0, (block, -1)).movedim(0, -1).flatten(-2)
        x = x.narrow(-1, before, x.shape[-1] - before - after)
    return x
