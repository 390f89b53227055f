"""Capture by `torch.export`."""

from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from pippin.capture.mutation import without_mutation
from pippin.capture.program import Capture, State, Weight
from pippin.capture.quantized import prepare_quantized
from pippin.capture.recurrent import WholeRecurrentLayers
from pippin.capture.signature import describe
from pippin.capture.unchanged import unchanged
from pippin.package.names import Names


def capture(
    module: nn.Module | ExportedProgram,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Capture:
    if isinstance(module, ExportedProgram):
        return _read(module)
    with torch.no_grad(), unchanged(module), WholeRecurrentLayers():
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    return _read(program)


def _read(exported: ExportedProgram) -> Capture:
    program = without_mutation(exported)
    graph, specs = program.graph, program.graph_signature
    held = program.state_dict | program.constants

    arguments, weights = [], {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), specs.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            arguments.append(spec.arg.value if isinstance(spec.arg, ConstantArgument) else node)
        elif spec.target in held:
            weights[node] = Weight(spec.target, held[spec.target].detach())

    prepare_quantized(graph, weights)

    results, updates = [], {}
    for result, spec in zip(graph.output_node().args[0], specs.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            results.append(result)
        elif spec.kind is OutputKind.BUFFER_MUTATION:
            updates[spec.target] = result

    args, kwargs = pytree.tree_unflatten(arguments, program.call_spec.in_spec)
    parameters = program.module_call_graph[0].signature.forward_arg_names
    names = Names()
    signature, inputs, outputs = describe(
        parameters,
        dict(zip(parameters, args, strict=False)) | kwargs,
        pytree.tree_unflatten(results, program.call_spec.out_spec),
        names,
    )
    states = [
        State(names.claim(name), node, updates[name], tensor)
        for node, (name, tensor) in weights.items()
        if name in updates
    ]
    for state in states:
        del weights[state.before]
    ranges = dict(program.range_constraints)
    dims = _dims(inputs)
    return Capture(program.graph_module, inputs, outputs, weights, states, ranges, dims, signature)


def _dims(inputs: dict[str, fx.Node]) -> dict[str, sympy.Expr]:
    dims = {}
    for node in inputs.values():
        for size in getattr(node.meta["val"], "shape", ()):
            if isinstance(size, torch.SymInt):
                shape_env = size.node.shape_env
                for symbol in size.node.expr.free_symbols:
                    for source in shape_env.var_to_sources.get(symbol, ()):
                        if name := shape_env.source_name_to_debug_name.get(source.name):
                            dims[name] = symbol
    return dims
