"""Tells a decision that rounding flipped from a real fault.

PyTorch is run again with its values disturbed a little. An output that this moves is not decided by
the model at that precision.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pippin.capture.quantized import is_quantizer
from pippin.capture.trace.internals import TorchDispatchMode
from pippin.verification.agreement import Difference
from pippin.verification.metrics import Comparison

_DECIDING = {
    *("lt", "le", "gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "trunc", "frac"),
    *("argmax", "argmin", "remainder", "fmod", "floor_divide", "bucketize"),
}
# These give values and indices. Only the indices can jump.
_RANKING = {
    *("topk", "sort", "max", "min", "kthvalue", "median", "cummax", "cummin"),
    *("max_pool2d_with_indices", "mode"),
}
_PICKS_INDEX = ("argmax", "argmin")
# A few units in the last place of a float32.
_JITTER = 2.0**-21
_LAYERS = ("convolution", "addmm", "mm", "bmm")
_QUANTIZED_KERNELS = ("quantized::", "aten::quantized_", "aten::_fused_moving_avg_obs_fq")
# The width of the noise. A layer rounds its input, its weights and its result.
_LAYER_ROUNDING = 2.0**-8
# About so many of an eight-bit tensor's codes change if it is computed in float16.
_FLIPPED_SHARE = 1 / 16
# An error may be this many times what the noise happened to cause.
_CHANCE, _NOISE_FACTOR = 4, 2
# More than this share of an output is a model that the precision does not suit.
_MOST_EXCUSED, _MOST_TOKENS_EXCUSED = 0.05, 0.125


class _Disturbance(TorchDispatchMode):
    def __init__(self, seed: int, amount: float) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._seed, self._amount = seed, amount
        self.has_acted = False

    def _noise(self, like: Tensor) -> Tensor:
        noise = torch.rand(like.shape, generator=self._generator).to(like)
        return noise.sub_(0.5).mul_(self._amount)


class Nudged(_Disturbance):
    """Moves the operand of each comparison, rounding and ranking by what float16 could."""

    @staticmethod
    def series(tolerance: float) -> list["Nudged"]:
        """Opposite pairs, so that every near-tie is tipped both ways."""
        return [Nudged(seed, sign * tolerance / 2) for seed in range(3) for sign in (1, -1)]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_ranking = _ranks(func)
        if not (is_ranking or _decides(func, kwargs)) or not _was_rounded(args[0]):
            return func(*args, **kwargs)
        x, *rest = args
        self.has_acted = True
        size = x.abs().nan_to_num(0, 0)
        sides = torch.randint(2, x.shape, generator=self._generator)
        given = (
            dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        )
        if self._seed == 0 and x.ndim and isinstance(axis := given.get("dim", -1), int):
            # Neighbours in rank go opposite ways, so that each close pair is sure to swap.
            sides = x.argsort(axis).argsort(axis) % 2
        signs = sides.to(x) * 2 - 1
        nudged = torch.where(x == 0, x, x + signs * self._amount * (size + size.median()))
        result = func(nudged, *rest, **kwargs)
        return (func(*args, **kwargs)[0], result[1]) if is_ranking else result


class Jitter(_Disturbance):
    """Rounds each result as another float32 kernel might, and breaks exact ties at random."""

    @staticmethod
    def series(tolerance: float) -> list["Jitter"]:
        return [Jitter(seed, _JITTER) for seed in range(2)]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self.has_acted = True
        result = func(*args, **kwargs)
        if (_ranks(func) or func.overloadpacket.__name__ in _PICKS_INDEX) and args[0].numel():
            x = args[0].double()
            untied = func(
                x + self._noise(x) * (x.abs().nan_to_num(0, 0) + 1e-9), *args[1:], **kwargs
            )
            return (result[0], untied[1]) if _ranks(func) else untied
        is_float = isinstance(result, Tensor) and result.dtype is torch.float32
        if not is_float or func.is_view or func._schema.is_mutable:
            return result
        # A kernel gives whole numbers exactly.
        is_whole = (result == result.round()) & (result.abs() < 1 << 23)
        return result.where(is_whole, result * (1 + self._noise(result)))


class RoundedLayers(_Disturbance):
    """Moves the result of each layer as float16 weights and operands do."""

    @staticmethod
    def series(tolerance: float) -> list["RoundedLayers"]:
        return [RoundedLayers(seed, _LAYER_ROUNDING) for seed in range(2)]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ not in _LAYERS or not result.is_floating_point():
            return result
        self.has_acted = True
        return result.mul_(self._noise(result).add_(1))


class Requantized(_Disturbance):
    """Moves what each quantizer rounds by what float16 could, so that near-ties change codes."""

    @staticmethod
    def series(tolerance: float) -> list["Requantized"]:
        return [Requantized(seed, sign * _LAYER_ROUNDING) for seed in range(2) for sign in (1, -1)]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        name = func._schema.name
        is_kernel = name.startswith(_QUANTIZED_KERNELS)
        if (is_kernel or is_quantizer(func)) and _is_activation(x := args[0]):
            self.has_acted = True
            args = (x + self._noise(x) * (x.abs() + x.abs().median()), *args[1:])
        result = func(*args, **kwargs or {})
        if not (is_kernel or "avg_pool" in name) or not getattr(result, "is_quantized", False):
            return result
        # An integer kernel rounds within itself, so some of its codes are moved afterwards.
        values, scale = result.dequantize(), result.q_scale()
        steps = (self._noise(values) / self._amount * (1 + _FLIPPED_SHARE)).round() * (values != 0)
        moved = values + steps * scale
        return torch.quantize_per_tensor(moved, scale, result.q_zero_point(), result.dtype)


def _is_activation(x: Any) -> bool:
    return type(x) is Tensor and x.is_floating_point() and bool(x.numel())


MODES = (Nudged, Jitter, RoundedLayers, Requantized)


def _ranks(func: Any) -> bool:
    return func.overloadpacket.__name__ in _RANKING and len(func._schema.returns) == 2


def _was_rounded(x: Any) -> bool:
    """What fp16 holds exactly, such as a mask, is not moved by rounding."""
    return isinstance(x, Tensor) and x.is_floating_point() and not (x.half() == x).all()


def _decides(func: Any, kwargs: dict[str, Any]) -> bool:
    name = func.overloadpacket.__name__
    if name == "_to_copy":
        return not kwargs.get("dtype", torch.float32).is_floating_point
    return name in _DECIDING or is_quantizer(func) or kwargs.get("rounding_mode") is not None


def is_unstable(
    comparison: Comparison, actual: Tensor, jittered: list[Tensor], tolerance: float
) -> bool:
    """Whether PyTorch's own answer hangs on ties or on rounding. That excuses no inf or NaN."""
    if (actual.isfinite().sum() < comparison.expected.isfinite().sum()) and (
        actual.shape == comparison.expected.shape
    ):
        return False
    return any(comparison.difference(other).drift > tolerance for other in jittered)


def without_sensitive(
    difference: Difference,
    comparison: Comparison,
    actual: Tensor,
    rounded: list[Tensor],
    least: float,
) -> Difference:
    """The difference again, leaving out the worst few elements if PyTorch's own move as far.

    A deep network magnifies the rounding of a few tokens or queries a hundredfold. Errors up
    to `least` need no such excuse.
    """
    expected = comparison.expected
    if not rounded or any(other.shape != expected.shape for other in (actual, *rounded)):
        return difference
    errors, _ = comparison.errors(actual)
    moved = torch.stack([comparison.errors(other)[0] for other in rounded]).amax(0)
    # Two runs of noise show which rows are sensitive, though not each element's worst case.
    by_row = moved.amax(-1, keepdim=True) if moved.ndim else moved
    if not moved.max() < math.inf or (errors > (_CHANCE * by_row).clamp(min=least)).any():
        return difference
    errors = errors.flatten()
    worst = errors.topk(int(_MOST_EXCUSED * len(errors)), sorted=False).indices
    mended = actual.float().flatten().index_copy(0, worst, expected.float().flatten()[worst])
    return replace(comparison.difference(mended.view(expected.shape)), sensitive=len(worst))


def within_noise(
    difference: Difference, comparison: Comparison, requantized: list[Tensor]
) -> Difference:
    """The difference, excused if PyTorch's own answer moves about as far when some codes change.

    Each code that flips tips others in the next layer, so that no two kernels agree more closely.
    """
    moved = [comparison.difference(other) for other in requantized]
    drift = max((each.drift for each in moved), default=0)
    if not difference.drift <= _NOISE_FACTOR * drift < math.inf:
        return difference
    return replace(difference, noise=max(each.error for each in moved))


def sensitive_tokens(errors: Tensor, moved: Tensor, limit: float) -> Tensor:
    """The tokens past `limit`, if they are few and all move in PyTorch too. Otherwise none."""
    wrong = errors > limit
    is_few = wrong.sum() <= _MOST_TOKENS_EXCUSED * len(errors)
    return wrong & is_few & (errors <= _CHANCE * moved).logical_or(~wrong).all()


def without_ties(
    difference: Difference,
    comparison: Comparison,
    actual: Tensor,
    nudged: list[Tensor],
    tolerance: float,
    is_natural: bool,
) -> Difference:
    """The difference again, leaving out the elements that differ only by a near-tie.

    On an input that is not natural, such as a constant, every element may be the same near-tie.
    """
    expected = comparison.expected
    if not nudged or any(other.shape != expected.shape for other in (actual, *nudged)):
        return difference
    errors, _ = comparison.errors(actual)
    moved = torch.stack([comparison.errors(other)[0] for other in nudged]).amax(0)
    excused = (errors > tolerance) & (errors <= 2 * moved) & actual.isfinite()
    count = int(excused.sum())
    if not count or (is_natural and count > max(2, _MOST_EXCUSED * expected.numel())):
        return difference
    mended = torch.where(excused, expected.double(), actual.double())
    return replace(comparison.difference(mended), near_ties=count)
