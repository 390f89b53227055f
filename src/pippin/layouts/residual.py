"""The residual stream, where models such as Gemma outgrow fp16."""

import math
from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import operator_of
from pippin.graph.decoder import EXACT, Component, shape_of
from pippin.graph.passes.tables import Evaluator

aten = torch.ops.aten

_ROOM = 2.0**15


def residual_sums(component: Component) -> dict[fx.Node, None]:
    """In order, the sums that nothing reads but RMS norms and other such sums."""
    found: dict[fx.Node, None] = {}
    for node in reversed(component.from_tokens()):
        is_sum = operator_of(node) is aten.add and not node.kwargs
        if is_sum and all(
            user in found or operator_of(user) is aten.rms_norm for user in node.users
        ):
            found[node] = None
    return dict.fromkeys(reversed(found))


def widen_residual_stream(component: Component) -> None:
    """The norms read the stream in fp32, so summing it in fp32 costs no more casts."""
    for node in residual_sums(component):
        node.meta[EXACT] = True


def scale_residual_stream(component: Component) -> None:
    """Shrinks the stream by a power of two, which RMS norms cannot see, if it could overflow.

    That is known without running the model where what is added to it comes straight from a norm.
    """
    sums = residual_sums(component)
    terms = {term for total in sums for term in total.args if term not in sums}
    normed: list[Any] = [term for term in terms if _is_weighted_norm(term)]
    weights = Evaluator(component, 1)
    bounds = (weights.value(x.args[2]).float().abs() * math.sqrt(shape_of(x)[-1]) for x in normed)
    bound = float(sum(bounds, torch.zeros(1)).max())
    if bound <= _ROOM or not all(isinstance(term, fx.Node) for term in terms):
        return
    factor = 2.0 ** -math.ceil(math.log2(bound / _ROOM))

    def shrunk(node: Any, before: fx.Node) -> fx.Node:
        return component.call(before, aten.mul.Tensor, node, factor, example=node.meta["val"])

    for total in sums:
        term: Any
        for index, term in enumerate(total.args):
            if term in normed:
                term.update_arg(2, shrunk(term.args[2], term))
            elif term not in sums:
                total.update_arg(index, shrunk(term, total))
        for user in list(total.users):
            if operator_of(user) is aten.rms_norm:
                user.update_arg(3, user.args[3] * factor**2)  # type: ignore[operator]


def _is_weighted_norm(term: Any) -> bool:
    return operator_of(term) is aten.rms_norm and term.args[2] is not None and len(term.users) == 1
