"""Branches, loops and state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from pippin.package.types import Target
from pippin.runtime.ops.registry import Results, op
from pippin.runtime.state import Cell
from pippin.runtime.tensors import MAX_LOOP_TRIPS

Blocks = Sequence[Callable[..., tuple[Any, ...]]]


class EndlessLoop(ValueError):
    """The loops of one prediction have passed their limit."""


@op()
def cond(pred: bool, blocks: Blocks) -> Results:
    if_true, if_false = blocks
    return if_true() if pred else if_false()


@op()
def while_loop(loop_vars: tuple[Any, ...], blocks: Blocks, trips: Iterator[int]) -> Results:
    """`trips` is shared by all the loops of a prediction, so that nesting cannot multiply it."""
    condition, body = blocks
    while condition(*loop_vars)[0]:
        if next(trips, None) is None:
            raise EndlessLoop(f"loops passed the limit of {MAX_LOOP_TRIPS:,} trips in a prediction")
        loop_vars = body(*loop_vars)
    return loop_vars


@op(since=Target.IOS18)
def read_state(input: Cell) -> Tensor:
    return input.value


@op(since=Target.IOS18, alike=("input", "data"))
def write_state(input: Cell, data: Tensor) -> None:
    if data.shape != input.value.shape:
        raise ValueError(f"the state has shape {tuple(input.value.shape)}, not {tuple(data.shape)}")
    input.write(data)
