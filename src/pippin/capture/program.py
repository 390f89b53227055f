"""The result of capture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch
from torch import fx
from torch.utils._sympy.value_ranges import ValueRanges

from pippin.package.signature import Signature


class Weight(NamedTuple):
    """A parameter, or any other tensor that the module holds and never changes."""

    name: str
    tensor: torch.Tensor


class State(NamedTuple):
    """A buffer that the module changes."""

    name: str
    before: fx.Node
    after: fx.Node
    initial: torch.Tensor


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
    """What each of the user's named Dims became."""
    signature: Signature

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    def example_sizes(self) -> dict[sympy.Symbol, int]:
        """The value that each flexible size of the inputs had in the example."""
        examples = [node.meta["val"] for node in self.inputs.values()]
        sizes = [size for example in examples for size in getattr(example, "shape", [example])]
        return {
            symbol: int(size.node.shape_env.backed_var_to_val[symbol])
            for size in sizes
            if isinstance(size, torch.SymInt)
            for symbol in sorted(size.node.expr.free_symbols, key=str)
        }


def shape_at(node: fx.Node, sizes: Mapping[sympy.Symbol, int]) -> tuple[int, ...]:
    return tuple(size_at(size, sizes) for size in getattr(node.meta["val"], "shape", ()))


def size_at(size: int | torch.SymInt, sizes: Mapping[sympy.Symbol, int]) -> int:
    """A size that depends on the data counts as 1."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    values = {symbol: sympy.Integer(sizes.get(symbol, 1)) for symbol in expression.free_symbols}
    return int(expression.xreplace(values))
