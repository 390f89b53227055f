"""Only tensors cross between Core ML and the CPU, so each call works out the sizes it needs."""

import torch
from torch import Tensor, fx

from pippin.capture.trace.internals import free_unbacked_symbols

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def is_number(node: fx.Node) -> bool:
    return node.op != "output" and isinstance(node.meta.get("val"), _NUMBERS)


def localize_sizes(graph: fx.Graph) -> None:
    """Gives each call its own copy of the size arithmetic, read off its own tensors if it can be.

    The calls that use a size are then free to go to different segments.
    """
    sizes = {node: None for node in graph.nodes if is_size(node)}
    for user in [node for node in graph.nodes if node not in sizes and node.op != "output"]:
        copies: dict[fx.Node, fx.Node] = {}
        with graph.inserting_before(user):
            for size in filter(sizes.__contains__, user.all_input_nodes):
                user.replace_input_with(size, _copy_for(user, size, copies))
    for size in reversed(sizes):
        if not size.users:
            graph.erase_node(size)


def is_size(node: fx.Node) -> bool:
    is_computed = node.op == "call_function" and is_number(node)
    return is_computed and not free_unbacked_symbols(node.meta["val"]) and not _reads_data(node)


def _reads_data(node: fx.Node) -> bool:
    return torch.Tag.data_dependent_output in getattr(node.target, "tags", ())


def _copy_for(user: fx.Node, size: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    if size not in copies:
        if axis := _axis_of_size(user, size):
            copies[size] = user.graph.call_function(torch.ops.aten.sym_size.int, axis)
            copies[size].meta = dict(size.meta)
        else:
            copies[size] = user.graph.node_copy(
                size, lambda item: _copy_for(user, item, copies) if is_size(item) else item
            )
    return copies[size]


def _axis_of_size(user: fx.Node, size: fx.Node) -> tuple[fx.Node, int] | None:
    wanted = size.meta["val"]
    for source in user.all_input_nodes:
        example = source.meta.get("val")
        if isinstance(example, Tensor) and isinstance(wanted, torch.SymInt):
            for axis, found in enumerate(example.shape):
                if isinstance(found, torch.SymInt) and found.node.expr == wanted.node.expr:
                    return source, axis
    return None
