"""How far one tensor is from another, with each piece and channel judged at its own scale."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pippin.verification.agreement import POOR_KL, Difference

_FEWEST_SAME_CHOICES = 0.5
COLLAPSED_KL = 1.5
COLLAPSED_ERROR = 0.5
"""Compression is meant to lose something. Past these, the outputs are those of another model."""

# Larger values mark masked entries. Left in, they would hide any error in the rest.
_LARGEST_ORDINARY = 1e4
# A float32 output smaller than this is rounding noise around zero. One in float16 has underflowed.
SMALLEST_SCALE = 1e-5
# Fewer values than this may all be near zero by chance, and so say little of their scale.
_MANY = 16
# A channel's scale is this many times its own size, since it shares its errors with the others.
_CHANNEL_SLACK = 2
# Beside values of about 1, no part has a scale below this.
_LEAST_SHARE = 1e-2
_LARGEST_WHOLE = 1 << 22


class Comparison:
    """Compares tensors with one expected value. Its NaNs are no answer, and are left out."""

    def __init__(
        self,
        name: str,
        expected: Tensor,
        pieces: Tensor | None = None,
        *,
        others: Sequence[Tensor] = (),
        is_fine: bool = True,
        smallest_scale: float = SMALLEST_SCALE,
    ) -> None:
        """
        Args:
            pieces: The number of the joined piece that each element is from. It broadcasts.
            others: The same output on like inputs, which give the scale of a small piece.
            is_fine: Whether each channel has a scale of its own.
        """
        self._name, self.expected, self._is_fine = name, expected, is_fine
        self._smallest_scale = smallest_scale
        self._others = [other for other in others if other.shape == expected.shape]
        self._pieces = torch.zeros([1] * expected.ndim, dtype=torch.long)
        if pieces is not None and pieces.ndim == expected.ndim:
            fits = all(n in (1, size) for n, size in zip(pieces.shape, expected.shape, strict=True))
            self._pieces = pieces if fits else self._pieces

    def difference(self, actual: Tensor) -> Difference:
        expected = self.expected
        if actual.shape != expected.shape:
            detail = f"has shape {tuple(actual.shape)} and should have {tuple(expected.shape)}"
            return Difference(self._name, math.inf, math.inf, detail)
        if not expected.numel():
            return Difference(self._name, 0.0, 0.0)
        errors, error = self.errors(actual)
        index = torch.unravel_index(errors.argmax(), errors.shape)
        detail = (
            f"holds {actual[index].item():.7g} at {[int(i) for i in index]} and should hold"
            f" {expected[index].item():.7g}"
        )
        if math.isfinite(error):
            detail += f" (relative error {error:.2g} in all)"
        return Difference(self._name, error, errors[index].item(), detail)

    def errors(self, actual: Tensor) -> tuple[Tensor, float]:
        """Each element's relative error, and the root-mean-square one of the worst piece."""
        if not self.expected.is_floating_point():
            wrong = actual.double() != self.expected.double()
            return torch.where(wrong, math.inf, 0.0), math.inf if wrong.any() else 0.0
        expected = self.expected.float()
        gap = actual.to(torch.float32, copy=True).sub_(expected).abs_()
        if not gap.sum().isfinite():
            gap.nan_to_num_(math.inf, math.inf)
            gap.masked_fill_((actual == expected) | expected.isnan(), 0)
        size = expected.abs().nan_to_num_(0, 0)
        if gap.max() >= 0.5:
            gap.masked_fill_(self._holds_integers(size) & (gap >= 0.5), math.inf)

        is_marker = _markers(size)
        ordinary = size if is_marker is None else size.masked_fill(is_marker, 0)
        counted = None if is_marker is None else ~is_marker
        whole = float(_rms(ordinary, self._pieces.new_zeros([1] * size.ndim), counted))
        least = _LEAST_SHARE * min(whole, 1)
        if actual.dtype is not torch.float16 or not whole:
            least = max(least, self._smallest_scale if whole else SMALLEST_SCALE)
        scale = self._piece_scales(ordinary, counted).clamp(min=least)
        plain = gap if is_marker is None else gap.masked_fill(is_marker, 0)
        error = float((_rms(plain, self._pieces, counted) / scale).max())
        if self._is_fine:
            scale = _with_channels(scale, ordinary).clamp(min=least)
        return gap.div_(size.add_(scale)), error

    def _piece_scales(self, size: Tensor, counted: Tensor | None) -> Tensor:
        own = _rms(size, self._pieces, counted)
        count = _totals(size.new_ones(()).expand(size.shape), self._pieces)
        for other in self._others if count.min() < _MANY else ():
            like = other.float().abs().nan_to_num(0, 0)
            if _markers(like) is None:
                own = torch.where(count < _MANY, own.maximum(_rms(like, self._pieces)), own)
        return own

    def _holds_integers(self, size: Tensor) -> Tensor:
        """Whether each element is in a piece, or a column, of ids or counts."""
        is_other = ((size != size.floor()) | (size > _LARGEST_WHOLE)).float()
        in_piece = _totals(is_other, self._pieces) == 0
        is_table = size.ndim > 1 and size.numel() >= 2 * size.shape[-1]
        return in_piece | (is_other.flatten(0, -2).sum(0) == 0) if is_table else in_piece


def _markers(size: Tensor) -> Tensor | None:
    """Which values mark masked entries, if any do."""
    if size.max() < _LARGEST_ORDINARY:
        return None
    is_large = size >= _LARGEST_ORDINARY
    stand_out = not is_large.all() and size[is_large].min() >= 10 * size[~is_large].max()
    return is_large if stand_out else None


def _with_channels(scale: Tensor, size: Tensor) -> Tensor:
    """Lowers the scale along every axis. A slice of mostly zeros, as from a ReLU, sets none."""
    is_nonzero = None if size.all() else size > 0
    for axis, length in enumerate(size.shape):
        if length > 1 and (count := size.numel() // length) >= _MANY:
            others = [other for other in range(size.ndim) if other != axis]
            norms = torch.linalg.vector_norm(size, dim=others, keepdim=True)
            if is_nonzero is None:
                own = norms / math.sqrt(count)
            else:
                nonzero = is_nonzero.sum(others, keepdim=True)
                own = (norms / nonzero.sqrt()).where(nonzero >= max(_MANY, count / 2), math.inf)
            scale = scale.minimum(own * _CHANNEL_SLACK)
    return scale


def _totals(values: Tensor, pieces: Tensor) -> Tensor:
    """For each entry of `pieces`, the sum of the values of its piece."""
    sums = values.sum_to_size(pieces.shape).double()
    return pieces.flatten().bincount(sums.flatten())[pieces]


def _rms(values: Tensor, pieces: Tensor, counted: Tensor | None = None) -> Tensor:
    peak = float(values.max())
    # Squares of the largest and the smallest floats are out of range.
    unit = peak if 0 < peak < math.inf else 1.0
    count = values.new_ones(()).expand(values.shape) if counted is None else counted.float()
    mean_square = _totals((values / unit).square_(), pieces) / _totals(count, pieces).clamp(min=1)
    return (mean_square.sqrt() * unit).float()


def has_collapsed(kl: float, same_choice: float) -> bool:
    """Whether a language model has become another. In a flat distribution the top says little."""
    return not kl < COLLAPSED_KL or (same_choice < _FEWEST_SAME_CHOICES and kl > POOR_KL)


def kl_divergences(actual: Tensor, expected: Tensor) -> Tensor:
    """For each row of logits, in nats."""
    wanted, got = expected.float().log_softmax(-1), actual.float().log_softmax(-1)
    return torch.linalg.vecdot(wanted.exp(), (wanted - got).masked_fill_(wanted.isneginf(), 0))


def logit_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each row, relative to its spread, and beyond what storing it in fp16 costs."""
    rounding = (expected.half().float() - expected).nan_to_num(0, 0, 0).norm(dim=-1)
    actual, expected = (x - x.mean(-1, keepdim=True) for x in (actual, expected))
    error = ((actual - expected).norm(dim=-1) - rounding).clamp(min=0)
    return error / expected.norm(dim=-1).clamp(min=1e-6)
