"""Reads ExecuTorch's edge dialect as a capture: plain ATen calls, with real weights."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from pippin.capture.program import Capture, State, Weight
from pippin.capture.state.buffers import updates_of
from pippin.capture.trace.internals import FakeTensor, ValueRanges
from pippin.executorch.loops import GATE
from pippin.package.names import Names
from pippin.package.signature import Fixed, Signature

aten = torch.ops.aten

# The order of axes in memory is of no concern to Core ML.
_WITHOUT_DIM_ORDER = {
    "dim_order_ops._to_dim_order_copy.default": aten._to_copy.default,
    "dim_order_ops._clone_dim_order.default": aten.clone.default,
    "dim_order_ops._empty_dim_order.default": aten.empty.memory_format,
}


def read_program(program: ExportedProgram, takes_weights: bool = True) -> Capture:
    """A copy whose nodes keep their names. Its features are in the order of a delegate's arguments.

    Without `takes_weights`, the weights are inputs.
    """
    module = copy.deepcopy(program.graph_module)
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            _use_aten(each.graph)
    graph, specs, names = module.graph, program.graph_signature, Names()
    results = list(zip(graph.output_node().args[0], specs.output_specs, strict=True))
    updates = {
        spec.target: node for node, spec in results if spec.kind is OutputKind.BUFFER_MUTATION
    }
    held = _real_tensors(program)
    # ExecuTorch lets no delegate take a weight that the program returns.
    returned = {node for node, _ in results}
    inputs, weights, states = {}, {}, []
    for node, spec in zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True):
        if spec.kind is InputKind.BUFFER and spec.target in updates:
            name = names.claim(spec.target)
            states.append(State(name, node, updates[spec.target], held[spec.target]))
        elif takes_weights and spec.target in held and spec.target != GATE and node not in returned:
            weights[node] = Weight(spec.target, held[spec.target])
        elif isinstance(node.meta.get("val"), Tensor | torch.SymInt):
            inputs[names.claim(node.name)] = node
    outputs = {
        names.claim(node.name): node
        for node, spec in results
        if spec.kind is not OutputKind.BUFFER_MUTATION and isinstance(node, fx.Node)
    }
    signature = Signature(parameters=[], arguments={}, result=Fixed(value=None))
    # Decomposing raises each lower bound to 2, as PyTorch traces 1 like any other size.
    ranges = {
        size: ValueRanges(1, found.upper) if found.lower == 2 else found
        for size, found in program.range_constraints.items()
    }
    states = _with_updates(states, module, weights)
    return Capture(module, inputs, outputs, weights, states, ranges, {}, signature)


def _with_updates(
    states: list[State], module: fx.GraphModule, weights: dict[fx.Node, Weight]
) -> list[State]:
    """How a buffer changes decides how many of its digits Core ML's state has to keep."""
    held = {node: weight.tensor for node, weight in weights.items()}
    held |= {state.before: state.initial for state in states}
    updates = {state.initial: state.after for state in states}
    holder: Any = SimpleNamespace(module=module, held=held, updates=updates)
    return [
        state._replace(update=max(updates_of(state.initial, [holder], dict.fromkeys(updates))))
        for state in states
    ]


def _plain_op(target: Any) -> Any:
    return target._op if isinstance(target, EdgeOpOverload) else target


def _use_aten(graph: fx.Graph) -> None:
    for node in graph.nodes:
        op = _plain_op(node.target)
        if str(op) in _WITHOUT_DIM_ORDER:
            op = _WITHOUT_DIM_ORDER[str(op)]
            node.kwargs = {key: item for key, item in node.kwargs.items() if key != "dim_order"}
        elif torch.Tag.view_copy in getattr(op, "tags", ()):
            packet = getattr(aten, op._opname.removesuffix("_copy"), None)
            op = getattr(packet, op._overloadname, op)
        node.target = op


def _real_tensors(program: ExportedProgram) -> dict[str, Tensor]:
    """A partitioner is given fake weights, yet whether a call converts can depend on their values.

    The mode that made the fakes still knows what it made them from.
    """
    held = {
        name: tensor
        for name, tensor in (program.state_dict | program.constants).items()
        if isinstance(tensor, Tensor)
    }
    sources = {}
    for mode in {tensor.fake_mode for tensor in held.values() if isinstance(tensor, FakeTensor)}:
        made = mode.fake_tensor_converter.meta_converter
        for real, key in list(made.describer.lookup_tensor.items()):
            sources[id(made.tensor_memo.get(key))] = real
    return {name: sources.get(id(tensor), tensor).detach() for name, tensor in held.items()}
