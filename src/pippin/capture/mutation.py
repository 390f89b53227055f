"""Removes in-place ops from an exported program."""

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram


def without_mutation(program: ExportedProgram) -> ExportedProgram:
    """PyTorch's own functionalization traces the model again, so it is the last resort."""
    mutations = [node for node in program.graph.nodes if _mutates(node)]
    replacements = [_functional_twin(node) for node in mutations]
    nested = [
        module for module in program.graph_module.children() if isinstance(module, fx.GraphModule)
    ]
    if not all(replacements) or any(_mutates(n) for module in nested for n in module.graph.nodes):
        return program.run_decompositions({})
    for node, twin in zip(mutations, replacements, strict=True):
        node.target = twin
    return program


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _functional_twin(node: fx.Node) -> OpOverload | None:
    """`relu` for `relu_`, if nothing else can see the tensor that it overwrites."""
    op, written = node.target, node.args[0]
    assert isinstance(op, OpOverload)
    if torch.Tag.pointwise not in op.tags or not isinstance(written, fx.Node):
        return None
    if not _is_private(written):
        return None
    packet = getattr(torch.ops.aten, op._opname.removesuffix("_"), None)
    twin = getattr(packet, op._overloadname, None)
    return twin if twin and not twin._schema.is_mutable else None


def _is_private(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or len(node.users) != 1:
        return False
    if op.is_view or op._schema.is_mutable or torch.Tag.maybe_aliasing_or_mutating in op.tags:
        aliased = node.args[0]
        return _is_fresh_norm(op) or (isinstance(aliased, fx.Node) and _is_private(aliased))
    return True


def _is_fresh_norm(op: OpOverload) -> bool:
    """These are tagged for the statistics that they update in training; the result is new."""
    return op in (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default)
