"""What a model asserts of its data, as calls. On the CPU, unlike in Core ML, they can raise."""

from dataclasses import replace

import sympy
import torch
from torch import fx

from pippin.capture.program import Assertion, Capture
from pippin.capture.trace.internals import PythonReferenceAnalysis, sympy_interp

aten = torch.ops.aten

_REASON = "it checks what the model asserts"


def with_assertions_as_calls(capture: Capture) -> tuple[Capture, dict[fx.Node, str]]:
    """Adds a call to the graph for each assertion. Also returns those calls, for `on_cpu`."""
    graph, sizes = capture.graph, _size_sources(capture.graph)
    known = set(graph.nodes)
    with graph.inserting_before(graph.output_node()):
        for assertion in capture.assertions:
            _add(graph, assertion, sizes)
    added = [node for node in graph.nodes if node not in known]
    for node in added:
        node.meta["val"] = None if node.target is aten._assert_scalar.default else 0
    checks = [node for node in added if node.meta["val"] is None]
    return replace(capture, assertions=[]), dict.fromkeys(checks, _REASON)


def _add(
    graph: fx.Graph, assertion: Assertion, sizes: dict[sympy.Basic, tuple[fx.Node, int | None]]
) -> None:
    expression, sources = assertion
    # As in a whole package, a size that is never computed is one that no output depends on.
    if not expression.free_symbols <= sources.keys() | sizes.keys():
        return

    def read(symbol: sympy.Symbol) -> fx.Node:
        if symbol in sources:
            return graph.call_function(aten.item.default, (sources[symbol],))
        node, axis = sizes[symbol]
        return node if axis is None else graph.call_function(aten.sym_size.int, (node, axis))

    tracer = fx.proxy.GraphAppendingTracer(graph)
    numbers = {
        each: fx.Proxy(read(each), tracer) for each in sorted(expression.free_symbols, key=str)
    }
    holds = sympy_interp(PythonReferenceAnalysis, numbers, expression)
    message = "these inputs break an assertion of the model"
    graph.call_function(aten._assert_scalar.default, (getattr(holds, "node", holds), message))


def _size_sources(graph: fx.Graph) -> dict[sympy.Basic, tuple[fx.Node, int | None]]:
    """For each size, the first tensor and axis that has it, or the integer input that it is."""
    found: dict[sympy.Basic, tuple[fx.Node, int | None]] = {}
    for node in graph.nodes:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt) and node.op == "placeholder":
            found.setdefault(example.node.expr, (node, None))
        for axis, size in enumerate(getattr(example, "shape", ())):
            if isinstance(size, torch.SymInt):
                found.setdefault(size.node.expr, (node, axis))
    return found
