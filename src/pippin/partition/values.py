"""What the values of a captured graph are, as far as moving them is concerned."""

import math
from collections.abc import Container, Mapping

import sympy
import torch
from torch import Tensor, fx

from pippin.capture.program import Capture, shape_at
from pippin.capture.trace.internals import free_unbacked_symbols
from pippin.package.types import MAX_RANK
from pippin.partition.sizes import is_number


def elements(*nodes: fx.Node) -> int:
    """Counts the nodes' elements. A flexible size counts as 1, as in the checker."""
    return sum(math.prod(shape_at(node, {})) for node in nodes if "val" in node.meta)


def smallest_sizes(capture: Capture) -> dict[sympy.Symbol, int]:
    return {size: max(1, int(capture.ranges[size].lower)) for size in capture.example_sizes()}


def why_not_a_feature(node: fx.Node, smallest: Mapping[sympy.Symbol, int]) -> str | None:
    """What keeps a value from entering or leaving Core ML, if anything does."""
    example = node.meta.get("val")
    if node.op == "placeholder" and isinstance(example, torch.SymInt):
        return None
    if not isinstance(example, Tensor):
        return "is a number, not a tensor" if is_number(node) else "is not one tensor"
    if example.ndim + example.is_complex() > MAX_RANK:
        return f"has more than {MAX_RANK} axes"
    if free_unbacked_symbols(list(example.shape)):
        return "has a size that depends on the data"
    return "can be empty" if min(shape_at(node, smallest), default=1) <= 0 else None


def constant_nodes(capture: Capture, excluded: Container[fx.Node]) -> set[fx.Node]:
    """The weights, and the calls whose results follow from the weights alone."""
    constants = set(capture.weights)
    for node in capture.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_candidate = node.op in ("call_function", "get_attr") and node not in excluded
        if is_candidate and not is_random and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants
