"""Turns whatever depends on positions alone, such as RoPE, into tables computed in float32."""

import functools
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from pippin.capture.nodes import operator_of
from pippin.capture.origins import refusal_of
from pippin.errors import PippinError, Refused
from pippin.graph.decoder import (
    Component,
    Decoder,
    data_inputs,
    flexible_axes,
    shape_of,
)
from pippin.graph.ops.tokenwise import at_positions
from pippin.sources.mapping import InFloat32

_UNINITIALIZED = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like)


def tabulate_positions(decoder: Decoder) -> None:
    from_tokens = decoder.from_tokens()
    by_length = _merge_equal_calls(decoder, from_tokens)
    whole = Evaluator(decoder, decoder.context)
    prefixes = [Evaluator(decoder, length) for length in {2, 3, decoder.context // 2}]
    refusals, tables = [], {}
    for node in by_length:
        if not isinstance(node.meta.get("val"), Tensor):
            continue
        if not any(user in from_tokens for user in node.users):
            continue
        axes = flexible_axes(node)
        if [shape_of(node)[axis] for axis in axes] not in ([], [decoder.length]):
            reason = "this relates positions to each other outside attention"
            refusals.append(refusal_of(node, reason, "", "uncacheable"))
            continue
        table = _whole_table(whole, node)
        if not all(_starts_with(table, prefix.value(node)) for prefix in prefixes):
            reason = (
                "this changes for earlier tokens as the text grows, which a cache cannot follow"
            )
            refusals.append(
                refusal_of(node, reason, "A shorter context may avoid that.", "uncacheable")
            )
        tables[node] = table
    if refusals:
        raise Refused(refusals)
    for node, table in tables.items():
        node.replace_all_uses_with(_look_up(decoder, node, table))
    decoder.prune()


def _look_up(decoder: Decoder, node: fx.Node, table: Tensor) -> fx.Node:
    if not (axes := flexible_axes(node)):
        return decoder.constant(table)
    first = table.narrow(axes[0], 0, 1)
    stored = decoder.constant(first.clone() if (table == first).all() else table)
    return decoder.call(node, at_positions, stored, axes[0], decoder.positions)


class Evaluator:
    """Computes nodes that do not depend on the tokens, for a text of one length."""

    def __init__(self, component: Component, length: int) -> None:
        self._capture = component.capture
        self.length = length
        self.value = functools.cache(self._compute)

    def _compute(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if node in self._capture.weights:
            return self._capture.weights[node].tensor
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._capture.module)
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._number(example.node.expr)

        def argument(source: fx.Node) -> Any:
            like = source.meta.get("val")
            if source in data_inputs(node) or not isinstance(like, Tensor):
                return self.value(source)
            return torch.empty(list(map(self._number, shape_of(source))), dtype=like.dtype)

        args, kwargs = fx.map_arg((node.args, node.kwargs), argument)
        # At another length, an operand may have other strides.
        op: Any = torch.reshape if node.target is torch.ops.aten.view.default else node.target
        with torch.no_grad(), InFloat32():
            result = op(*args, **kwargs)
        if operator_of(node) in _UNINITIALIZED:
            return result.new_zeros(()).expand_as(result)
        # Where a model asks for 16 bits itself, their rounding is part of what it computes.
        return result.to(example.dtype) if isinstance(example, Tensor) else result

    def _number(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        found = size.subs(dict.fromkeys(self._capture.dims.values(), self.length))
        return int(found) if found.is_Integer else float(found) if found.is_number else bool(found)


def _merge_equal_calls(decoder: Decoder, from_tokens: dict[fx.Node, None]) -> list[fx.Node]:
    """The calls that see the text's length or types but not its tokens, each kept once."""
    seen: dict[Hashable, fx.Node] = {}
    reached = set(from_tokens)
    for node in list(decoder.graph.nodes):
        if (
            node.op != "call_function"
            or node in reached
            or reached.isdisjoint(node.all_input_nodes)
        ):
            continue
        twin = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        reached.add(twin)
        if twin is not node:
            node.replace_all_uses_with(twin)
            decoder.graph.erase_node(node)
    return list(seen.values())


def _whole_table(whole: Evaluator, node: fx.Node) -> Tensor:
    try:
        return whole.value(node)
    except IndexError:
        raise PippinError(
            f"This model has learned fewer than {whole.length} positions. Pass a smaller context."
        ) from None


def _starts_with(table: Tensor, prefix: Tensor) -> bool:
    return torch.allclose(table[tuple(map(slice, prefix.shape))], prefix, atol=1e-5)
