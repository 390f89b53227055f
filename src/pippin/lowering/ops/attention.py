"""Scaled dot-product attention: its parts, or Core ML's fused op in a layout for the GPU."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import ops

from pippin.graph.ops import attention
from pippin.lowering import shapes
from pippin.lowering.builder import Builder, is_uniformly
from pippin.lowering.ops import windows
from pippin.lowering.ops.products import matmul
from pippin.lowering.ops.reductions import largest
from pippin.lowering.registry import lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Size, Value, floor_divide, is_static
from pippin.package.flow import MOVES
from pippin.package.types import DType

aten = ops.aten

# Finite, as minus infinity upsets the Neural Engine's softmax. It saturates on the way to fp16.
_HIDDEN = torch.finfo(torch.float32).min
# With larger heads, the fused op has crashed on the CPU.
_WIDEST_FUSED_HEAD = 256
_KEEP_MAGNITUDE = {
    *MOVES,
    *("fill", "pad", "select", "cast", "minimum", "maximum", "band_part", "abs", "scatter"),
    *("scatter_along_axis", "reduce_min", "reduce_max", "reduce_sum", "reduce_mean", "cumsum"),
    *("max_pool", "upsample_nearest_neighbor", "pixel_shuffle", "pixel_unshuffle"),
}


class Mask(NamedTuple):
    bias: Value | None = None
    """Finite, and added to the scores."""
    live_rows: Value | None = None
    """0 for a query that may see no key, for which PyTorch gives zeros, and otherwise 1."""


@lowers(aten.scaled_dot_product_attention)
def scaled_dot_product_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Any,
    enable_gqa: bool,
) -> Value:
    if dropout:
        raise Unsupported("its dropout is random", "Pass dropout_p=0 outside training.")
    if 0 in key.shape[:-1]:
        return b.full(b.result.shape, 0, DType.FP32)
    if enable_gqa:
        key, value = (repeat_heads(x, query.shape[-3]) for x in (key, value))
    prepared = Mask()
    if mask is not None:
        if is_causal:
            visible = _causal(b, query.shape[-2], key.shape[-2])
            mask = mask & visible if mask.dtype is DType.BOOL else b.where(visible, mask, -math.inf)
        prepared = b.shared(("mask", mask), lambda: prepare_mask(mask))
    elif is_causal:
        lengths = query.shape[-2], key.shape[-2]
        prepared = b.shared(("causal", lengths), lambda: Mask(_bias(_causal(b, *lengths))))
    return attend(query, key, value, prepared, scale)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Any,
) -> list[Value | None]:
    """What attention becomes when a graph is traced again. Its second result is for training."""
    arguments = query, key, value, attn_mask, dropout, is_causal
    return [scaled_dot_product_attention(b, *arguments, scale=scale, enable_gqa=True), None]


@lowers(attention.attend)
def grouped_attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    scale: float,
    softcap: float | None,
    sinks: Value | None,
    fused: bool,
) -> Value:
    """Fused even with a flexible mask, as in Apple's recipe for the GPU."""
    (_, heads, _, width), groups = query.shape, key.shape[1]
    if bias is not None and is_uniformly(bias, 0):
        bias = None
    if fused and not softcap and sinks is None and width <= _WIDEST_FUSED_HEAD:
        if bias is not None and groups != heads:
            bias = _for_stacked_heads(bias, query, key)
        attended = fused_attention(_stacked(query, key), key, value, bias, scale)
        return shapes.reshape(attended, b.result.shape)
    weights = attention_weights(query, key, bias, scale, softcap, sinks)
    return shapes.reshape(matmul(b, _stacked(weights, key), value), b.result.shape)


def attend(query: Value, key: Value, value: Value, mask: Mask, scale: Any = None) -> Value:
    """Never fused, since that op goes wrong on the Neural Engine and the CPU (W-SDPA-MASK)."""
    attended = matmul(query.builder, attention_weights(query, key, mask.bias, scale), value)
    return attended if mask.live_rows is None else attended * mask.live_rows


def repeat_heads(x: Value, heads: Size) -> Value:
    """Keys or values with each head repeated, for `heads` query heads."""
    *batch, own, length, width = x.shape
    grouped = (*batch, own, floor_divide(heads, own), length, width)
    repeated = shapes.expand(shapes.unsqueeze(x, -3), grouped)
    return shapes.reshape(repeated, (*batch, heads, length, width))


def fused_attention(
    query: Value, key: Value, value: Value, bias: Value | None, scale: Any = None
) -> Value:
    """Core ML's op. It needs a key and a value head for each query head."""
    b = query.builder
    if scale is not None:
        # The op always divides by the root of the head size.
        correction = scale * math.sqrt(query.shape[-1])
        if not (isinstance(correction, float) and math.isclose(correction, 1, rel_tol=1e-7)):
            query = query * correction
    if bias is not None:
        # Apple's tests broadcast a mask over the batch and the heads, but not over the queries.
        shape = (*(1,) * (query.rank - bias.rank), *bias.shape[:-2], query.shape[-2], key.shape[-2])
        bias = b.shared(("bias", bias, shape), functools.partial(shapes.expand, bias, shape))
    return b.emit("scaled_dot_product_attention", query=query, key=key, value=value, attn_mask=bias)


def attention_weights(
    query: Value,
    key: Value,
    bias: Value | None,
    scale: Any = None,
    softcap: float | None = None,
    sinks: Value | None = None,
) -> Value:
    """The query is scaled first, to keep the scores within fp16."""
    b = query.builder
    if scale is None:
        width = query.shape[-1]
        scale = width**-0.5 if is_static(width) else 1 / b.emit("sqrt", x=b.cast(width, DType.FP32))
    query = query * (scale / softcap if softcap else scale)
    scores = b.emit("matmul", x=(stacked := _stacked(query, key)), y=key, transpose_y=True)
    if stacked is not query:
        scores = shapes.reshape(scores, (*query.shape[:-1], key.shape[-2]))
    scores = b.emit("tanh", x=scores) * softcap if softcap else scores
    scores = scores if bias is None else scores + bias
    if sinks is None:
        return b.emit("softmax", x=scores, axis=-1)
    column = shapes.expand(sinks, (*scores.shape[:3], 1))
    weights = b.emit("softmax", x=shapes.concat([column, scores], 3), axis=-1)
    return shapes.narrow(weights, 3, 1, scores.shape[3] + 1)


def _stacked(x: Value, key: Value) -> Value:
    """The rows of the heads that share a key head, as one head. So no key head is repeated."""
    if not (x.rank == key.rank == 4 and x.shape[0] == key.shape[0] == 1):
        return x
    (_, heads, length, width), groups = x.shape, key.shape[1]
    if not is_static(heads, groups) or heads <= groups:
        return x
    return shapes.reshape(x, (1, groups, heads // groups * length, width))


def _for_stacked_heads(bias: Value, query: Value, key: Value) -> Value:
    if bias.shape[1] != 1:
        return _stacked(shapes.expand(bias, (*query.shape[:3], key.shape[2])), key)
    if bias.shape[2] != query.shape[2]:
        return bias
    repeats = query.shape[1] // key.shape[1]
    stacked = 1, 1, repeats * query.shape[2], key.shape[2]
    return bias.builder.emit("tile", x=bias, reps=[1, 1, repeats, 1], sized=stacked)


def _causal(b: Builder, queries: Size, keys: Size) -> Value:
    return windows.column(b, queries) >= b.iota(keys)


def _bias(visible: Value) -> Value:
    b = visible.builder
    if visible.is_constant:
        return b.constant(torch.where(visible.data(), 0.0, _HIDDEN))
    return b.where(visible, 0.0, _HIDDEN)


def prepare_mask(mask: Value) -> Mask:
    b = mask.builder
    if mask.unexpanded is not None:
        mask = mask.unexpanded
    if is_uniformly(mask, mask.dtype is DType.BOOL):
        return Mask()
    mask = shapes.with_rank(mask, 2)
    if mask.dtype is DType.BOOL:
        return Mask(_bias(mask), _live_rows(mask))
    # Half of the lowest number hides a key too, yet outweighs one that was minus infinity.
    if mask.is_constant:
        data = mask.data().float()
        visible = data > -math.inf
        bias = torch.where(visible, data.clamp(min=_HIDDEN / 2), _HIDDEN)
        return Mask(b.constant(bias), _live_rows(b.constant(visible)))
    if not _keep_infinities(mask):
        return Mask(mask)
    with b.exact():
        is_visible = mask > -math.inf
    finite = b.where(is_visible, b.elementwise("maximum", mask, _HIDDEN / 2), _HIDDEN)
    return Mask(finite, _live_rows(is_visible))


def _live_rows(visible: Value) -> Value | None:
    b = visible.builder
    if visible.is_constant:
        live = visible.data().any(-1, keepdim=True)
        return None if live.all() else b.constant(live.float())
    return largest(b.where(visible, 1.0, 0.0), -1, True, 0.0)


def _keep_infinities(mask: Value) -> bool:
    """Whether a float mask can hold infinities. The ops that carry them are kept in fp32."""

    @functools.cache
    def magnitude(x: Value) -> float:
        if x.dtype is not DType.FP32:
            return 1
        if x.is_constant:
            return x.data().abs().max().item()
        if x.producer is None or x.inputs is None:
            return math.inf
        kind = x.producer.type
        if kind in ("add", "sub", "mul", *_KEEP_MAGNITUDE):
            given = [item if isinstance(item, list) else [item] for item in x.inputs.values()]
            operands = [
                item for items in given for item in items if isinstance(item, Value | float)
            ]
            found = [magnitude(x.builder.value(operand)) for operand in operands]
            combine: Any = {"add": sum, "sub": sum, "mul": math.prod}.get(kind, max)
            result = combine(found)
        else:
            # Any other op is taken to compute scores, such as a learned position bias.
            result = math.inf if kind in ("log", "real_div", "read_state") else 1
        if result <= -_HIDDEN:
            return result
        x.builder.exact_operations.add(x.producer)
        return math.inf

    return magnitude(mask) == math.inf
