"""The calls that a conversion is verified with."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor, nn, ops

from pippin.capture import nesting
from pippin.capture.nodes import operator_of
from pippin.capture.program import Capture, shape_at, size_at
from pippin.package.signature import Leaf, Signature, ends
from pippin.verification.reference import Call
from pippin.verification.samples import Inputs, sorted_like, varied, with_zero_indices

Sizes = Mapping[sympy.Symbol, int]
Example = tuple[tuple[Any, ...], dict[str, Any]]

# Past this many elements in all inputs and results, a call is reported as not tried.
MOST_ELEMENTS = 1 << 27
_SEARCHES = (ops.aten.searchsorted, ops.aten.bucketize)


def given_call(
    entry: str, module: nn.Module, signature: Signature, example: Example, label: str
) -> Call:
    def arguments() -> Example:
        return nesting.cloned(example)

    return Call(entry, module, signature, arguments, label, is_required=True)


class CallMaker:
    """Makes calls like the example, at any sizes that the capture allows."""

    def __init__(self, entry: str, module: nn.Module, capture: Capture, example: Example) -> None:
        self._capture = capture
        self._prefix = "" if entry == "main" else f"{entry}: "
        self.example = given_call(
            entry, module, capture.signature, example, f"{self._prefix}the example"
        )
        self._given, self._leaves = example, nesting.leaves(example)
        flat = ends(*capture.signature.arguments.values())
        self._features = {end.feature: at for at, end in enumerate(flat) if isinstance(end, Leaf)}
        self._searches = [node for node in capture.graph.nodes if operator_of(node) in _SEARCHES]
        self._made = 0
        self.skipped: list[str] = []

    def at(self, all_sizes: Sequence[Sizes]) -> Iterator[Call]:
        for sizes in all_sizes:
            shapes = {name: shape_at(node, sizes) for name, node in self._capture.inputs.items()}
            described = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            results = [shape_at(node, sizes) for node in self._capture.outputs.values()]
            if sum(map(math.prod, (*shapes.values(), *results))) > MOST_ELEMENTS:
                self.skipped.append(f"{self._prefix}{described}, which is too large")
                continue
            self._made += 1
            label = f"{self._prefix}sample {self._made} ({described})"
            given = {name: self._leaves[at] for name, at in self._features.items()}
            tensors = {name: item for name, item in given.items() if isinstance(item, Tensor)}
            numbers = {
                name: size_at(self._capture.inputs[name].meta["val"], sizes)
                for name in given.keys() - tensors.keys()
            }
            values = varied(tensors, shapes, self._made)
            if self._searches:
                values = self._searchable(values, tensors)
            fallback = self._call(with_zero_indices(values) | numbers, label, None)
            yield self._call(values | numbers, label, fallback)

    def _searchable(self, values: Inputs, example: Inputs) -> dict[str, Tensor]:
        """The result of searching a sequence that is out of order is undefined."""
        ordered = sorted_like(values, example)
        names: dict[Any, str] = {node: name for name, node in self._capture.inputs.items()}
        for search in self._searches:
            sequence, sorter = names.get(search.args[0]), names.get(search.kwargs.get("sorter"))
            if sequence and sorter:
                ordered[sorter] = ordered[sequence].argsort()
        return ordered

    def _call(self, values: Mapping[str, Any], label: str, fallback: Call | None) -> Call:
        leaves = list(self._leaves)
        for name, at in self._features.items():
            old = leaves[at]
            leaves[at] = values[name].to(old.device) if isinstance(old, Tensor) else values[name]
        example = nesting.with_leaves(self._given, leaves)
        first = self.example
        made = given_call(first.entry, first.module, first.signature, example, label)
        return replace(made, fallback=fallback, is_required=False)


def range_ends(capture: Capture) -> list[Sizes]:
    """The example's sizes, all the smallest, and each largest with the others small."""
    example = capture.example_sizes()
    smallest = {symbol: int(max(1, capture.ranges[symbol].lower)) for symbol in example}
    # An integer argument need have no upper bound.
    upper = {symbol: capture.ranges[symbol].upper for symbol in example}
    corner = {s: int(upper[s]) if upper[s].is_Integer else abs(example[s]) + 1 for s in example}
    largest = [smallest | {symbol: corner[symbol]} for symbol in example]
    # Where one size may not pass another, only the corner with both large is a valid input.
    corners = [corner] if math.prod(corner.values()) <= 1 << 12 else []
    tried = [example, smallest, *largest, *corners]
    return [sizes for index, sizes in enumerate(tried) if sizes not in tried[:index]]
