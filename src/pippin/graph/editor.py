"""What passes need to add to a captured graph."""

from typing import Any

from torch import Tensor, fx

from pippin.capture.program import Capture, Weight


class Editor:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.graph = capture.graph

    def calls_of(self, *targets: Any) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.target in targets]

    def call(self, before: fx.Node, target: Any, *args: Any, example: Any = None) -> fx.Node:
        """A new call that takes its origin, and by default its type, from the node `before`."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args)
        node.meta = before.meta | ({} if example is None else {"val": example})
        return node

    def constant(self, tensor: Tensor, name: str = "") -> fx.Node:
        values = (node.meta.get("val") for node in self.graph.nodes)
        like = next(value for value in values if isinstance(value, Tensor))
        with self.graph.inserting_before():
            node = self.graph.placeholder("constant")
        node.meta["val"] = like.new_empty(tensor.shape, dtype=tensor.dtype)
        self.capture.weights[node] = Weight(name, tensor)
        return node
