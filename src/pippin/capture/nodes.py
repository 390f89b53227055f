"""Reading the nodes of a captured graph."""

from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def operator_of(node: Any) -> Any:
    """A call's op, whichever its overload. None for anything but a call."""
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    schema = getattr(node.target, "_schema", None)
    parameters = schema.arguments if schema else ()
    given = dict(zip((item.name for item in parameters), node.args, strict=False))
    return {item.name: item.default_value for item in parameters} | given | dict(node.kwargs)


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def new_placeholder(graph: fx.Graph, name: str, example: Any) -> fx.Node:
    with graph.inserting_before():
        node = graph.placeholder(name)
    node.meta["val"] = example
    return node
