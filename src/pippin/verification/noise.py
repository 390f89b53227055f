"""Has a PyTorch model draw the numbers that its package does under `runtime.noise.fixed_noise`."""

from collections.abc import Sequence
from typing import Any

import torch

from pippin.capture.trace.internals import TorchDispatchMode
from pippin.capture.trace.mutation import functional_variant
from pippin.lowering.ops.random import DISTRIBUTIONS
from pippin.lowering.registry import look_up
from pippin.runtime.noise import fixed_generator

aten = torch.ops.aten

_DRAWS = {aten.rand.default: torch.rand, aten.randn.default: torch.randn}


class FixedNoise(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator"):
            return func(*args, **kwargs)
        if func in _DRAWS:
            drawn = _DRAWS[func](args[0], generator=fixed_generator(args[0]), dtype=torch.float32)
            return drawn.to(kwargs.get("device"), kwargs.get("dtype"))
        writes = func._schema.is_mutable
        if not (sampler := look_up(DISTRIBUTIONS, functional_variant(func) if writes else func)):
            takes_one = any(each.name == "generator" for each in func._schema.arguments)
            fixed = {"generator": fixed_generator(())} if takes_one else {}
            return func(*args, **kwargs | fixed)
        with self:
            drawn = sampler(*args, **kwargs)
        return kwargs.get("out", args[0]).copy_(drawn) if writes else drawn
