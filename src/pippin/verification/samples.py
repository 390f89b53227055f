"""Inputs to verify with: like the example, but with other values and other sizes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Inputs = Mapping[str, Tensor]


def varied(example: Inputs, shapes: Mapping[str, Sequence[int]], seed: int) -> dict[str, Tensor]:
    """Stays within what the example shows to be valid: its signs, zeros, indices and masks."""
    generator = torch.Generator().manual_seed(seed)
    sized = {name: resized(tensor.detach().cpu(), shapes[name]) for name, tensor in example.items()}
    has_data = not all(map(_is_mask, sized.values()))
    return {
        name: _padded(tensor) if has_data and _is_mask(tensor) else _other_values(tensor, generator)
        for name, tensor in sized.items()
    }


def sorted_like(inputs: Inputs, example: Inputs) -> dict[str, Tensor]:
    return {
        name: tensor.sort().values if _is_sorted(example[name]) else tensor
        for name, tensor in inputs.items()
    }


def with_zero_indices(inputs: Inputs) -> dict[str, Tensor]:
    """For a size so small that the example's indices are out of range."""
    return {
        name: tensor if _is_real(tensor) or _is_mask(tensor) else torch.zeros_like(tensor)
        for name, tensor in inputs.items()
    }


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_sorted(tensor: Tensor) -> bool:
    return not tensor.is_complex() and torch.equal(tensor, tensor.sort().values)


def _is_mask(tensor: Tensor) -> bool:
    """Zeros and ones, or zeros and the huge negative values of an additive mask."""
    if tensor.is_complex():
        return False
    values = tensor.double()
    return bool(((values == 0) | (values == 1) | (values <= -1e4)).all())


def _padded(mask: Tensor) -> Tensor:
    """A tokenizer's mask of all ones shows nothing of what the model does with padding."""
    if _is_real(mask) or mask.ndim != 2 or not mask.all():
        return mask
    padded = mask.clone()
    padded[-1:, mask.shape[1] - mask.shape[1] // 4 :] = 0
    return padded


def resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % old)
    return tensor


def _other_values(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not _is_real(tensor):
        return tensor.roll(1, -1) if tensor.ndim else tensor
    noise = torch.rand(tensor.shape, generator=generator)
    if tensor.is_complex():
        return tensor * (1 - noise / 2)
    # A placeholder such as `torch.zeros` shows nothing of the model.
    changed = tensor * (1 - noise / 2) if tensor.any() else noise
    # Exact in fp16 where it can be, so that rounding the input is not counted as an error.
    rounded = changed.half().to(tensor.dtype)
    return torch.where(
        torch.isclose(rounded, changed.to(tensor.dtype), rtol=1e-3, atol=0), rounded, tensor
    )
