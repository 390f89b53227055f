"""Clears a freshly traced graph of what only Python or autograd needed."""

import operator

import torch
from torch import Tensor, fx

from pippin.capture.nodes import dtype_of, new_placeholder
from pippin.capture.trace.internals import enter_autocast, exit_autocast, set_grad_enabled
from pippin.capture.trace.recorder import is_real
from pippin.errors import PippinError

aten = torch.ops.aten

# `precision` decides what autocast would have.
_MODES = (set_grad_enabled, enter_autocast, exit_autocast)


def clean_up(module: fx.GraphModule, inputs: list[fx.Node], held: dict[fx.Node, Tensor]) -> None:
    """Drops mode switches, and makes placeholders of constants, which are added to `held`."""
    _drop_modes(module)
    _make_scalar_tensors(module.graph)
    _lift_constants(module, held)
    _read_sizes_from_inputs(module.graph, inputs)


def _drop_modes(module: fx.GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in reversed(each.graph.nodes):
                if node.target in _MODES or getattr(node.target, "namespace", "") == "profiler":
                    each.graph.erase_node(node)


def _make_scalar_tensors(graph: fx.Graph) -> None:
    """`vmap` over single entries casts Python numbers as if they were tensors."""
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if not node.all_input_nodes:
            node.target, node.kwargs = aten.scalar_tensor.default, {"dtype": dtype_of(node)}


def _lift_constants(module: fx.GraphModule, held: dict[fx.Node, Tensor]) -> None:
    graph = module.graph
    nodes = {tensor: node for node, tensor in held.items()}
    for node in graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(node.target)(module)
        if not isinstance(tensor, Tensor):
            continue
        if not is_real(tensor):
            if not node.users:
                continue
            raise PippinError(
                "The model makes a tensor where tracing cannot follow, such as in autograd or on"
                " another thread. Compute it in forward, with torch functions."
            )
        if tensor not in nodes:
            nodes[tensor] = new_placeholder(graph, f"held_{len(held)}", node.meta["val"])
            held[nodes[tensor]] = tensor
        node.replace_all_uses_with(nodes[tensor])
        graph.erase_node(node)


def _read_sizes_from_inputs(graph: fx.Graph, inputs: list[fx.Node]) -> None:
    """Reads each size from an input that has it, so that no result is kept for its shape alone."""
    axes = {
        size.node.expr: (node, axis)
        for node in reversed(inputs)
        for axis, size in enumerate(getattr(node.meta["val"], "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        size = node.meta["val"]
        if isinstance(size, torch.SymInt) and size.node.expr in axes:
            node.args = axes[size.node.expr]
