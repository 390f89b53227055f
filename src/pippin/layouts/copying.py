"""Builds a new capture from copies of a decoder's calls, and calls of its own."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from pippin.capture.nodes import needed_by
from pippin.capture.program import Capture, size_at
from pippin.capture.trace.internals import ValueRanges
from pippin.graph.decoder import Decoder


class Copier:
    def __init__(self, decoder: Decoder, lengths: range) -> None:
        """`lengths` are the numbers of tokens that the new graph takes."""
        self.decoder, self.lengths = decoder, lengths
        self.tokens = decoder.ids.meta["val"].shape[1]
        """The symbolic number of tokens, for examples."""
        self.sizes = {decoder.length: lengths[0]} if len(lengths) == 1 else {}
        """What `lower` is to fix."""
        self.capture: Capture = replace(
            decoder.capture,
            module=fx.GraphModule(torch.nn.Module(), fx.Graph()),
            inputs={},
            outputs={},
            weights={},
            states=[],
            ranges=decoder.capture.ranges | {decoder.length: ValueRanges(1, lengths[-1])},
            stretched={decoder.length: 1},
            conditions=[],
            assertions=[],
        )
        for name, child in decoder.capture.module.named_children():
            self.capture.module.add_module(name, child)
        self.graph = self.capture.graph
        self.copies: dict[fx.Node, fx.Node] = {}
        self.origin: dict[str, Any] = {}
        """The `meta` that new calls inherit."""
        self._made: dict[Any, Any] = {}

    def example(self, *shape: Any, dtype: torch.dtype = torch.float32) -> Any:
        key = dtype, *(size if isinstance(size, int) else size.node.expr for size in shape)
        if key not in self._made:
            self._made[key] = self.decoder.ids.meta["val"].new_empty(shape, dtype=dtype)
        return self._made[key]

    def call(self, target: Any, *args: Any, example: Any, **kwargs: Any) -> fx.Node:
        """A new call, unless an equal one was made."""
        key = target, repr(args), repr(kwargs)
        if key not in self._made:
            self._made[key] = self.graph.call_function(target, args, kwargs)
            self._made[key].meta = self.origin | {"val": example}
        return self._made[key]

    def placeholder(self, name: str, example: Any) -> fx.Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = example
        return node

    def constant(self, tensor: torch.Tensor) -> fx.Node:
        if tensor not in self._made:
            self._made[tensor] = self.copy(self.decoder.constant(tensor))
        return self._made[tensor]

    def to_copy(self, wanted: list[fx.Node]) -> list[fx.Node]:
        """In order, the nodes that `wanted` needs and that have no copy yet."""
        known = {*self.copies, *filter(self._is_fixed_size, self.decoder.graph.nodes)}
        return [node for node in needed_by(wanted, known) if node not in self.copies]

    def copy(self, node: fx.Node) -> fx.Node:
        if self._is_fixed_size(node):
            # It is known without the tensor that it was read from, which another part may hold.
            copy = self.graph.call_function(int, (size_at(node.meta["val"], self.sizes),))
            copy.meta = node.meta
        else:
            copy = self.graph.node_copy(node, self.copies.__getitem__)
        if node in self.decoder.capture.weights:
            self.capture.weights[copy] = self.decoder.capture.weights[node]
        self.copies[node] = copy
        return copy

    def _is_fixed_size(self, node: fx.Node) -> bool:
        size = node.meta.get("val")
        return isinstance(size, torch.SymInt) and size.node.expr.free_symbols <= self.sizes.keys()
