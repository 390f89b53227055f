"""Inputs to verify with: some like the example, and the extremes that an app will send."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.package.signature import Pixels
from pippin.verification.agreement import Kind

_LOUDER, QUIETER = 8, 10_000
_LARGE_INTEGER = 25_000
_MOST_VARIED_ALONE = 4


class Role(Enum):
    SIGNAL = auto()
    """Floats, or integers that are only computed with."""
    IMAGE = auto()
    TOKENS = auto()
    """Rows of an embedding."""
    MASK = auto()
    INDICES = auto()
    """Positions, lengths and whatever else is valid only as the example has it."""


@dataclass(frozen=True)
class Input:
    value: Tensor
    role: Role
    vocabulary: int = 0
    pixels: Pixels | None = None


Inputs = Mapping[str, Input]
Change = Callable[[Input, torch.Generator], Tensor]


class Stress(NamedTuple):
    title: str
    kind: Kind
    role: Role
    change: Change


def is_mask(tensor: Tensor) -> bool:
    """Zeros and ones, or zeros and the huge negative values of an additive mask."""
    if tensor.is_complex():
        return False
    values = tensor.double()
    return bool(((values == 0) | (values == 1) | (values <= -1e4)).all())


def resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % old)
    return tensor


def similar(example: Inputs, shapes: Mapping[str, Sequence[int]], seed: int) -> dict[str, Input]:
    """Stays within what the example shows to be valid: its signs, zeros, indices and masks."""
    random = torch.Generator().manual_seed(seed)
    sized = {name: replace(x, value=resized(x.value, shapes[name])) for name, x in example.items()}
    return {name: replace(x, value=_other_values(x, random)) for name, x in sized.items()}


def stressed(inputs: Inputs, is_cheap: bool) -> Iterator[tuple[Stress, dict[str, Tensor]]]:
    """The values that each stress changes. With `is_cheap` there are more, on single inputs too."""
    random = torch.Generator().manual_seed(0)
    for stress in (*_ALWAYS, *(_IF_CHEAP if is_cheap else ())):
        names = [name for name, each in inputs.items() if each.role is stress.role]
        is_divisible = is_cheap and stress in _ALWAYS and 1 < len(names) <= _MOST_VARIED_ALONE
        for group in [names, *([name] for name in names if is_divisible)]:
            made = {
                name: _like(stress.change(inputs[name], random), inputs[name]) for name in group
            }
            if any(not torch.equal(value, inputs[name].value) for name, value in made.items()):
                yield stress, made


def picture(shape: Sequence[int], random: torch.Generator) -> Tensor:
    """Pixels with patches at several scales, which a network takes more like a photo than noise."""
    layers = [
        weight * F.interpolate(torch.rand(*shape[:2], n, n, generator=random), shape[2:], mode=mode)
        for n, weight, mode in ((3, 4, "bicubic"), (12, 2, "nearest"), (64, 1, "bilinear"))
    ]
    return (torch.stack(layers).sum(0) * 255 / 7).clamp(0, 255).round()


def _like(values: Tensor, x: Input) -> Tensor:
    """In the input's own terms: pixels are scaled as the model takes them, and integers clamped."""
    if x.pixels:
        scale, bias = torch.tensor([x.pixels.scale, x.pixels.bias])[..., None, None]
        values = (values * scale + bias).reshape(x.value.shape)
        values = values if _is_real(x.value) else values.round()
    elif not (_is_real(x.value) or x.value.dtype is torch.bool):
        limits = torch.iinfo(x.value.dtype if x.value.itemsize < 4 else torch.int32)
        values = values.double().round().clamp(limits.min, limits.max)
    return values.to(x.value.dtype)


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _other_values(x: Input, random: torch.Generator) -> Tensor:
    value = x.value
    if x.role is Role.MASK:
        return _padded(value)
    if x.role is Role.IMAGE:
        return _like(picture((1, 1, *value.shape)[-4:], random), x)
    if not _is_real(value) or (value.any() and not value.is_complex() and _is_whole(value)):
        return value.roll(1, -1) if value.ndim else value
    noise = torch.rand(value.shape, generator=random)
    # A placeholder such as `torch.zeros` shows nothing of the model.
    return (value * (1 - noise / 2) if value.any() else noise).to(value.dtype)


def _is_whole(value: Tensor) -> bool:
    """Whether these floats are ids or counts, and not a placeholder such as `torch.ones`."""
    return bool((value == value.round()).all() and value.abs().max() > 1)


def _padded(mask: Tensor) -> Tensor:
    """A tokenizer's mask of all ones shows nothing of what the model does with padding."""
    if mask.ndim != 2 or not (mask == 1).all():
        return mask
    padded = mask.clone()
    padded[-1:, mask.shape[1] - mask.shape[1] // 4 :] = 0
    return padded


def _all_padding(x: Input, _: torch.Generator) -> Tensor:
    is_additive = x.value.is_floating_point() and x.value.numel() and x.value.min() < 0
    return torch.full_like(x.value, x.value.min().item() if is_additive else 0)


def _wide(x: Input) -> Tensor:
    return x.value if _is_real(x.value) else x.value.double()


def _size(x: Input) -> Tensor:
    """Its root mean square."""
    return _wide(x).abs().double().nan_to_num(0, 0).square().mean().sqrt()


def _noise(x: Input, random: torch.Generator) -> Tensor:
    noise = torch.randn(x.value.shape, generator=random) * _size(x)
    return noise if x.value.is_complex() or (x.value < 0).any() else noise.abs()


def _impulses(x: Input, random: torch.Generator) -> Tensor:
    return 4 * _wide(x) * (torch.rand(x.value.shape, generator=random) < 0.1)


def _tone(x: Input, _: torch.Generator) -> Tensor:
    """Its spectrum has a far wider range than that of noise."""
    steps = torch.arange(x.value.numel(), dtype=torch.float64).view(x.value.shape)
    return (steps * 0.17).sin() * _size(x)


def _tokens(x: Input, random: torch.Generator) -> Tensor:
    return torch.randint(x.vocabulary, x.value.shape, generator=random)


def _large_integers(x: Input, random: torch.Generator) -> Tensor:
    if _is_real(x.value):
        return x.value
    return torch.randint(_LARGE_INTEGER, x.value.shape, generator=random)


def _plain(level: float) -> Change:
    return lambda x, _: torch.full(x.value.shape, level)


def _times(factor: float) -> Change:
    return lambda x, _: _wide(x) * factor


def _speckles(x: Input, random: torch.Generator) -> Tensor:
    return torch.randint(2, x.value.shape, generator=random) * 255.0


_ALWAYS = (
    Stress("zeros", Kind.EXTREME, Role.SIGNAL, _plain(0)),
    Stress(f"{QUIETER:,} times quieter", Kind.EXTREME, Role.SIGNAL, _times(1 / QUIETER)),
    Stress(f"{_LOUDER} times louder", Kind.LOUD, Role.SIGNAL, _times(_LOUDER)),
    Stress("black", Kind.EXTREME, Role.IMAGE, _plain(0)),
    Stress("full contrast", Kind.LOUD, Role.IMAGE, _speckles),
    Stress("random tokens", Kind.EXTREME, Role.TOKENS, _tokens),
    Stress("all padding", Kind.MEANINGLESS, Role.MASK, _all_padding),
)
_IF_CHEAP = (
    Stress("constants", Kind.EXTREME, Role.SIGNAL, lambda x, _: _size(x).expand(x.value.shape)),
    Stress("constants", Kind.EXTREME, Role.SIGNAL, _plain(1)),
    Stress("quieter", Kind.EXTREME, Role.SIGNAL, _times(0.01)),
    Stress("other signs", Kind.EXTREME, Role.SIGNAL, _times(-1)),
    Stress("impulses", Kind.EXTREME, Role.SIGNAL, _impulses),
    Stress("a tone", Kind.EXTREME, Role.SIGNAL, _tone),
    Stress("noise", Kind.EXTREME, Role.SIGNAL, _noise),
    Stress("noise", Kind.LOUD, Role.SIGNAL, lambda x, random: 4 * _noise(x, random)),
    Stress("noise", Kind.LOUD, Role.SIGNAL, lambda x, random: 4 * _noise(x, random).abs()),
    Stress("large integers", Kind.EXTREME, Role.SIGNAL, _large_integers),
    Stress("white", Kind.EXTREME, Role.IMAGE, _plain(255)),
    Stress("random tokens", Kind.EXTREME, Role.TOKENS, _tokens),
    Stress("one token repeated", Kind.EXTREME, Role.TOKENS, _plain(0)),
)
