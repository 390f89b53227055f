"""Refuses a graph in which tokens affect each other anywhere but in an op that has state."""

import operator

import torch
from torch import fx

from pippin.capture.nodes import arguments_of, operator_of
from pippin.capture.origins import refusal_of
from pippin.capture.trace.internals import pytree
from pippin.errors import Refused
from pippin.graph.decoder import Decoder, data_inputs, flexible_axes, shape_of
from pippin.graph.ops.attention import attend
from pippin.graph.ops.recurrence import with_history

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
OWN_MASK = "the model reads or changes its attention mask, or builds one by itself"
_ALONG_ALL_AXES = {
    *(aten.avg_pool1d, aten.max_pool1d, aten.conv_transpose1d, aten.group_norm, aten.instance_norm),
    *(aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu),
}
_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.convolution}


def require_tokenwise(decoder: Decoder) -> None:
    from_tokens = decoder.from_tokens()
    stateful = {each for call in decoder.stateful_calls() for each in (call, *_results(call))}
    with_earlier = {result for call in decoder.calls_of(with_history) for result in call.users}
    refusals = []
    tainted: set[fx.Node] = set()
    for node in from_tokens:
        if node.target is attend and flexible_axes(node.args[1]):
            refusals.append(refusal_of(node, OWN_MASK, "", "uncacheable"))
        elif not tainted.isdisjoint(node.all_input_nodes):
            tainted.add(node)
        elif _slides(node) and node.args[0] in with_earlier:
            if shape_of(node)[flexible_axes(node)[0]] != decoder.length:
                with_earlier.add(node)
        elif node not in stateful and (
            _mixes(node, from_tokens) or not with_earlier.isdisjoint(data_inputs(node))
        ):
            reason = "this carries information between tokens outside attention, with no cache"
            refusals.append(refusal_of(node, reason, "", "uncacheable"))
            tainted.add(node)
    if refusals:
        raise Refused(refusals, WITHOUT_CACHE)


def _results(call: fx.Node) -> list[fx.Node]:
    return [user for user in call.users if user.target is operator.getitem]


def _slides(node: fx.Node) -> bool:
    """Whether it is a window that moves along the tokens, and keeps at least the text's length."""
    op = operator_of(node)
    if op not in (aten.conv1d, aten.unfold, aten.slice) or len(flexible_axes(node)) != 1:
        return False
    given = arguments_of(node)
    extra, rest = shape_of(node)[flexible_axes(node)[0]].as_coeff_Add()
    is_dense = given.get("step", 1) == 1 and not any(given.get("padding", ()))
    has_one_source = not any(map(flexible_axes, node.all_input_nodes[1:]))
    return is_dense and has_one_source and rest.is_Symbol and extra >= 0


def _mixes(node: fx.Node, from_tokens: dict[fx.Node, None]) -> bool:
    sources = [source for source in node.all_input_nodes if source in from_tokens]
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
