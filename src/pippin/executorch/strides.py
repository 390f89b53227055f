"""Keeps tensors contiguous, since the Core ML delegate writes every result as if it were."""

import copy
from typing import Any

import torch
from executorch.exir.tensor import dim_order_from_stride
from torch import Tensor, fx
from torch.export import ExportedProgram

aten = torch.ops.aten

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def is_in_plain_order(value: Any) -> bool:
    """Whether ExecuTorch would lay out this tensor's elements as a contiguous one's."""
    if not isinstance(value, Tensor):
        return True
    is_long = [not isinstance(size, int) or size > 1 for size in value.shape]
    order = [axis for axis in dim_order_from_stride(value.stride()) if is_long[axis]]
    return order == sorted(order)


def contiguous(program: ExportedProgram) -> ExportedProgram:
    """The same program, with no channels-last input, weight or cast for that order to come from."""
    if not _sources(program.graph):
        return program
    # Which tensors share memory depends on their order, so there must be no writes.
    functional = program.run_decompositions({})
    module = copy.deepcopy(functional.graph_module)
    graph, plain = module.graph, torch.contiguous_format
    if any("as_strided" in str(node.target) for node in graph.nodes):
        return program
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in _sources(graph):
        if node.op != "placeholder":
            node.update_kwarg("memory_format", plain)
            continue
        users = [user for user in node.users if user.op != "output"]
        with graph.inserting_before(first_call):
            clone = graph.call_function(aten.clone.default, (node,), {"memory_format": plain})
        clone.meta["val"] = node.meta["val"].clone(memory_format=plain)
        for user in users:
            user.replace_input_with(node, clone)
    for node in graph.nodes:
        # A view may have been possible only in the old order.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    return functional._update(module, functional.graph_signature)


def _sources(graph: fx.Graph) -> list[fx.Node]:
    def is_source(node: fx.Node) -> bool:
        if node.op != "placeholder" or not isinstance(value := node.meta.get("val"), Tensor):
            return any(each in _CHANNELS_LAST for each in (*node.args, *node.kwargs.values()))
        return bool(node.users) and not is_in_plain_order(value)

    return list(filter(is_source, graph.nodes))
