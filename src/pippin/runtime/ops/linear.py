"""Matrix products and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.package.types import Target
from pippin.runtime.ops.registry import Wide, op
from pippin.runtime.packed import Packed
from pippin.runtime.products import multiply_batches, project
from pippin.runtime.tensors import broadcast_within_limit


@op()
def linear(x: Tensor, weight: Tensor | Packed, bias: Tensor | None = None) -> Tensor:
    return project(x, weight, bias)


@op()
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    x = x.mT if transpose_x and x.ndim > 1 else x
    y = y.mT if transpose_y and y.ndim > 1 else y
    if x.ndim > 1 and y.ndim > 2:
        broadcast_within_limit((*x.shape[:-1], 1), (*y.shape[:-2], 1, y.shape[-1]))
    if y.ndim == 2 and x.dtype.is_floating_point == y.dtype.is_floating_point:
        return project(x, y.T, None)
    if not (x.is_floating_point() and y.is_floating_point()):
        return x.double() @ y.double()
    return multiply_batches(x, y)


@op()
def einsum(values: tuple[Wide, ...], equation: str) -> Tensor:
    """Core ML computes one product, whatever letters name it: `nchw,nwhu->nchu`."""
    x, y = values
    return (x.transpose(-3, -2) @ y.transpose(-3, -2)).transpose(-3, -2)


@op(since=Target.IOS18, alike=("query", "key", "value"))
def scaled_dot_product_attention(
    query: Wide, key: Wide, value: Wide, attn_mask: Wide | None = None
) -> Tensor:
    if query.ndim < 3 or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        shapes = [tuple(each.shape) for each in (query, key, value)]
        raise ValueError(f"shapes {shapes} must have rank 3 or more, and the same batch axes")
    if attn_mask is None:
        return F.scaled_dot_product_attention(query, key, value)
    attended = F.scaled_dot_product_attention(query, key, value, torch.atleast_2d(attn_mask))
    # A row that sees no key is a softmax of -inf alone, which is NaN. PyTorch makes it 0.
    blind = attn_mask.amax(-1, True) == (0 if attn_mask.dtype is torch.bool else -torch.inf)
    return attended.masked_fill_(blind, torch.nan)
