"""Decides which of a model's tensors are state, and refuses state that a package cannot keep."""

from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import Protocol

import torch
from torch import Tensor, fx, nn

from pippin.capture.movement import CASTS, GATHERS, OVERWRITES, REARRANGEMENTS, SHAPE_READERS
from pippin.capture.nodes import arguments_of, dtype_of, operator_of
from pippin.capture.origins import origin_of, refusal_at
from pippin.capture.program import Update
from pippin.capture.state.objects import ObjectSnapshot
from pippin.capture.trace.changes import has_same_form
from pippin.capture.trace.internals import pytree
from pippin.capture.trace.result import Trace
from pippin.errors import Refused

aten = torch.ops.aten

AS_BUFFER = "Keep it in a buffer of fixed shape, made with register_buffer in __init__."
_MOVE = {*REARRANGEMENTS, *OVERWRITES, *CASTS, aten.copy, aten.where, aten.masked_fill, getitem}
_IGNORE_FIRST = SHAPE_READERS | {aten.copy, aten.fill, aten.zero}
_PRODUCTS = {aten.matmul, aten.bmm, aten.baddbmm, aten.einsum}
_LAYERS = _PRODUCTS | {
    *(aten.linear, aten.addmm, aten.mm, aten.embedding, aten.scaled_dot_product_attention),
    *(aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose1d),
}
# All the digits take four times the room, and tens of ops. A larger state is a cache.
_LARGEST_EXACT = 1 << 16


def find_state(traces: Sequence[Trace], objects: ObjectSnapshot) -> dict[Tensor, Update]:
    """The tensors that some entry point changes, and that one reads or that are buffers."""
    used = {tensor for trace in traces for node, tensor in trace.held.items() if node.users}
    buffers = {tensor for module in objects.modules for tensor in module._buffers.values()}
    changed = {
        tensor: None
        for trace in traces
        for tensor, after in trace.updates.items()
        if tensor in used or (tensor in buffers and has_same_form(tensor, after.meta["val"]))
    }
    refusals = [
        refusal_at(
            origin_of(trace.updates[tensor]),
            objects.tensors.get(tensor, "a tensor"),
            *fault,
            "state",
        )
        for trace in traces
        for tensor in changed
        if tensor in trace.updates and (fault := _fault(tensor, trace, objects, used))
    ]
    if refusals:
        raise Refused(refusals)
    return {tensor: max(updates_of(tensor, traces, changed)) for tensor in changed}


def _fault(
    tensor: Tensor, trace: Trace, objects: ObjectSnapshot, used: set[Tensor]
) -> tuple[str, str] | None:
    new = trace.updates[tensor].meta["val"]
    if isinstance(tensor, nn.Parameter):
        return (
            "the model changes this parameter, and only buffers become state",
            "Make it a buffer; or, for a constraint such as max_norm, apply it once beforehand.",
        )
    if tensor not in objects.tensors:
        return "the model changes a tensor that none of its modules holds", AS_BUFFER
    if not has_same_form(tensor, new):
        return (
            f"it is {tensor.dtype} {tuple(tensor.shape)} before a call and {new.dtype}"
            f" {tuple(new.shape)} after, and state has one type and shape",
            "Make it at its full size and final dtype, and write into slices of it, as"
            " transformers' StaticCache does.",
        )
    if _is_shared(tensor, trace, objects, used):
        return (
            "it shares its memory with another of the model's tensors",
            "Give each its own clone.",
        )
    return None


def _is_shared(tensor: Tensor, trace: Trace, objects: ObjectSnapshot, used: set[Tensor]) -> bool:
    """Whether two names for one tensor come apart in a call, or two tensors become one."""
    successors = [new for old, new in trace.replaced if old is tensor]
    if len(set(successors)) > 1 or 0 < len(successors) < objects.counts[tensor]:
        return True
    twins = {other for other, after in trace.updates.items() if after is trace.updates[tensor]}
    if len(twins) > 1 and not twins.isdisjoint(trace.written):
        return True
    memory = tensor.untyped_storage()
    return any(other is not tensor and other.untyped_storage() is memory for other in used)


class BufferUses(Protocol):
    """The part of a trace that shows how its buffers change."""

    module: fx.GraphModule
    held: dict[fx.Node, Tensor]
    updates: dict[Tensor, fx.Node]


def updates_of(
    tensor: Tensor, traces: Sequence[BufferUses], states: dict[Tensor, None]
) -> Iterator[Update]:
    for trace in traces:
        if (after := trace.updates.get(tensor)) is None:
            continue
        node = after
        while operator_of(node) in OVERWRITES:
            node = node.args[0]  # type: ignore[assignment]
        is_partial = trace.held.get(node) is tensor
        if after in _computed_from_state(trace, states, past_attention=not is_partial):
            yield Update.ACCUMULATED
        elif _needs_all_digits(tensor, trace, traces):
            yield Update.EXACT
        else:
            yield Update.IN_PARTS if is_partial else Update.REPLACED


def _needs_all_digits(tensor: Tensor, writer: BufferUses, traces: Sequence[BufferUses]) -> bool:
    """Whether a small state neither comes straight from layers, nor goes only to them."""
    if tensor.dtype not in (torch.float32, torch.float64) or tensor.numel() > _LARGEST_EXACT:
        return False

    def data(node: fx.Node) -> list[fx.Node]:
        casts = operator_of(node) in (aten.copy, *CASTS)
        return [x for x in node.all_input_nodes if casts or dtype_of(x) == dtype_of(node)]

    sources = _past_moves([writer.updates[tensor]], data)
    computed = (x for x in sources if x not in writer.held or dtype_of(x) != tensor.dtype)
    if all(map(_is_layer, computed)):
        return False
    reads = [node for trace in traces for node, held in trace.held.items() if held is tensor]
    updates = [trace.updates.get(tensor) for trace in traces]

    def readers(node: fx.Node) -> list[fx.Node]:
        # The graph returns each state's new value, besides the model's results.
        returned = [
            x for user in node.users if user.op == "output" for x in pytree.tree_leaves(user.args)
        ]
        is_result = returned.count(node) > updates.count(node)
        return [user for user in node.users if user.op != "output" or is_result]

    first = [user for node in reads for user in readers(node)]
    return not all(
        _is_layer(x) or operator_of(x) in _IGNORE_FIRST for x in _past_moves(first, readers)
    )


def _past_moves(nodes: list[fx.Node], step: Callable[[fx.Node], list[fx.Node]]) -> set[fx.Node]:
    """Where walks from `nodes` end, if they pass only calls that move data."""
    seen, ends = set(), set()
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            if operator_of(node) in _MOVE or getattr(node.target, "is_view", False):
                nodes += step(node)
            else:
                ends.add(node)
    return ends


def _is_layer(node: fx.Node) -> bool:
    return operator_of(node) in _LAYERS


def _computed_from_state(
    trace: BufferUses, states: dict[Tensor, None], past_attention: bool
) -> set[fx.Node]:
    """The nodes that hold the result of arithmetic on a state, where rounding would build up.

    A layer's keys come from attending to those of the layers below, which does not build up.
    """
    reached = {node for node, tensor in trace.held.items() if tensor in states}
    computed: set[fx.Node] = set()
    for node in trace.module.graph.nodes:
        op = operator_of(node)
        if op is aten.scaled_dot_product_attention or op in _PRODUCTS:
            has_weight = any(x in trace.held and x not in reached for x in node.all_input_nodes)
            if not past_attention and not has_weight:
                continue
        sources = node.all_input_nodes[op in _IGNORE_FIRST :]
        if op in OVERWRITES or op in GATHERS or op is aten.where:
            sources = [x for x in sources if dtype_of(x) == dtype_of(node)]
        if reached.isdisjoint(sources) or not getattr(dtype_of(node), "is_floating_point", True):
            continue
        reached.add(node)
        options = arguments_of(node)
        adds = options.get("accumulate") or options.get("reduce")
        moves = (op in _MOVE or getattr(node.target, "is_view", False)) and not adds
        if not moves or not computed.isdisjoint(sources):
            computed.add(node)
    return computed
