"""Keeps loops from running when the Core ML delegate predicts on zeros, as it does to load.

One that never ends on zeros would hang the app. So each loop also tests a gate: a constant of 1
that no segment holds, which reaches Core ML as an input and is 0 only in that prediction.
"""

import copy
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

aten = torch.ops.aten

GATE = "pippin_loop_gate"


def gated(program: ExportedProgram) -> ExportedProgram:
    if not _loops(program.graph) or GATE in program.constants:
        return program
    module, signature = copy.deepcopy(program.graph_module), copy.deepcopy(program.graph_signature)
    values = (node.meta.get("val") for node in module.graph.nodes)
    one = next(x for x in values if isinstance(x, Tensor)).new_ones(1, dtype=torch.float32)
    # Constants come after the weights, and before the user's inputs.
    place = sum(spec.kind is not InputKind.USER_INPUT for spec in signature.input_specs)
    gate = _add_input(module.graph, place, one)
    spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(gate.name), GATE)
    signature.input_specs.insert(place, spec)
    for loop in _loops(module.graph):
        test, body = (getattr(module, held.target) for held in loop.args[:2])
        carried, others = loop.args[2:]
        loop.update_arg(3, (*others, gate))
        _add_input(body.graph, len(carried) + len(others), one)
        given = _add_input(test.graph, len(carried) + len(others), one)
        output = test.graph.output_node()
        (goes_on,) = output.all_input_nodes
        with test.graph.inserting_before(output):
            is_open = test.graph.call_function(aten.any.default, (given,))
            both = test.graph.call_function(aten.logical_and.default, (is_open, goes_on))
        is_open.meta["val"] = both.meta["val"] = one.any()
        output.replace_input_with(goes_on, both)
        test.recompile()
        body.recompile()
    module.recompile()
    constants = {**program.constants, GATE: torch.ones(1)}
    return program._update(module, signature, constants=constants)


def _loops(graph: fx.Graph) -> list[Any]:
    """Those whose condition is a tensor. Another counts sizes, whatever the data."""

    def condition(loop: Any) -> Any:
        test = getattr(graph.owning_module, loop.args[0].target).graph
        return next((x.meta.get("val") for x in test.output_node().all_input_nodes), None)

    loops = graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop)
    return [loop for loop in loops if isinstance(condition(loop), Tensor)]


def _add_input(graph: fx.Graph, place: int, example: Tensor) -> fx.Node:
    with graph.inserting_before(list(graph.nodes)[place]):
        added = graph.placeholder(GATE)
    added.meta["val"] = example
    return added
