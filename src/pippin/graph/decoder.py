"""A decoder's graph over a whole text, and what passes need to read and edit it."""

import functools
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from pippin.capture.movement import SHAPE_READERS
from pippin.capture.nodes import operator_of
from pippin.capture.program import Capture
from pippin.capture.trace.internals import FloorDiv, free_unbacked_symbols
from pippin.graph.editor import Editor
from pippin.graph.masks import Mask
from pippin.graph.ops.attention import cached_attention
from pippin.graph.ops.recurrence import RECURRENT
from pippin.package.language_model import InputRole

aten = torch.ops.aten

EXACT = "exact"
"""The key in a node's `meta` that keeps its ops in fp32."""
BIDIRECTIONAL = "bidirectional"
"""The key in an attention's `meta` that lets tokens see later ones, as far as an input says.

Where some attentions of a decoder have it, the others have it as False."""

# These read only the shape or dtype of their second operand.
_BLIND_TO_SECOND = {aten.type_as, aten.expand_as, aten.view_as, aten.reshape_as, aten.to}


class Component(Editor):
    """A part of a model that becomes functions of a package."""

    @property
    def outputs(self) -> list[fx.Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    def from_tokens(self) -> dict[fx.Node, None]:
        """The inputs, and in order the calls whose values depend on what they hold."""
        found = dict.fromkeys(self.capture.inputs.values())
        for node in self.graph.nodes:
            if node.op == "call_function" and any(x in found for x in data_inputs(node)):
                found[node] = None
        return found

    def prune(self) -> None:
        """Drops calls that feed nothing, assertions included."""
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users:
                self.graph.erase_node(node)


class Decoder(Component):
    """From token ids of shape (1, length), and any inputs after them, to logits."""

    def __init__(self, capture: Capture, context: int) -> None:
        super().__init__(capture)
        self.context = context
        self.source: int | None = None
        """Set if it attends to an encoder's outputs, to that encoder's size of source."""
        self.roles: dict[str, InputRole] = {}
        """Of the inputs that have an entry for each token."""
        self.longest_block = 0
        """The most tokens that see each other in both directions."""
        self._masks: list[Mask] = []
        self.ids = next(iter(capture.inputs.values()))
        self.length: sympy.Symbol = self.ids.meta["val"].shape[1].node.expr

    @functools.cached_property
    def positions(self) -> fx.Node:
        """The tokens' positions. Here they start at 0, and a step puts its own in their place."""
        ids = self.ids.meta["val"]
        first = next(node for node in self.graph.nodes if node.op != "placeholder")
        length = self.call(first, aten.sym_size.int, self.ids, 1, example=ids.shape[1])
        return self.call(first, aten.arange.default, length, example=ids.new_empty(ids.shape[1]))

    def stateful_calls(self) -> list[fx.Node]:
        return self.calls_of(cached_attention, *RECURRENT)

    def intern(self, mask: Mask) -> Mask:
        """The one object that stands for this mask and all that equal it."""
        self._masks.append(mask)
        return next(filter(mask.equals, self._masks))


def data_inputs(node: fx.Node) -> list[fx.Node]:
    if operator_of(node) in SHAPE_READERS:
        return []
    if operator_of(node) in _BLIND_TO_SECOND:
        return node.all_input_nodes[:1]
    return node.all_input_nodes


def shape_of(node: Any) -> tuple[Any, ...]:
    """Sizes as integers and SymPy expressions. Empty for anything but a tensor."""
    example = node.meta.get("val") if isinstance(node, fx.Node) else node
    sizes = example.shape if isinstance(example, Tensor) else ()
    return tuple(size if isinstance(size, int) else _simplest(size.node.expr) for size in sizes)


@functools.lru_cache(maxsize=256)
def _simplest(size: sympy.Expr) -> Any:
    """A view with a size of -1 leaves quotients such as length ** 2 // length."""
    if isinstance(size, FloorDiv) and (size.args[0] / size.args[1]).is_Symbol:
        return size.args[0] / size.args[1]
    return int(size) if size.is_Integer else size


def flexible_axes(node: Any) -> list[int]:
    """The axes that grow with the text. A size that is taken from data does not count."""
    return [axis for axis, size in enumerate(shape_of(node)) if _grows(size)]


@functools.lru_cache(maxsize=256)
def _grows(size: Any) -> bool:
    return not isinstance(size, int) and bool(size.free_symbols - set(free_unbacked_symbols(size)))
