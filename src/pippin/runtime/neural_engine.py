"""The Neural Engine's reported numerics, laid over the portable runtime's fp16 kernels.

The sources are those of the rules in `docs/rules.md`. None of this was measured by Pippin.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.package.flow import SLICES
from pippin.package.program import Operation, tensor_type
from pippin.package.types import DType
from pippin.runtime.ops.registry import Kernel

LARGEST_PRODUCT = 32752.0
LARGEST_SLICED = 4094.0
"""Before the A16, for a slice that does not start at the start of the last axis."""
# The largest number that fp16 holds only as a subnormal.
_FLUSHED = 2.0**-14 - 2.0**-24
_PRODUCTS = ("linear", "conv", "conv_transpose", "matmul", "einsum")
_FLUSHING = ("mul", "square", "pow", "real_div", "reduce_sum_square", "reduce_mean")
# Straight lines between knots this far apart give the reported errors: up to 0.015 for SiLU, with
# 0.001 near zero, and 0.006 for GELU.
_KNOT_STEPS = {"silu": 0.5, "gelu": 0.25}
COARSE_OPS = tuple(_KNOT_STEPS)


def largest_result(op: Operation) -> float | None:
    """The magnitude past which it gives infinity, if that is less than fp16's largest."""
    if op.type in _PRODUCTS:
        return LARGEST_PRODUCT
    if op.type not in SLICES or not (rank := len(tensor_type(op.operand("x")).shape)):
        return None
    if op.type == "split":
        is_offset = op.literal("axis", 0) % rank == rank - 1
    else:
        is_offset = op.literal("begin", [0])[-1] and not op.literal("begin_mask", [False])[-1]
    return LARGEST_SLICED if is_offset else None


def emulated(op: Operation, kernel: Kernel) -> Kernel:
    if not op.outputs or getattr(op.outputs[0].type, "dtype", None) is not DType.FP16:
        return kernel
    function = kernel.function
    if op.type in COARSE_OPS:
        function = functools.partial(_interpolated, function, _KNOT_STEPS[op.type])
    if op.type in _PRODUCTS:  # Their results are new, and may be large.
        function = _then(function, lambda x: torch.hardshrink(x, _FLUSHED, out=x))
    if op.type in _FLUSHING:
        function = _then(function, lambda x: F.hardshrink(x, _FLUSHED))
    if limit := largest_result(op):
        saturate = functools.partial(_saturated, limit=limit)
        function = _then(
            function, (lambda xs: [*map(saturate, xs)]) if kernel.several else saturate
        )
    return replace(kernel, function=function)


def _then(first: Callable[..., Any], second: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *arguments: second(first(*arguments))


def _saturated(x: Tensor, limit: float) -> Tensor:
    if not x.numel() or max(abs(extreme) for extreme in x.aminmax()) <= limit:
        return x
    return torch.where(x.abs() > limit, x * torch.inf, x)


def _interpolated(function: Callable[..., Tensor], step: float, x: Tensor, *options: Any) -> Tensor:
    table = _table(function, step, options, x.device)
    bits = x.half().contiguous().view(-1).view(torch.uint16)
    return table.index_select(0, bits.int()).view(x.shape)


@functools.cache
def _table(function: Callable[..., Tensor], step: float, options: tuple, device: Any) -> Tensor:
    """The result for every fp16 value, by its bits."""
    x = torch.arange(1 << 16, device=device).to(torch.uint16).view(torch.float16).float()
    left = (x / step).floor() * step
    between = function(left, *options).lerp(function(left + step, *options), (x - left) / step)
    return between.where(x.isfinite(), function(x, *options)).half()
