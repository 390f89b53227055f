"""Ops with recurrent state, on one text.

Each ends with the parameters `state` and `count`, and returns its result and the new state. With
no `state` it starts from zeros. Only the first `count` tokens reach the new state, and the results
for the others, which are padding, mean nothing.
"""

from typing import Any

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


def _real(count: Tensor | None, tokens: int) -> int:
    return tokens if count is None else int(count)


@torch.library.custom_op("pippin::linear_attention", mutates_args=())
def _linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    state: Tensor | None,
    count: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Gated linear attention, as in Mamba-2; or with `beta` the gated delta rule.

    Operands are (1, heads, tokens, width). `log_decay` is 1 wide or like the keys, and `beta` 1.
    """
    _, heads, tokens, width = key.shape
    state = key.new_zeros(1, heads, width, value.shape[-1]) if state is None else state
    result = value.new_zeros(value.shape)
    for token in range(_real(count, tokens)):
        q, k, v, g = (x[:, :, token, None] for x in (query, key, value, log_decay))
        state = state * g.exp().mT
        state = state + k.mT @ (v if beta is None else beta[:, :, token, None] * (v - k @ state))
        result[:, :, token, None] = q @ state
    return result, state


@_linear_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Pair:
    return value.new_empty(value.shape), key.new_empty(*key.shape[:2], key.shape[3], value.shape[3])


@torch.library.custom_op("pippin::linear_recurrence", mutates_args=())
def _linear_recurrence(
    decay: Tensor, update: Tensor, state: Tensor | None, count: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Every h[t] = decay[t] * h[t - 1] + update[t], as in Mamba. Tokens are on the first axis."""
    state = torch.zeros_like(update[:1]) if state is None else state
    result = update.new_zeros(update.shape)
    for token in range(_real(count, len(update))):
        result[token] = state = decay[token] * state + update[token]
    return result, state


@_linear_recurrence.register_fake
def _(decay: Tensor, update: Tensor, *_: Any) -> Pair:
    return update.new_empty(update.shape), update.new_empty(1, *update.shape[1:])


linear_attention = torch.ops.pippin.linear_attention.default
linear_recurrence = torch.ops.pippin.linear_recurrence.default


def with_history(
    x: Tensor, axis: int, reach: int, state: Tensor | None, count: Tensor | None
) -> Pair:
    """`x` after the `reach` tokens that came before it: the taps of a short convolution."""
    zeros = x.new_zeros(*x.shape[:axis], reach, *x.shape[axis + 1 :])
    joined = torch.cat([zeros if state is None else state, x], axis)
    return joined, joined.narrow(axis, _real(count, x.shape[axis]), reach)


def running_sum(x: Tensor, axis: int, state: Tensor | None, count: Tensor | None) -> Pair:
    sums = x.cumsum(axis) + (0 if state is None else state)
    return sums, sums.narrow(axis, _real(count, x.shape[axis]) - 1, 1)


def from_start(state: Tensor, start: int) -> Tensor:
    """A text that starts at position 0 has no state, whatever an earlier one left."""
    return state if start else torch.zeros_like(state)


# Their cost grows faster than the number of tokens, so they take a block at a time.
SCANS = (linear_attention, linear_recurrence)
RECURRENT = (*SCANS, with_history, running_sum)
