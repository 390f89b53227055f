"""Stand-ins for the kernels that transformers' models share, such as scans.

A model calls these by name, and transformers itself swaps them for fused ones. Their PyTorch
forms loop over tokens or chunks, which would fix the text's length in a trace.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from pippin.graph.ops.recurrence import linear_attention, linear_recurrence
from pippin.recipes.interfaces import RECORDING, Uncacheable

_L2_EPSILON = 1e-6
_SWAPPING = threading.RLock()


@contextmanager
def swapped_kernels(model: nn.Module) -> Iterator[None]:
    """The model's code calls the stand-ins while it is recorded. Other threads see no change."""
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    with _SWAPPING:
        found = [(f, n, getattr(f, n)) for f in files for n in _STAND_INS if hasattr(f, n)]
        for file, name, original in found:
            setattr(file, name, functools.partial(_dispatch, _STAND_INS[name], original))
        try:
            yield
        finally:
            for file, name, original in found:
                setattr(file, name, original)


def _dispatch(ours: Callable[..., Any], original: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    if record := RECORDING.get(None):
        record.end_probe()
        if (result := ours(*args, **kw)) is not NotImplemented:
            return result
    return original(*args, **kw)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """From (1, tokens, groups, width) to (1, heads, tokens, width)."""
    x = x.transpose(1, 2)
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *_: Any,
    use_qk_l2norm_in_kernel: bool = False,
    **__: Any,
) -> tuple[Tensor, None]:
    """The decay is one for each head, or in Kimi delta attention one for each channel."""
    heads, width = value.shape[2], key.shape[3]
    scale = width**-0.5
    if use_qk_l2norm_in_kernel:
        # An L2 norm, as an RMS norm whose epsilon fp16 holds.
        query, key = (F.rms_norm(x / scale, [width], eps=_L2_EPSILON) * scale for x in (query, key))
    operands = query * scale, key, value, g if g.ndim == 4 else g[..., None], beta[..., None]
    result, _state = linear_attention(*(_by_head(x, heads) for x in operands), None, None)
    return result.transpose(1, 2), None


def _state_space_duality(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *_: Any,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **__: Any,
) -> Tensor:
    """Mamba-2's scan, which is linear attention with C for queries and B for keys."""
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    if not dt_softplus or tuple(dt_limit) != (0, float("inf")):
        dt = dt.clamp(*dt_limit)
    operands = C, B, x * dt[..., None], (dt * A)[..., None]
    result, _state = linear_attention(
        *(_by_head(t, x.shape[2]) for t in operands), None, None, None
    )
    result = result.transpose(1, 2)
    return result if D is None else result + x * D[:, None]


def _selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Mamba's scan. All but A, D and the bias are (1, channels, tokens)."""
    dt = dt if delta_bias is None else dt + delta_bias[:, None]
    dt = F.softplus(dt) if delta_softplus else dt
    step, scaled, B, C = (each.permute(2, 1, 0) for each in (dt, dt * x, B, C))
    states, _state = linear_recurrence((step * A).exp(), scaled * B.mT, None, None)
    result = (states @ C).permute(2, 1, 0)
    result = result if D is None else result + x * D[:, None]
    return result if z is None else result * F.silu(z)


class _EveryToken:
    """A selection that may only be made into a mask."""

    def __getattr__(self, name: str) -> Any:
        raise Uncacheable("its sparse attention is over more than the keys of single tokens")


def _select_tokens(scores: Tensor, mask: Tensor, budget: int, *_: Any, **options: Any) -> object:
    """Sparse attention keeps the best `budget` tokens, so in a text no longer it keeps them all."""
    if options.get("return_groups") or not options.get("include_tail", True):
        return NotImplemented
    if budget < RECORDING.get().context:
        raise Uncacheable(
            f"its sparse attention chooses {budget} of the earlier tokens, by keys that the cache"
            " does not hold",
            f"Pass a context of at most {budget}, within which it chooses them all.",
        )
    return _EveryToken()


def _mask_of_selection(config: Any, topk_indices: Any, *_: Any, **__: Any) -> Any:
    return None if isinstance(topk_indices, _EveryToken) else NotImplemented


_STAND_INS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _state_space_duality,
    "mamba_selective_scan": _selective_scan,
    "select_indexer_tokens": _select_tokens,
    "select_compression_indices": _select_tokens,
    "build_attention_mask_from_topk": _mask_of_selection,
}
