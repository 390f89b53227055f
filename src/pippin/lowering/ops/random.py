"""Random ops, which are all refused."""

from typing import Any

from torch import ops

from pippin.lowering.builder import Builder
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported

aten, prims = ops.aten, ops.prims

_SAMPLERS = (
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "random"),
    *("normal", "normal_functional", "uniform", "bernoulli", "multinomial", "poisson", "binomial"),
    *("exponential", "geometric", "cauchy", "log_normal", "_standard_gamma", "_sample_dirichlet"),
)


@lowers(*(getattr(aten, name) for name in _SAMPLERS), prims.normal, prims.uniform, fold=False)
def sample(b: Builder, *_: Any) -> Any:
    raise Unsupported(
        "it draws random numbers, which Core ML cannot draw as PyTorch does",
        "Draw them outside the model and pass them as an input. For dropout, call model.eval().",
    )
