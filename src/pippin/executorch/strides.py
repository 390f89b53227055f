"""Keeps tensors contiguous, since the Core ML delegate writes every result as if it were."""

import copy
import operator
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
    if any(isinstance(stride, int) and stride == 0 for stride in value.stride()):
        return False
    is_long = [not isinstance(size, int) or size > 1 for size in value.shape]
    order = [axis for axis in dim_order_from_stride(value.stride()) if is_long[axis]]
    return order == sorted(order)


def contiguous(program: ExportedProgram) -> ExportedProgram:
    """The same program, with a contiguous copy of each tensor that another order starts from."""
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
        if "memory_format" in node.kwargs:
            node.update_kwarg("memory_format", plain)
            continue
        users = [user for user in node.users if user.op != "output" or node.op != "placeholder"]
        with graph.inserting_before(first_call if node.op == "placeholder" else node.next):
            clone = graph.call_function(aten.clone.default, (node,), {"memory_format": plain})
        clone.meta = {} if node.op == "placeholder" else dict(node.meta)
        clone.meta["val"] = node.meta["val"].clone(memory_format=plain)
        for user in users:
            user.replace_input_with(node, clone)
    for node in graph.nodes:
        # A view may have been possible only in the old order.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    signature = copy.deepcopy(functional.graph_signature)
    for spec, result in zip(signature.output_specs, graph.output_node().args[0], strict=True):
        if isinstance(result, fx.Node):
            spec.arg.name = result.name
    return functional._update(module, signature)


def _sources(graph: fx.Graph) -> list[fx.Node]:
    """Channels-last inputs, weights and casts, and the results of ops such as `einsum`."""

    def is_source(node: fx.Node) -> bool:
        if any(each in _CHANNELS_LAST for each in (*node.args, *node.kwargs.values())):
            return True
        op = node.all_input_nodes[0].target if node.target is operator.getitem else node.target
        # ExecuTorch makes views into contiguous copies, and a pointwise op keeps its inputs' order.
        if getattr(op, "is_view", False) or torch.Tag.pointwise in getattr(op, "tags", ()):
            return False
        return bool(node.users) and not is_in_plain_order(node.meta.get("val"))

    return list(filter(is_source, graph.nodes))
