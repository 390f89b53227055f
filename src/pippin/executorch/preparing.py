"""Rewrites of an exported program, for forms that ExecuTorch rejects or gets wrong."""

import copy

import torch
from torch import fx
from torch.export import ExportedProgram

from pippin.executorch.loops import gated
from pippin.executorch.strides import contiguous

aten = torch.ops.aten


def prepared(program: ExportedProgram) -> ExportedProgram:
    """The program that is given stays as it is."""
    return gated(contiguous(_mended(program)))


def _mended(program: ExportedProgram) -> ExportedProgram:
    buffers = set(program.graph_signature.inputs_to_buffers)
    has_validation = bool(_calls(program.graph, aten._is_all_true.default))
    if not has_validation and not _copies_between(program.graph, buffers):
        return program
    module = copy.deepcopy(program.graph_module)
    graph = module.graph
    # ExecuTorch takes a buffer that is given another's value for one that was updated in place,
    # and drops the write.
    for write in _copies_between(graph, buffers):
        with graph.inserting_before(write):
            clone = graph.call_function(aten.clone.default, (write.args[1],))
        clone.meta = dict(write.all_input_nodes[-1].meta)
        write.update_arg(1, clone)
    # The edge dialect cannot hold checks such as those of `torch.distributions`.
    if has_validation:
        for check in _calls(graph, aten._assert_scalar.default):
            graph.erase_node(check)
        graph.eliminate_dead_code()
    module.recompile()
    return program._update(module, program.graph_signature)


def _calls(graph: fx.Graph, op: torch._ops.OpOverload) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=op)


def _copies_between(graph: fx.Graph, buffers: set[str]) -> list[fx.Node]:
    writes = _calls(graph, aten.copy_.default)
    return [write for write in writes if _base(write.all_input_nodes[-1]).name in buffers]


def _base(node: fx.Node) -> fx.Node:
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node
