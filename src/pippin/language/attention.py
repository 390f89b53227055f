"""Stand-ins for transformers' attention and masks, which leave one call each in the graph."""

from typing import Any

import torch
from torch import Tensor, nn

from pippin.lowering import Unsupported

# Tensors that models pass along to attention functions, and that the eager one ignores too.
_IGNORED = ("position_ids", "cache_position")


@torch.library.custom_op("pippin::attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attends to these keys and values and to all earlier ones. The layout supplies the cache."""
    raise NotImplementedError("only a layout can compute this")


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


@torch.library.custom_op("pippin::mask", mutates_args=())
def _mask(like: Tensor, number: int) -> Tensor:
    """Stands for the mask of this number, in the order that the model makes them."""
    raise NotImplementedError("only a layout can compute this")


@_mask.register_fake
def _(like: Tensor, number: int) -> Tensor:
    return torch.empty_like(like)


ATTENTION = torch.ops.pippin.attention.default
MASK = torch.ops.pippin.mask.default


def opaque_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in _IGNORED:
            raise Unsupported(f"its attention depends on `{name}`, which the cache does not hold")
    if attention_mask is None and not getattr(module, "is_causal", True):
        raise Unsupported("its attention is not causal, so earlier tokens cannot be cached")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = s_aux if sinks is None else sinks
    attended = ATTENTION(query, key, value, attention_mask, scale, softcap, sinks)
    return attended.transpose(1, 2).contiguous(), None
