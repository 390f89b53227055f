"""Fourier transforms, as products with DFT matrices. A long one is factored into short ones."""

import functools
import math
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, ops

from pippin.lowering import formulas, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.indices import positions
from pippin.lowering.ops.complex import join, on_complex, split
from pippin.lowering.ops.products import matmul
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Ops, Size, Value, floor_divide, is_static
from pippin.package.types import DType

aten = ops.aten

# A real part, and an imaginary part unless that is zero.
Parts = list[Value]

_LONGEST_UNFACTORED = 512
LONGEST_MATRIX = 4096
"""The limit for a prime factor of the length, and for a flexible length."""


@lowers(aten._fft_c2c, pairs=True)
def complex_to_complex(b: Builder, z: Value, dims: list[int], norm: int, forward: bool) -> Value:
    with b.exact():
        return join(*_over_axes(split(z), dims, norm, -1 if forward else 1))


@lowers(aten._fft_r2c, pairs=True)
def real_to_complex(b: Builder, x: Value, dims: list[int], norm: int, onesided: bool) -> Value:
    *others, last = dims
    with b.exact():
        z = _along([x], last, x.shape[last], b.result.shape[last], norm, -1)
        return join(*_over_axes(z, others, norm, -1))


@lowers(aten._fft_c2r, pairs=True)
def complex_to_real(b: Builder, pair: Value, dims: list[int], norm: int, length: Size) -> Value:
    """A bin with a mirror image counts twice, and the real part of the sum is the signal."""
    *others, last = dims
    with b.exact():
        z = _over_axes(split(pair), others, norm, 1)
        z = [shapes.narrow(part, last, 0, floor_divide(length, 2) + 1) for part in z]
        bins = positions(z[0], last)
        counts = b.where((bins > 0) & (bins * 2 < length), 2.0, 1.0)
        return _along([part * counts for part in z], last, length, length, norm, 1)[0]


def _over_axes(z: Parts, dims: list[int], norm: int, sign: int) -> Parts:
    for dim in dims:
        z = _along(z, dim, z[0].shape[dim], z[0].shape[dim], norm, sign)
    return z


def _along(z: Parts, dim: int, length: Size, bins: Size, norm: int, sign: int) -> Parts:
    """Transforms one axis. PyTorch's `norm` of 0, 1 or 2 divides by length ** (norm / 2)."""
    spectrum = _transform([shapes.transpose(part, dim, -1) for part in z], length, bins, sign)
    scale = length ** (-norm / 2) if is_static(length) else _flexible_scale(z[0], length, norm)
    return [shapes.transpose(part * scale, dim, -1) for part in spectrum]


def _flexible_scale(x: Value, length: Size, norm: int) -> Value | int:
    return x.builder.elementwise("pow", length, -norm / 2) if norm else 1


def _transform(z: Parts, length: Size, bins: Size, sign: int) -> Parts:
    """The first `bins` of the DFT of the last axis, taken as padded with zeros to `length`."""
    b, (*batch, given) = z[0].builder, z[0].shape
    if is_static(length) and length > _LONGEST_UNFACTORED:
        factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if factor > 1:
            padding = b.full((*batch, length - given), 0, DType.FP32) if given < length else None
            whole = [part if padding is None else shapes.concat([part, padding], -1) for part in z]
            return [shapes.narrow(part, -1, 0, bins) for part in _factored(whole, factor, sign)]
    if not b.sizes.is_at_most(length, LONGEST_MATRIX):
        subject = "has a prime factor" if is_static(length) else "is flexible, and can be"
        raise Unsupported(
            f"the transform's length {subject} above {LONGEST_MATRIX}",
            "Pad the signal to a fixed length with small factors, such as a power of 2.",
        )
    return _times(z, _roots(b, given, bins, length, sign), lambda x, y: matmul(b, x, y))


def _factored(z: Parts, rows: int, sign: int) -> Parts:
    """Cooley and Tukey: transform the columns, turn each entry, then transform the rows."""
    b, shape = z[0].builder, z[0].shape
    count, columns = math.prod(shape[:-1]), shape[-1] // rows

    def flipped(parts: Parts) -> Parts:
        return [shapes.transpose(part, 1, 2) for part in parts]

    z = flipped([shapes.reshape(part, (count, rows, columns)) for part in z])
    z = _times(_transform(z, rows, rows, sign), _roots(b, columns, rows, shape[-1], sign))
    z = flipped(_transform(flipped(z), columns, columns, sign))
    return [shapes.reshape(part, shape) for part in z]


def _times(z: Parts, w: Parts, product: Callable[[Value, Value], Value] = operator.mul) -> Parts:
    real, imaginary = (product(z[0], part) for part in w)
    if len(z) == 1:
        return [real, imaginary]
    return [real - product(z[1], w[1]), imaginary + product(z[1], w[0])]


def _roots(b: Ops, rows: Size, columns: Size, length: Size, sign: int) -> Parts:
    """exp(sign 2 pi i row column / length). Whole turns are dropped in integers, exactly."""
    if not is_static(rows, columns, length):
        steps = shapes.unsqueeze(b.iota(rows), 1) * b.iota(columns)
        angles = formulas.modulo(steps, length) / length * (sign * math.tau)
        return [b.unary("cos", angles), b.unary("sin", angles)]

    def compute(wave: Callable[[Tensor], Tensor]) -> Tensor:
        steps = torch.outer(torch.arange(rows), torch.arange(columns)) % length
        values = wave(steps.double() * (sign * math.tau / length))
        # A real bin must have no imaginary part at all, or its angle may flip.
        return values.masked_fill(values.abs() < 1e-12, 0).float()

    return [
        b.lazy(functools.partial(compute, wave), DType.FP32, (rows, columns))
        for wave in (torch.cos, torch.sin)
    ]


def _window(window: Tensor | None, length: int | None, n_fft: int, like: Tensor) -> Tensor:
    if window is None:
        window = torch.ones(length or n_fft, dtype=like.dtype.to_real(), device=like.device)
    margin = n_fft - len(window)
    return F.pad(window, (margin // 2, margin - margin // 2))


@on_complex(aten.stft.default)
@decomposes(aten.stft.default)
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if align_to_window:
        return NotImplemented
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * _window(window, win_length, n_fft, x)
    transform = torch.fft.fft if frames.is_complex() or onesided is False else torch.fft.rfft
    spectrum = transform(frames, norm="ortho" if normalized else None).mT
    is_complex = frames.is_complex() if return_complex is None else return_complex
    return spectrum if is_complex else torch.view_as_real(spectrum)


@on_complex(aten.istft)
def istft(
    z: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    hop, window = hop_length or n_fft // 4, _window(window, win_length, n_fft, z)
    transform = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = transform(z.mT, n_fft, norm="ortho" if normalized else None) * window
    start = n_fft // 2 if center else 0
    whole = n_fft + hop * (z.shape[-1] - 1)
    stop = whole - start if length is None else torch.sym_min(start + length, whole)
    envelope = _overlap_add((window * window).expand(z.shape[-1], n_fft), hop)
    signal = _overlap_add(frames, hop)[..., start:stop] / envelope[start:stop]
    return signal if length is None else F.pad(signal, (0, start + length - stop))


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    pieces = F.pad(frames, (0, -frames.shape[-1] % hop)).split(hop, -1)
    delayed = [F.pad(piece, (0, 0, i, len(pieces) - 1 - i)) for i, piece in enumerate(pieces)]
    return functools.reduce(torch.add, delayed).flatten(-2)
