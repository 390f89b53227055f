"""The graph that reads a source once, and how it is cut from the decoder that attends to it."""

from dataclasses import replace

from torch import fx

from pippin.capture.nodes import needed_by, new_placeholder
from pippin.capture.program import Capture
from pippin.graph.decoder import Component, Decoder
from pippin.package.language_model import ENCODED, InputRole


class Encoder(Component):
    """From inputs of fixed shapes to tensors that a decoder takes."""

    def __init__(self, capture: Capture, roles: dict[str, InputRole], source: int = 1) -> None:
        super().__init__(capture)
        self.roles = roles
        self.source = source
        """The longest source that it takes, in tokens, frames or samples."""


def split_off_encoder(decoder: Decoder, roles: dict[str, InputRole], source: int) -> Encoder:
    """Moves out all that depends on the inputs in `roles` and not on the decoder's tokens.

    That is the encoder proper, and the keys and values of each cross-attention.
    """
    whole = decoder.capture
    given = {name: whole.inputs.pop(name) for name in roles}
    per_token, once = {decoder.ids}, dict.fromkeys(given.values())
    for node in decoder.graph.nodes:
        if not per_token.isdisjoint(node.all_input_nodes):
            per_token.add(node)
        elif any(x in once for x in node.all_input_nodes):
            once[node] = None
    crossing = [node for node in once if not per_token.isdisjoint(node.users)]
    encoded = {f"{ENCODED}{number}": node for number, node in enumerate(crossing)}

    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in needed_by([*given.values(), *crossing]):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in crossing))
    capture = replace(
        whole,
        module=fx.GraphModule(whole.module, graph),
        inputs={name: copies[node] for name, node in given.items()},
        outputs={name: copies[node] for name, node in encoded.items()},
        weights={copies[node]: each for node, each in whole.weights.items() if node in copies},
        states=[],
        conditions=[],
        assertions=[],
    )

    for name, node in encoded.items():
        whole.inputs[name] = new_placeholder(decoder.graph, name, node.meta["val"])
        node.replace_all_uses_with(whole.inputs[name])
    decoder.source = source
    decoder.prune()
    return Encoder(capture, roles, source)
