"""Attention, and its masks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.graph.masks import Mask
from pippin.package.language_model import MASKED

MEMORY_AXES = 2, 2, 3
"""Along which a source's keys, values and bias follow those of the tokens."""


@torch.library.custom_op("pippin::attend", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    fused: bool = True,
) -> Tensor:
    """Attention on (1, heads, tokens, width), with grouped queries. No bias means a causal one.

    `sinks` are a column of scores that take weight and have no value. `fused` allows the
    lowering to use Core ML's own op.
    """
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + (torch.full_like(scores, MASKED).triu(1) if bias is None else bias)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand_as(scores[..., :1])], -1)
    return scores.softmax(-1)[..., : key.shape[2]] @ value


@_attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


attend = torch.ops.pippin.attend.default


def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    relative: tuple[Tensor, Tensor] | None = None,
    memory: tuple[Tensor, Tensor, Tensor] | None = None,
    fused: bool = True,
) -> Tensor:
    """Attends to these tokens and to earlier ones. Alone, it takes them to be the text's first.

    `memory` has the keys, values and bias of a source that shares the softmax.
    """
    positions = torch.arange(query.shape[2])
    first = mask.first[positions]
    bias = attention_bias(positions, positions, first, mask.slopes, None, mask.by_distance)
    bias = relative_bias(*relative, positions, positions, bias) if relative else bias
    if memory:
        pairs = zip((key, value, bias), memory, MEMORY_AXES, strict=True)
        key, value, bias = (torch.cat([own, other], axis) for own, other, axis in pairs)
    return attend(query, key, value, bias, scale, softcap, sinks, fused)


def relative_bias(
    table: Tensor, columns: Tensor, queries: Tensor, keys: Tensor, bias: Tensor
) -> Tensor:
    """Adds to `bias` from each query's row of `table`, at the column for the key's distance.

    The column past the last holds zeros.
    """
    distance = (queries[:, None] - keys).clamp(0, len(columns) - 1)
    index = columns[distance].expand(*table.shape[:2], -1, -1)
    return bias + F.pad(table, (0, 1)).gather(-1, index)


def attention_bias(
    queries: Tensor,
    keys: Tensor,
    first: Tensor | None,
    slopes: Tensor | None,
    causal: Tensor | None,
    by_distance: Tensor | None = None,
) -> Tensor:
    """The additive mask between these positions. `causal` is its causal part, if that is given.

    `first` is the first position that each query sees, and the others are those of `Mask`.
    """
    keys, queries = keys[None, None, None], queries[:, None]
    bias = (keys > queries).float() * MASKED if causal is None else causal
    if first is not None:
        bias = torch.minimum(bias, (keys < first[:, None]).float() * MASKED)
    if slopes is not None:
        bias = bias + (keys - queries).clamp(max=0).float() * slopes.view(1, -1, 1, 1)
    if by_distance is not None:
        bias = bias + by_distance[:, (queries - keys[0, 0]).clamp(0, by_distance.shape[1] - 1)]
    return bias
