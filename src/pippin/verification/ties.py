"""Tells a comparison that rounding flipped from a real fault.

PyTorch is run again with the operands of each comparison, rounding and ranking nudged either way.
An output that the nudges move is not decided by the model at this precision.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pippin.capture.trace.internals import TorchDispatchMode
from pippin.verification.agreement import Difference, compare, element_errors

_DECIDING = {
    *("lt", "le", "gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "trunc", "frac"),
    *("argmax", "argmin", "remainder", "fmod", "floor_divide", "bucketize"),
}
# These give values and indices. Only the indices can jump.
_RANKING = {
    *("topk", "sort", "max", "min", "kthvalue", "median", "cummax", "cummin"),
    "max_pool2d_with_indices",
}
# More than this share of an output is a model that the precision does not suit.
_MOST_EXCUSED = 0.05


class Nudged(TorchDispatchMode):
    def __init__(self, seed: int, amount: float) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._amount = amount
        self.has_nudged = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_ranking = func.overloadpacket.__name__ in _RANKING and len(func._schema.returns) == 2
        if not (is_ranking or _decides(func, kwargs)) or not _was_rounded(args[0]):
            return func(*args, **kwargs)
        x, *rest = args
        self.has_nudged = True
        size = x.abs().nan_to_num(0, 0)
        signs = torch.randint(2, x.shape, generator=self._generator).to(x) * 2 - 1
        nudged = torch.where(x == 0, x, x + signs * self._amount * (size + size.median()))
        result = func(nudged, *rest, **kwargs)
        return (func(*args, **kwargs)[0], result[1]) if is_ranking else result


def _was_rounded(x: Any) -> bool:
    """What fp16 holds exactly, such as a mask, is not moved by rounding."""
    return isinstance(x, Tensor) and x.is_floating_point() and not (x.half() == x).all()


def nudges(tolerance: float) -> list[Nudged]:
    """Opposite pairs, so that every near-tie is tipped both ways."""
    return [Nudged(seed, sign * tolerance / 2) for seed in range(3) for sign in (1, -1)]


def _decides(func: Any, kwargs: dict[str, Any]) -> bool:
    name = func.overloadpacket.__name__
    if name == "_to_copy":
        return not kwargs.get("dtype", torch.float32).is_floating_point
    return name in _DECIDING or kwargs.get("rounding_mode") is not None


def without_ties(
    difference: Difference, actual: Tensor, expected: Tensor, nudged: list[Tensor], tolerance: float
) -> Difference:
    """The difference again, leaving out the elements that differ only by a near-tie."""
    if any(other.shape != expected.shape for other in (actual, *nudged)):
        return difference
    errors, _ = element_errors(actual, expected)
    moved = torch.stack([element_errors(other, expected)[0] for other in nudged]).amax(0)
    excused = (errors > tolerance) & (errors <= 2 * moved)
    count = int(excused.sum())
    if not 0 < count <= max(2, _MOST_EXCUSED * expected.numel()):
        return difference
    mended = torch.where(excused, expected.double(), actual.double())
    return replace(compare(difference.output, mended, expected), near_ties=count)
