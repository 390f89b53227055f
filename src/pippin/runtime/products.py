"""Matrix products, each by the fastest kernel that sums in fp32.

PyTorch's CPU kernel for fp16 reads the weight once for every row of the input. That is unbeatable
for one row, and several times too slow for many: then the weight is widened, a piece at a time,
so that the copy stays in the cache and is never kept.
"""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from pippin.runtime.packed import Packed
from pippin.runtime.tensors import within_limit

_MOST_FP16_ROWS = 2
_MOST_PACKED_ROWS = 6
_PIECE_ELEMENTS = 1 << 20
_LEAST_ONEDNN_WORK = 1 << 20
_LEAST_ALONE = 1 << 23

# On AMD processors oneDNN is up to twice as fast as MKL, which `F.linear` would use.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def project(x: Tensor, weight: Tensor | Packed, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias."""
    rows = math.prod(x.shape[:-1])
    if rows > _MOST_FP16_ROWS:
        within_limit([rows, len(weight)])
    if isinstance(weight, Packed):
        return _project_packed(x, rows, weight, bias)
    if not x.is_floating_point():
        return linear(x.double(), weight.double(), None if bias is None else bias.double())
    alike = x.dtype is weight.dtype and (bias is None or bias.dtype is x.dtype)
    if 0 < rows <= _MOST_FP16_ROWS and alike and x.is_cpu and weight.is_contiguous():
        if x.ndim in (2, 3):  # At other ranks, PyTorch would add the bias after the rounding.
            return linear(x.contiguous(), weight, bias)
        return project(x.reshape(rows, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))
    wide = x.float()
    step = max(1, _PIECE_ELEMENTS // max(weight.shape[1], 1))
    if len(weight) < 2 * step or not x.is_cpu:
        return _in_fp32(wide, weight, bias)
    result = x.new_empty((*x.shape[:-1], len(weight)))
    for start in range(0, len(weight), step):
        piece = slice(start, start + step)
        result[..., piece] = _in_fp32(wide, weight[piece], None if bias is None else bias[piece])
    return result


def _project_packed(x: Tensor, rows: int, weight: Packed, bias: Tensor | None) -> Tensor:
    if not (rows and x.is_floating_point()):
        return project(x, weight.decoded().flatten(1), bias)
    if rows <= _MOST_PACKED_ROWS:
        result = weight.times(x)
        return result if bias is None else result.add_(bias)
    wide, result, start = x.float(), x.new_empty((*x.shape[:-1], len(weight))), 0
    for matrix in weight.decoded_pieces():
        piece = slice(start, start := start + len(matrix))
        result[..., piece] = _in_fp32(wide, matrix, None if bias is None else bias[piece])
    return result


def multiply_batches(x: Tensor, y: Tensor) -> Tensor:
    """x @ y. Large matrices go one at a time, so that only one product is ever held in fp32."""
    is_large = min(x.ndim, y.ndim) > 1 and math.prod(x.shape[-2:]) * y.shape[-1] >= _LEAST_ALONE
    if not (is_large and x.is_cpu):
        return x.float() @ y.float()
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    dtype = torch.promote_types(x.dtype, y.dtype)
    result = x.new_empty((*batch, x.shape[-2], y.shape[-1]), dtype=dtype)
    x, y = x.expand(*batch, -1, -1), y.expand(*batch, -1, -1)
    for at in itertools.product(*map(range, batch)):
        result[at] = _in_fp32(x[at].float(), y[at].T, None)
    return result


def _in_fp32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight, bias = weight.float(), None if bias is None else bias.float()
    if _HAS_ONEDNN and x.is_cpu and x.ndim > 1 and x.numel() * len(weight) >= _LEAST_ONEDNN_WORK:
        if not weight.T.is_contiguous():  # With gaps between its rows, oneDNN takes a slow path.
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return linear(x, weight, bias)
