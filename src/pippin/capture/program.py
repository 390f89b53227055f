"""The result of capture."""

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
