"""Refuses a graph in which tokens affect each other anywhere that has no cache."""

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pippin.capture.nodes import arguments_of, operator_of
from pippin.errors import Refused
from pippin.language.attention import ATTENTION, MASK
from pippin.language.graph import WITH_HISTORY, TextGraph, flexible_axes, refusal, shape_of

aten = torch.ops.aten

# These name an axis without acting along it, or else change its size, which shows.
_ONLY_NAME_AXES = {
    aten.unsqueeze,
    aten.squeeze,
    aten.stack,
    aten.slice,
    aten.unflatten,
    aten.permute,
}
WITHOUT_CACHE = "To convert one pass with no cache, give pippin.convert example inputs."
_OWN_MASK = "the model reads or changes its attention mask, or builds one by itself"
_ALONG_ALL_AXES = {
    *(aten.avg_pool1d, aten.max_pool1d, aten.conv_transpose1d, aten.group_norm, aten.instance_norm),
    *(aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu),
}
_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.convolution}


def require_tokenwise(text: TextGraph) -> None:
    from_tokens = text.from_tokens()
    masks = text.calls_of(MASK)
    refusals = [refusal(user, _OWN_MASK) for mask in masks for user in mask.users]
    tainted = set()
    for node in from_tokens:
        if node.target is ATTENTION:
            if isinstance(node.args[3], fx.Node):
                refusals.append(refusal(node, _OWN_MASK))
        elif any(source in tainted for source in node.all_input_nodes):
            tainted.add(node)
        elif node.target is not WITH_HISTORY and _mixes(node, from_tokens):
            reason = "this carries information between tokens outside attention, with no cache"
            refusals.append(refusal(node, reason))
            tainted.add(node)
    if refusals:
        raise Refused(refusals, WITHOUT_CACHE)


def _mixes(node: fx.Node, from_tokens: dict[fx.Node, None]) -> bool:
    sources = [source for source in node.all_input_nodes if source in from_tokens]
    if any(source.target is WITH_HISTORY for source in sources):
        return False
    has_tokens = any(map(flexible_axes, sources))
    for result in pytree.tree_leaves(node.meta.get("val")):
        sizes = [shape_of(result)[axis] for axis in flexible_axes(result)]
        if len(sizes) > 1 or (has_tokens and not sizes):
            return True
        if sizes and not sizes[0].as_coeff_Mul()[1].is_Symbol:
            return True
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        examples = (source.meta.get("val") for source in node.all_input_nodes)
        return any(isinstance(example, torch.SymInt | torch.SymFloat) for example in examples)
    subject = next(iter(pytree.tree_leaves(node.args)), None)
    rank = len(shape_of(subject))
    return bool(rank) and any(
        axis % rank in flexible_axes(subject) for axis in _acted_on(node, rank)
    )


def _acted_on(node: fx.Node, rank: int) -> list[int]:
    """The axes of its first operand along which a call moves or combines values."""
    op, arguments = operator_of(node), arguments_of(node)
    if op in _ONLY_NAME_AXES:
        return []
    if op in _CONVOLUTIONS:
        kernel = shape_of(arguments["weight"])
        return [axis for axis in range(2, rank) if kernel[axis] > 1]
    if op is aten.scaled_dot_product_attention:
        return [-2] if flexible_axes(arguments["key"]) else []
    if op in _ALONG_ALL_AXES:
        return list(range(rank))
    if op in (aten.tril, aten.triu):
        return [-2, -1]
    if op in (aten.pad, aten.constant_pad_nd):
        return [-1 - index // 2 for index, amount in enumerate(arguments["pad"]) if amount != 0]
    if op in (aten.index, aten.index_put):
        return [axis for axis, index in enumerate(arguments["indices"]) if index is not None]
    axes = pytree.tree_leaves([arguments.get("dim"), arguments.get("dims")])
    return [axis for axis in axes if axis is not None]
