"""Mixtures of experts in shapes that do not depend on the routing."""

from typing import Any

import torch
from torch import Tensor

from pippin.lowering import Unsupported


def every_expert(experts: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Runs each expert on each token, and weighs those that were not chosen by zero.

    Gathering the chosen experts instead would copy their weights once for every token.
    """
    if getattr(experts, "has_post_expert_norm", False):
        raise Unsupported("each of its experts has a norm of its own")

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        product = x @ (weight if experts.is_transposed else weight.transpose(1, 2))
        return product + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else product

    if experts.has_gate:
        hidden = experts._apply_gate(project(tokens[None], "gate_up_proj"))
    else:
        hidden = experts.act_fn(project(tokens[None], "up_proj"))
    numbers = torch.arange(hidden.shape[0])[:, None, None]
    shares = ((chosen[None] == numbers).to(weights.dtype) * weights[None]).sum(-1, keepdim=True)
    return (project(hidden, "down_proj") * shares).sum(0)
