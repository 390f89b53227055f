"""Ops that treat each token by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("pippin::expert_linear", mutates_args=())
def _expert_linear(x: Tensor, weights: Tensor, chosen: Tensor, gathers: bool = True) -> Tensor:
    """Applies each token's `chosen` (tokens, k) experts, of `weights` (experts, out, in).

    `x` is (tokens, k or 1, in). `gathers` allows the lowering to use lookups.
    """
    return (weights[chosen] @ x[..., None])[..., 0]


@_expert_linear.register_fake
def _(x: Tensor, weights: Tensor, chosen: Tensor, gathers: bool = True) -> Tensor:
    return x.new_empty(*chosen.shape, weights.shape[1])


expert_linear = torch.ops.pippin.expert_linear.default


def take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`index_select` with indices that are known not to be negative."""
    return x.index_select(axis, indices)


def last_tokens(x: Tensor, count: int) -> Tensor:
    return x[:, x.shape[1] - count :]


def at_positions(table: Tensor, axis: int, positions: Tensor) -> Tensor:
    """A table's entries for these positions. A table with one entry has it for them all."""
    return take(table, axis, positions.clamp(max=table.shape[axis] - 1))


def swap_halves(x: Tensor) -> Tensor:
    """The rotation of RoPE, without its signs."""
    return x.roll(x.shape[-1] // 2, -1)


def rms_norm_by_layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, eps: float
) -> Tensor:
    """Beside its negation x has mean 0, so layer_norm gives its RMS norm, safely in fp16."""
    (width,) = shape
    normed = F.layer_norm(torch.cat([x, -x], -1), [2 * width], eps=eps)[..., :width]
    return normed if weight is None else normed * weight


def embed_in_pieces(ids: Tensor, tables: list[Tensor]) -> Tensor:
    """Looks up in each piece of a table that is tied to a split head, and keeps the one hit."""
    hits, start = [], 0
    for table in tables:
        rows = (ids - start).clamp(0, table.shape[0] - 1)
        hits.append(F.embedding(rows, table) * (rows == ids - start)[..., None])
        start += table.shape[0]
    return sum(hits[1:], hits[0])
