"""Noise. Every distribution is made from Core ML's uniform and normal numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, ops

from pippin.capture.trace.recorder import NOISE_AS_INPUT
from pippin.lowering import shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Size, Value

aten = ops.aten

# Uniform numbers have so many bits, and can tell apart no more integers.
_MOST_INTEGERS = 1 << 24
_TINY = torch.finfo(torch.float32).tiny

DISTRIBUTIONS: dict[Any, Callable[..., Tensor]] = {}
"""Each of PyTorch's samplers, in terms of `rand` and `randn`."""


@lowers(aten.rand.default, aten.randn.default, fold=False)
def draw(b: Builder, size: Sequence[Size]) -> Value:
    is_uniform = b.node.target is aten.rand.default
    settings = {"low": 0.0, "high": 1.0} if is_uniform else {"mean": 0.0, "stddev": 1.0}
    shape = list(b.result.shape) or [1]
    with b.exact():
        op_type = "random_uniform" if is_uniform else "random_normal"
        return shapes.reshape(b.emit(op_type, shape=shape, sized=shape, **settings), b.result.shape)


@lowers(aten.poisson, aten.binomial, aten._standard_gamma, aten._sample_dirichlet, fold=False)
def sample(b: Builder, *_: Any) -> Any:
    raise Unsupported(
        "it draws random numbers from a distribution that Core ML lacks", NOISE_AS_INPUT
    )


def _distribution(*samplers: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def sampler(*args: Any, dtype: Any = None, **others: Any) -> Tensor:
            named = {name: item for name, item in others.items() if name in ("p", "replacement")}
            drawn = function(*args, **named)
            return drawn if dtype is None else drawn.to(dtype)

        DISTRIBUTIONS.update(dict.fromkeys(samplers, sampler))
        return decomposes(*samplers)(sampler)

    return register


@_distribution(aten.rand.generator)
def _rand(size: Sequence[int]) -> Tensor:
    return torch.rand(size)


@_distribution(aten.randn.generator)
def _randn(size: Sequence[int]) -> Tensor:
    return torch.randn(size)


@_distribution(aten.rand_like, aten.uniform)
def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return (torch.rand(x.shape) * (high - low) + low).to(x.dtype)


@_distribution(aten.randn_like, aten.normal_functional)
def _normal_like(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    if x.is_complex():
        return torch.view_as_complex(torch.randn(*x.shape, 2) * (std / math.sqrt(2))) + mean
    return (torch.randn(x.shape) * std + mean).to(x.dtype)


@_distribution(aten.normal)
def _normal(mean: Any, std: Any = 1.0, size: Sequence[int] | None = None) -> Tensor:
    given = (x.shape for x in (mean, std) if isinstance(x, Tensor))
    return torch.randn(torch.broadcast_shapes(*given) if size is None else size) * std + mean


@_distribution(aten.log_normal)
def _log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return _normal_like(x, mean, std).exp()


@_distribution(aten.exponential)
def _exponential(x: Tensor, rate: float = 1.0) -> Tensor:
    return (torch.rand(x.shape).clamp(min=_TINY).log() / -rate).to(x.dtype)


@_distribution(aten.geometric)
def _geometric(x: Tensor, p: float) -> Tensor:
    return _exponential(x.float(), -math.log1p(-p)).ceil().to(x.dtype)


@_distribution(aten.cauchy)
def _cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return _uniform(x, -math.pi / 2, math.pi / 2).tan() * sigma + median


@_distribution(aten.bernoulli)
def _bernoulli(x: Tensor, p: Tensor | float | None = None) -> Tensor:
    return (torch.rand(x.shape) < (x if p is None else p)).to(x.dtype)


@_distribution(aten.randint)
def _randint(*bounds_and_size: Any) -> Tensor:
    *_, low, high, size = 0, *bounds_and_size
    if isinstance(count := high - low, int) and count > _MOST_INTEGERS:
        raise Unsupported(
            f"it draws random numbers from over {_MOST_INTEGERS} integers", NOISE_AS_INPUT
        )
    return (torch.rand(size) * count).long().clamp(max=count - 1) + low


@_distribution(aten.randint_like)
def _randint_like(x: Tensor, *bounds: int) -> Tensor:
    return _randint(*bounds, x.shape).to(x.dtype)


@_distribution(aten.randperm)
def _randperm(count: int) -> Tensor:
    # So that equal numbers are put in the same order when the package is verified.
    return torch.rand([count]).argsort(stable=isinstance(count, int) and count <= 1 << 15)


@_distribution(aten.multinomial)
def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """Each entry waits an exponential time at its own rate, and the first to arrive are chosen."""
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / _exponential(weights)
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices
