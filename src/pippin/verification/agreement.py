"""How close a package's outputs are to PyTorch's."""

import math
from dataclasses import dataclass, field
from types import EllipsisType

import torch
from torch import Tensor

HALF_TOLERANCE = 1e-2
FULL_TOLERANCE = 5e-4
# One element may be this many times further off than the output as a whole.
_PEAK_ALLOWANCE = 5
# Larger values mark masked entries. Left in, they would hide any error in the rest.
_LARGEST_ORDINARY = 1e4
# A float32 output smaller than this is rounding noise around zero. One in float16 has underflowed.
_SMALLEST_SCALE = 1e-5
_CACHED_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Difference:
    """One output of one call. Errors are relative, and infinite where integers or shapes differ."""

    output: str
    error: float
    """The root-mean-square error, over the root mean square of PyTorch's output."""
    peak_error: float
    """The worst element's error, over its own size plus that root mean square."""
    detail: str = ""
    call: str = ""
    near_ties: int = 0
    """Elements left out because they follow from a comparison that rounding can flip."""

    @property
    def excess(self) -> float:
        return max(self.error, self.peak_error / _PEAK_ALLOWANCE)

    def __str__(self) -> str:
        what = self.detail or f"has relative error {self.error:.2g}"
        return f"{self.output} {what}" + (f", on {self.call}" if self.call else "")


@dataclass
class Agreement:
    """The outcome of running a package beside PyTorch."""

    tolerance: float
    calls: int = 0
    differences: list[Difference] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Calls that could not be tried, with the reason."""
    against: str = "PyTorch"

    @property
    def worst(self) -> Difference:
        return max(self.differences, key=lambda found: found.excess, default=Difference("", 0, 0))

    @property
    def matches(self) -> bool:
        return self.worst.excess <= self.tolerance

    def __str__(self) -> str:
        error = max((found.error for found in self.differences), default=0)
        text = f"matches {self.against} on {self.calls} call{'s' * (self.calls != 1)}"
        text += f", relative error {error:.1e} (limit {self.tolerance:.0e})"
        if ties := sum(found.near_ties for found in self.differences):
            text += f", apart from {ties} near-ties"
        return "; ".join([text, *(f"not tried: {reason}" for reason in self.skipped)])


def element_errors(actual: Tensor, expected: Tensor) -> tuple[Tensor, float]:
    """Each element's relative error, and the whole's. Where PyTorch gives NaN, anything goes."""
    if not expected.is_floating_point():
        wrong = actual.double() != expected.double()
        return torch.where(wrong, math.inf, 0.0), math.inf if wrong.any() else 0.0
    expected = expected.float()
    gap = actual.to(torch.float32, copy=True).sub_(expected).abs_()
    if not gap.sum().isfinite():
        gap.nan_to_num_(math.inf, math.inf).masked_fill_((actual == expected) | expected.isnan(), 0)
    size = expected.abs().nan_to_num_(0, 0)
    ordinary = _unmarked(size)
    scale = _rms(size[ordinary])
    scale = scale if actual.dtype is torch.float16 and scale else max(scale, _SMALLEST_SCALE)
    whole = _rms(gap[ordinary]) / scale
    return gap.div_(size.add_(scale)), whole


def _unmarked(size: Tensor) -> Tensor | EllipsisType:
    """An index that leaves out the values that mark masked entries."""
    if not size.numel() or size.max() <= _LARGEST_ORDINARY:
        return ...
    is_marker = size > _LARGEST_ORDINARY
    stand_out = not is_marker.all() and size[is_marker].min() >= 10 * size[~is_marker].max()
    return ~is_marker if stand_out else ...


def compare(output: str, actual: Tensor, expected: Tensor) -> Difference:
    if actual.shape != expected.shape:
        detail = f"has shape {tuple(actual.shape)} and should have {tuple(expected.shape)}"
        return Difference(output, math.inf, math.inf, detail)
    if not expected.numel():
        return Difference(output, 0.0, 0.0)
    errors, error = element_errors(actual, expected)
    index = torch.unravel_index(errors.argmax(), errors.shape)
    detail = (
        f"holds {actual[index].item():.6g} at {[int(i) for i in index]} and should hold"
        f" {expected[index].item():.6g}"
    )
    if math.isfinite(error):
        detail += f" (relative error {error:.2g} in all)"
    return Difference(output, error, errors.max().item(), detail)


def _rms(values: Tensor) -> float:
    pieces = values.flatten().split(_CACHED_ELEMENTS)
    norms = (torch.linalg.vector_norm(piece, dtype=torch.float64).item() for piece in pieces)
    return math.hypot(*norms) / math.sqrt(max(values.numel(), 1))
