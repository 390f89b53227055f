"""Pippin's implementations of transformers' attention, mask and experts interfaces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import masking_utils
from transformers.integrations.moe import ExpertsInterface

from pippin.graph.ops.attention import attend
from pippin.graph.ops.tokenwise import expert_linear
from pippin.package.language_model import MASKED

NAME = "pippin"
# Tensors that models pass along to attention functions, and that the eager one ignores too.
_IGNORED = ("position_ids", "cache_position")


class Uncacheable(Exception):
    """With the reason why a model cannot run a few tokens at a time, and any cure."""


class ReachedLayer(Exception):
    """Ends a probe."""


@dataclass
class Recording:
    context: int
    is_probe: bool = False
    """Whether the model runs on real tensors, only to make its masks."""
    writes_masks: bool = False
    """Whether masks are computed in the graph, as padding needs, and not only numbered."""
    mask_functions: list[Callable[..., Tensor]] = field(default_factory=list)

    def end_probe(self) -> None:
        if self.is_probe:
            raise ReachedLayer


RECORDING: ContextVar[Recording] = ContextVar("recording")


@contextmanager
def recording(record: Recording) -> Iterator[Recording]:
    """The interfaces serve models whose implementations are set to `NAME`, within this."""
    transformers.AttentionInterface.register(NAME, _attention)
    transformers.AttentionMaskInterface.register(NAME, _mask)
    ExpertsInterface.register(NAME, _experts)
    token = RECORDING.set(record)
    try:
        yield record
    finally:
        RECORDING.reset(token)


@torch.library.custom_op("pippin::numbered_mask", mutates_args=())
def _numbered_mask(like: Tensor, number: int) -> Tensor:
    """Stands for the mask of this number, in the order that the model makes them."""
    return like.clone()


@_numbered_mask.register_fake
def _(like: Tensor, number: int) -> Tensor:
    return like.new_empty(like.shape)


numbered_mask = torch.ops.pippin.numbered_mask.default


def _mask(*, q_length: int, kv_length: int, mask_function: Any, **others: Any) -> Tensor | None:
    record = RECORDING.get()
    if record.writes_masks:
        return _written_mask(q_length, kv_length, mask_function, others)
    record.mask_functions.append(mask_function)
    blank = torch.zeros(()).expand(1, 1, q_length, kv_length)
    return blank if record.is_probe else numbered_mask(blank, len(record.mask_functions) - 1)


def _written_mask(queries: int, keys: int, function: Any, others: dict[str, Any]) -> Tensor | None:
    if function is masking_utils.bidirectional_mask_function:
        padding = others.get("attention_mask")
        seen = None if padding is None else padding[:, None, None, :]
    else:
        others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        seen = masking_utils.sdpa_mask(
            q_length=queries, kv_length=keys, mask_function=function, **others
        )
    if seen is None:
        return None
    # In this order an encoder hands on zeros and ones, and the large numbers stay by the softmax.
    return (1 - seen.float()).expand(1, 1, queries, keys) * MASKED


def _attention(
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
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    RECORDING.get().end_probe()
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in _IGNORED:
            raise Uncacheable(f"its attention depends on `{name}`, which the cache does not hold")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = s_aux if sinks is None else sinks
    if attention_mask is None and RECORDING.get().writes_masks:
        attention_mask = torch.zeros(1, 1, 1, 1)
    elif attention_mask is None and not getattr(module, "is_causal", True):
        is_plain = not softcap and sinks is None and position_bias is None
        if not is_plain or not isinstance(key.shape[2], int):
            raise Uncacheable("its attention is not causal, so earlier tokens cannot be cached")
        # It is over something other than tokens, such as the outputs of earlier layers.
        return ((query @ key.mT * scale).softmax(-1) @ value).transpose(1, 2), None
    if sinks is not None and sinks.ndim < 4:
        sinks = sinks.view(1, -1, 1, 1)
    if position_bias is not None:
        attention_mask = position_bias if attention_mask is None else attention_mask + position_bias
    attended = attend(query, key, value, attention_mask, scale, softcap, sinks)
    return attended.transpose(1, 2).contiguous(), None


def _experts(experts: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """A mixture of experts, in shapes that do not depend on the routing."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        product = expert_linear(x, weight.mT if experts.is_transposed else weight, chosen)
        return product + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else product

    if experts.has_gate:
        hidden = experts._apply_gate(project(tokens[:, None], "gate_up_proj"))
    else:
        hidden = experts.act_fn(project(tokens[:, None], "up_proj"))
    results = project(hidden, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        normed = experts._apply_post_expert_norm(results.flatten(0, 1), chosen.flatten())
        results = normed.view_as(results)
    return (results * weights[..., None]).sum(1)
