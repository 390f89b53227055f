"""Attention, fused or written out, and its masks."""

import math
from collections.abc import Iterator

from pippin.checker.detectors.registry import in_function
from pippin.checker.graph import (
    ATTENTION,
    Graph,
    conflict,
    numbers,
    operand_type,
    result_type,
    size_of,
    word,
)
from pippin.checker.rules import Hit, Hits
from pippin.package.flow import VIEWS
from pippin.package.program import Operation
from pippin.package.types import DType

_WIDEST_SAFE_HEAD = 256
_FAILED_BATCH = 10
_FP16_OVERFLOW = -65520.0
_MASK_PARAMETERS = {
    "add": ("x", "y"),
    "mul": ("x", "y"),
    "select": ("a", "b"),
    "fill": ("value",),
    "fill_like": ("value",),
    "softmax": ("x",),
    ATTENTION: ("attn_mask",),
    **dict.fromkeys([*VIEWS, "band_part", "cast"], ("x",)),
}
"""The parameters through which a mask's values reach an op's result."""


@in_function("H-SDPA-FORM")
def fused_form(graph: Graph) -> Hits:
    for op in graph.of(ATTENTION):
        query, *others = types = [operand_type(op, name) for name in ("query", "key", "value")]
        is_unequal = any(conflict(query.shape[:-2], each.shape[:-2]) for each in others)
        if is_unequal or len(query.shape) < 3:
            yield Hit(f"its query, key and value are {', '.join(map(str, types))}", op)
        for name in ("scale", "is_causal", "dropout_p"):
            if name in op.inputs:
                yield Hit(f"it is given `{name}`", op)


@in_function("H-SDPA-CPU")
def wide_heads(graph: Graph) -> Hits:
    for op in graph.of(ATTENTION):
        query = operand_type(op, "query")
        is_wide = query.dtype is DType.FP16 and (size_of(query, -1) or 0) > _WIDEST_SAFE_HEAD
        producer = graph.producer(op.operand("query"))
        if is_wide and size_of(query, -2) != 1 and producer:
            yield Hit(f"its query is a computed {query}", op, certain=graph.units != "all")


@in_function("H-SDPA-DYNMASK")
def flexible_masks(graph: Graph) -> Hits:
    for op in graph.of(ATTENTION):
        if "attn_mask" in op.inputs and None in operand_type(op, "attn_mask").shape:
            mask = graph.behind(op.operand("attn_mask"), ["cast", "identity"])
            if mask in graph.function.inputs:
                yield Hit(f"its mask is the flexible input `{mask.name}`", op, graph.units != "all")


@in_function("W-SDPA-ANE")
def fused_on_neural_engine(graph: Graph) -> Hits:
    for op in graph.of(ATTENTION):
        if result_type(op).dtype is DType.FP16:
            yield Hit(f"`{graph.units}` allows it on the Neural Engine", op)


@in_function("W-SDPA-MASK")
def fused_with_mask(graph: Graph) -> Hits:
    for op in graph.of(ATTENTION):
        if "attn_mask" in op.inputs and result_type(op).dtype is DType.FP16:
            yield Hit(f"it has a mask, and `{graph.units}` may keep it off the GPU", op)


@in_function("H-GPU-ATTN")
def transposed_weights(graph: Graph) -> Hits:
    for op in graph.of("matmul"):
        weights = graph.behind(op.operand("y"), ["transpose"])
        is_transposed = word(op, "transpose_y") or weights is not op.operand("y")
        if is_transposed and graph.producer(weights, "softmax"):
            yield Hit("it multiplies by the transposed result of a `softmax`", op)


@in_function("W-SDPA-GPU")
def large_batches(graph: Graph) -> Hits:
    for op in graph.of("softmax"):
        batch = size_of(result_type(op), 0) or 0
        biased = graph.producer(op.operand("x"), "add")
        if batch < _FAILED_BATCH or not biased:
            continue
        scores = (graph.behind(each, [*VIEWS, "mul", "real_div"]) for each in biased.operands())
        is_applied = any(reader.type == "matmul" for reader in graph.users[op.outputs[0]])
        if is_applied and any(graph.producer(each, "matmul") for each in scores):
            yield Hit(f"it is attention with a bias and a batch of {batch}", op)


@in_function("W-MASK-CAST")
def overflowing_masks(graph: Graph) -> Hits:
    for op, value in _masks_in_fp16(graph):
        yield Hit(f"its constant {value:g} masks fp16 attention", op, certain=math.isfinite(value))


@in_function("W-MASK-ANE")
def infinite_masks(graph: Graph) -> Hits:
    for op, value in _masks_in_fp16(graph):
        yield Hit(f"its constant {value:g} masks fp16 attention", op)


def _masks_in_fp16(graph: Graph) -> Iterator[tuple[Operation, float]]:
    """Each op whose constant reaches fp16 attention as -inf, with that constant."""
    seen = set(graph.of("softmax", ATTENTION))
    pending = [op for op in graph.of("softmax", ATTENTION) if result_type(op).dtype is DType.FP16]
    for op in pending:
        for name in filter(op.inputs.__contains__, _MASK_PARAMETERS[op.type]):
            values, earlier = numbers(op, name), graph.producer(op.operand(name))
            if values is not None and values.size and float(values.min()) <= _FP16_OVERFLOW:
                yield op, float(values.min())
            if earlier and earlier.type in _MASK_PARAMETERS and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
