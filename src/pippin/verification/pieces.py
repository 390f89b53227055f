"""Finds the pieces that an output is joined from, such as boxes beside scores."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from pippin.package.flow import RESHAPES, Flow
from pippin.package.program import Function, Operand, tensor_type


def joined_pieces(function: Function) -> dict[str, Tensor]:
    """By output, the number of the piece that each element is from, in a shape that broadcasts."""
    flow = Flow(function.block)
    found = {x.name: _numbered(x, flow, itertools.count()) for x in function.block.outputs}
    return {name: pieces for name, pieces in found.items() if pieces is not None}


def _numbered(operand: Operand, flow: Flow, numbers: Iterator[int]) -> Tensor | None:
    op = flow.producer(operand, "concat", "stack", "transpose", "cast", *RESHAPES)
    if op is None:
        return None
    if op.type not in ("concat", "stack"):
        if (pieces := _numbered(op.operand("x"), flow, numbers)) is None:
            return None
        if op.type == "transpose":
            return pieces.permute(op.literal("perm"))
        before, after = tensor_type(op.operand("x")).shape, tensor_type(operand).shape
        if before == after:
            return pieces
        return None if None in (*before, *after) else pieces.expand(before).reshape(after)  # type: ignore[arg-type]

    axis, parts = op.literal("axis"), []
    if op.literal("interleave"):
        return None
    for value in op.inputs["values"]:
        shape = tensor_type(value).shape
        if (part := _numbered(value, flow, numbers)) is None:
            part = torch.full([1] * len(shape), next(numbers))
        if op.type == "stack":
            parts.append((part.unsqueeze(axis), 1))
        elif length := shape[axis]:
            parts.append((part, length))
        else:
            return None
    axis %= parts[0][0].ndim
    common = [max(sizes) for sizes in zip(*(part.shape for part, _ in parts), strict=True)]
    sized = [part.expand(*common[:axis], length, *common[axis + 1 :]) for part, length in parts]
    return torch.cat(sized, axis)
