"""Random numbers. They follow the distributions of Core ML, but not its sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pippin.runtime.noise import fixed_generator, is_noise_fixed
from pippin.runtime.ops.registry import Wide, choose, op
from pippin.runtime.tensors import within_limit


def _generator(seed: int, shape: Sequence[int], device: torch.device) -> torch.Generator | None:
    """-1 means no seed: PyTorch's own generator then serves."""
    if seed != -1:
        return torch.Generator(device).manual_seed(seed)
    return fixed_generator(shape, device) if is_noise_fixed() else None


def _empty(shape: list[int], device: torch.device) -> Tensor:
    return torch.empty(within_limit(shape), dtype=torch.float32, device=device)


@op()
def random_bernoulli(
    shape: list[int], device: torch.device, prob: float = 0.5, seed: int = -1
) -> Tensor:
    return _empty(shape, device).bernoulli_(prob, generator=_generator(seed, shape, device))


@op()
def random_normal(
    shape: list[int], device: torch.device, mean: float = 0.0, stddev: float = 1.0, seed: int = -1
) -> Tensor:
    return _empty(shape, device).normal_(mean, stddev, generator=_generator(seed, shape, device))


@op()
def random_uniform(
    shape: list[int],
    device: torch.device,
    low: Tensor | None = None,
    high: Tensor | None = None,
    seed: int = -1,
) -> Tensor:
    # Drawn in the bounds' own type, as rounding afterwards could reach `high`.
    values = _empty(shape, device) if high is None else high.new_empty(within_limit(shape))
    bounds = (0.0 if low is None else float(low), 1.0 if high is None else float(high))
    return values.uniform_(*bounds, generator=_generator(seed, shape, device))


@op()
def random_categorical(x: Wide, mode: str = "logits", size: int = 1, seed: int = -1) -> Tensor:
    shape = within_limit([*x.shape[:-1], size])
    weights = x.softmax(-1) if choose("mode", mode, {"logits": True, "probs": False}) else x
    rows = weights.reshape(-1, x.shape[-1])
    return rows.multinomial(size, True, generator=_generator(seed, shape, x.device)).reshape(shape)
