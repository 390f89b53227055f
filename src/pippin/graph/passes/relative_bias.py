"""Recognises a bias on attention scores that each query looks up by its distance to the key."""

from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import arguments_of, operator_of
from pippin.graph.decoder import Decoder, shape_of
from pippin.graph.masks import checked_rows
from pippin.graph.passes.tables import Evaluator

aten = torch.ops.aten


def relative_operands(decoder: Decoder, bias: Any) -> list[fx.Node] | None:
    """The first two operands of the `relative_bias` that equals `bias`, if there is one."""
    if operator_of(bias) is aten.mul and shape_of(bias.args[1])[-1:] == (1,):
        if found := relative_operands(decoder, bias.args[0]):
            example = found[0].meta["val"]
            found[0] = decoder.call(bias, bias.target, found[0], bias.args[1], example=example)
        return found
    hidden = None
    if operator_of(bias) is aten.masked_fill and bias.args[2] == 0:
        bias, hidden = bias.args[:2]
    if operator_of(bias) is not aten.gather or arguments_of(bias)["dim"] not in (-1, 3):
        return None
    table, _, index = bias.args
    width, from_tokens = shape_of(table)[-1], decoder.from_tokens()
    if not isinstance(width, int) or index in from_tokens or hidden in from_tokens:
        return None
    whole, rows = Evaluator(decoder, decoder.context), checked_rows(decoder.context)
    columns = whole.value(index)[..., rows, :]
    if hidden is not None:
        columns = columns.masked_fill(whole.value(hidden)[..., rows, :], width)
    by_distance = columns[0, 0, -1].flip(0)
    distance = rows[:, None] - torch.arange(decoder.context)
    is_relative = ((columns == by_distance[distance]) | (distance < 0)).all()
    return [table, decoder.constant(by_distance)] if is_relative else None
