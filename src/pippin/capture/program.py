"""The result of capture."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import sympy
import torch
from torch import fx

from pippin.capture.sizes.prover import holds_at
from pippin.capture.trace.internals import ValueRanges
from pippin.errors import Refusal
from pippin.package.signature import Signature


class Weight(NamedTuple):
    """A parameter, or any other tensor that the module holds and never changes."""

    name: str
    tensor: torch.Tensor


class Update(IntEnum):
    """How a buffer is updated. Where entry points differ, the later member wins."""

    REPLACED = 0
    IN_PARTS = 1
    """Parts are overwritten, as in a cache."""
    EXACT = 2
    """It is only stored, but between pieces of arithmetic that rounding it would spoil."""
    ACCUMULATED = 3
    """It is computed from the old value, so that rounding would build up."""


class State(NamedTuple):
    """A buffer that some entry point changes."""

    name: str
    before: fx.Node
    after: fx.Node
    """The same as `before` in an entry point that does not change it."""
    initial: torch.Tensor
    update: Update = Update.IN_PARTS


class Condition(NamedTuple):
    """A test that the sizes must pass, and that is not proved over their ranges."""

    expression: sympy.Basic
    refusal: Refusal


class Assertion(NamedTuple):
    """A test that the inputs must pass, which the package makes at run time."""

    expression: sympy.Basic
    sources: dict[sympy.Symbol, fx.Node]
    """The tensor of one element that each symbol stands for. Other symbols are sizes."""


@dataclass
class Capture:
    """A graph of ATen calls that mutate nothing, and what its placeholders and results are."""

    module: fx.GraphModule
    inputs: dict[str, fx.Node]
    """By feature name, as are the outputs."""
    outputs: dict[str, fx.Node]
    weights: dict[fx.Node, Weight]
    states: list[State]
    ranges: dict[sympy.Symbol, ValueRanges]
    dims: dict[str, sympy.Expr]
    """The symbol of each flexible size, by the name of its Dim."""
    signature: Signature
    stretched: dict[sympy.Symbol, int] = field(default_factory=dict)
    """The example's sizes, where the trace may have used others."""
    conditions: list[Condition] = field(default_factory=list)
    assertions: list[Assertion] = field(default_factory=list)
    needs_verifying: bool = False
    """Whether the model does something else for a size of 1, which may or may not matter."""

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    def example_sizes(self) -> dict[sympy.Symbol, int]:
        """The value that each flexible size of the inputs had in the example."""
        examples = [node.meta["val"] for node in self.inputs.values()]
        sizes = [size for example in examples for size in getattr(example, "shape", [example])]
        return {
            symbol: self.stretched.get(symbol, int(size.node.shape_env.backed_var_to_val[symbol]))
            for size in sizes
            if isinstance(size, torch.SymInt)
            for symbol in sorted(size.node.expr.free_symbols, key=str)
            if symbol in size.node.shape_env.backed_var_to_val
        }

    def unmet(self, sizes: Mapping[sympy.Symbol, int]) -> list[Refusal]:
        """The refusals of the conditions that these fixed sizes do not satisfy."""
        unmet = (why for test, why in self.conditions if not holds_at(test, dict(sizes)))
        return list(dict.fromkeys(unmet))


def shape_at(node: fx.Node, sizes: Mapping[sympy.Symbol, int]) -> tuple[int, ...]:
    return tuple(size_at(size, sizes) for size in getattr(node.meta["val"], "shape", ()))


def size_at(size: int | torch.SymInt, sizes: Mapping[sympy.Symbol, int]) -> int:
    """Evaluates a size. One that depends on the data counts as 1."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    values = {symbol: sympy.Integer(sizes.get(symbol, 1)) for symbol in expression.free_symbols}
    return int(expression.xreplace(values))
