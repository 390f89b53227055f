"""Reading the nodes of a captured graph."""

from collections.abc import Container, Iterable
from typing import Any

import sympy
import torch
from torch import fx

from pippin.capture.movement import CASTS, COPIES, IMITATORS, SHAPE_READERS
from pippin.capture.trace.internals import OpOverload, SymT, symbol_is_type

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


def dtype_of(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def sizes_in(node: fx.Node) -> list[Any]:
    """The sizes of all of a node's tensors, and its symbolic numbers."""
    example = node.meta.get("val")
    items = example if isinstance(example, list | tuple) else [example]
    return [n for x in items for n in ([x] if isinstance(x, SYMBOLIC) else getattr(x, "shape", ()))]


def symbols_from_data(node: fx.Node) -> list[sympy.Symbol]:
    """The symbols in a node's sizes whose values only a run can tell."""
    sizes = (size.node.expr for size in sizes_in(node) if isinstance(size, SYMBOLIC))
    symbols = [symbol for size in sizes for symbol in sorted(size.free_symbols, key=str)]
    symbols += node.meta.get("unbacked_bindings") or ()
    return [symbol for symbol in dict.fromkeys(symbols) if is_from_data(symbol)]


def is_from_data(symbol: sympy.Symbol) -> bool:
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


def is_draw(node: fx.Node) -> bool:
    """Whether a call draws random numbers. Attention, dropout and RNNs say that they might."""
    if not isinstance(node.target, OpOverload):
        return False
    given = arguments_of(node) if torch.Tag.nondeterministic_seeded in node.target.tags else None
    switches = ("train", "training", "dropout", "dropout_p")
    return given is not None and all(given.get(name) not in (0, False) for name in switches)


def value_arguments(node: fx.Node) -> tuple[tuple[Any, ...], Any]:
    """A call's arguments, with None for a tensor of which only the shape and dtype are read."""
    op, args = operator_of(node), list(node.args)
    if op in SHAPE_READERS:
        args[0] = None
    elif op in IMITATORS and len(args) > 1 and isinstance(args[1], fx.Node):
        args[1] = None
    return tuple(args), node.kwargs


def value_sources(wanted: Iterable[fx.Node]) -> set[fx.Node]:
    """Returns `wanted` and the nodes whose values, and not just whose forms, go into them."""
    found, waiting = set(), list(wanted)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            read = (node.args, node.kwargs) if symbols_from_data(node) else value_arguments(node)
            fx.map_arg(read, waiting.append)
    return found


def is_copy(node: fx.Node) -> bool:
    """Whether a node has the same values as its operand."""
    op = operator_of(node)
    return op in COPIES or (op in CASTS and dtype_of(node) == dtype_of(node.all_input_nodes[0]))


def original(node: fx.Node) -> fx.Node:
    while is_copy(node):
        node = node.all_input_nodes[0]
    return node


def nodes_after(last: fx.Node) -> list[fx.Node]:
    nodes = []
    while (last := last.next).op != "root":
        nodes.append(last)
    return nodes


def new_placeholder(graph: fx.Graph, name: str, example: Any) -> fx.Node:
    with graph.inserting_before():
        node = graph.placeholder(name)
    node.meta["val"] = example
    return node


def traced_size(size: Any) -> Any:
    """A size's value in the trace. One that depends on the data counts as 2."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr.subs(size.node.shape_env.backed_var_to_val)
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 2)))


def needed_by(
    wanted: Iterable[fx.Node],
    known: Container[fx.Node] = (),
    within: Container[fx.Node] | None = None,
) -> list[fx.Node]:
    """Returns `wanted` and the nodes that feed them, in order. Assertions feed nothing.

    The search ends at `known` nodes, which it includes, and at any that are not `within`.
    """
    live, waiting = set(), list(wanted)
    while waiting:
        if (node := waiting.pop()) not in live and (within is None or node in within):
            live.add(node)
            waiting += [] if node in known else node.all_input_nodes
    return sorted(live)
