"""From models and example calls to captures."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from pippin.capture import nesting
from pippin.capture.exported import exported_input
from pippin.capture.nodes import is_draw, needed_by, new_placeholder
from pippin.capture.program import Capture, Condition, State, Update, Weight
from pippin.capture.quantized import prepare_quantized
from pippin.capture.signature import COMPUTED, argument_tree, dtype_name, result_tree
from pippin.capture.sizes.caches import check_sizes
from pippin.capture.sizes.guards import SizeCheck
from pippin.capture.state.buffers import find_state
from pippin.capture.state.first_call import FirstCalls
from pippin.capture.state.objects import ObjectSnapshot
from pippin.capture.state.python_state import require_no_python_state
from pippin.capture.state.unchanged import unchanged
from pippin.capture.trace.assertions import assertions_of
from pippin.capture.trace.failures import explained
from pippin.capture.trace.merging import Unmergeable
from pippin.capture.trace.result import Trace, TraceError
from pippin.capture.trace.tracer import Tracer
from pippin.capture.trace_input import TraceInput, eager_input, require_evaluation_mode
from pippin.errors import PippinError, Refusal, Refused
from pippin.isolation import isolated
from pippin.package.names import Names
from pippin.package.signature import Signature, Tree, leaves
from pippin.sources.mapping import HALVES
from pippin.sources.missing import require_none_missing


def capture(
    model: Any,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Capture:
    """Captures one call as a graph that is right for all sizes in range, or refuses."""
    (captured,) = capture_all(
        {"main": trace_input(model, args, kwargs or {}, dynamic_shapes)}
    ).values()
    if refusals := captured.unmet({}):
        raise Refused(refusals)
    return captured


def trace_input(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> TraceInput:
    make = exported_input if isinstance(model, ExportedProgram) else eager_input
    return make(model, args, kwargs, dynamic_shapes)


def capture_all(
    sources: Mapping[str, TraceInput], passes_obstacles: bool = False
) -> dict[str, Capture]:
    """Captures several entry points, which share their weights and state.

    With `passes_obstacles` it guesses where Python needs the data, only to find more to refuse.
    """
    with isolated(), _collector_paused():
        objects = ObjectSnapshot(_roots(sources))
        for each in sources.values():
            require_evaluation_mode(each, objects.modules)
        widens = any(isinstance(x, nn.Parameter) and x.dtype in HALVES for x in objects.tensors)
        tracers = {
            name: Tracer(each, objects, set(), widens, passes_obstacles=passes_obstacles)
            for name, each in sources.items()
        }
        try:
            return _with_state(tracers, objects)
        except Refused as refused:
            if not passes_obstacles:
                raise
            return _without_state(tracers, refused.refusals)


def _with_state(tracers: Mapping[str, Tracer], objects: ObjectSnapshot) -> dict[str, Capture]:
    try:
        return _captures(_checked_traces(tracers, set()))
    except Refused as refused:
        if any(refusal.code in ("state", "python-state") for refusal in refused.refusals):
            with suppress(Unmergeable):
                return _after_first_call(tracers, objects)
        raise


def _without_state(tracers: Mapping[str, Tracer], refusals: list[Refusal]) -> dict[str, Capture]:
    """Captures that are sure to be refused, for a model whose state has been."""
    checks = _checked_traces(tracers, set())
    for check in checks.values():
        check.trace = replace(check.trace, updates={}, changes=[])
        check.conditions += [Condition(sympy.false, refusal) for refusal in refusals]
    return _captures(checks)


def _after_first_call(tracers: Mapping[str, Tracer], objects: ObjectSnapshot) -> dict[str, Capture]:
    """Captures a model whose first call makes its state."""
    if any(tensor.is_meta for tensor in objects.tensors):
        raise Unmergeable
    changing: set[Tensor] = set()
    first = _checked_traces({n: replace(x, finds_kept=True) for n, x in tracers.items()}, changing)
    with unchanged(*objects.roots.values()):
        calls = FirstCalls(first, objects.roots)
        changing |= calls.changing
        later = {name: replace(each, objects=calls.objects) for name, each in tracers.items()}
        checks = _checked_traces(later, changing)
        others = [check for check in checks.values() if not calls.is_reset(check.trace)]
        find_state([check.trace for check in others], calls.objects)  # Refuses state that grows.
        for check in others:
            require_no_python_state(check.tracer, check.trace)
        calls.join(checks, changing)
        return _captures(checks)


def _captures(checks: Mapping[str, SizeCheck]) -> dict[str, Capture]:
    objects, names = next(iter(checks.values())).tracer.objects, Names()
    updates = find_state([check.trace for check in checks.values()], objects)
    states = {x: (names.claim(objects.tensors[x]), update) for x, update in updates.items()}
    return {name: _assemble(check, states) for name, check in checks.items()}


def _roots(sources: Mapping[str, TraceInput]) -> dict[str, Any]:
    """The outermost modules, by the prefix of their weights' names: their entry's, if several."""
    owners = {id(each.owner): (name, each.owner) for name, each in [*sources.items()][::-1]}
    inner = {
        id(child)
        for _, owner in owners.values()
        if isinstance(owner, nn.Module)
        for child in owner.modules()
        if child is not owner
    }
    roots = dict(pair for key, pair in reversed(owners.items()) if key not in inner)
    is_one_model = len(roots) == 1 or all(each.is_exported for each in sources.values())
    return {"": tuple(roots.values())} if is_one_model else roots


def _checked_traces(tracers: Mapping[str, Tracer], changing: set[Tensor]) -> dict[str, SizeCheck]:
    """Traces each entry point, and again if Python read a tensor that another one changes."""
    tracers = {name: replace(each, changing=changing) for name, each in tracers.items()}
    traces: dict[str, Trace] = {}
    while stale := [
        n for n in tracers if n not in traces or not changing.isdisjoint(traces[n].read)
    ]:
        refusals = []
        for name in stale:
            try:
                with explained(tracers[name]):
                    traces[name] = tracers[name].trace()
                changing.update(traces[name].updates)
            except Refused as refused:
                refusals += refused.refusals
        if refusals:
            raise Refused(refusals)
    return {name: check_sizes(tracers[name], trace) for name, trace in traces.items()}


def _assemble(check: SizeCheck, shared: Mapping[Tensor, tuple[str, Update]]) -> Capture:
    tracer, trace = check.tracer, check.trace
    require_no_python_state(tracer, trace)
    needed = needed_by([*trace.outputs, *trace.updates.values()])
    require_none_missing([*trace.read, *(trace.held[n] for n in needed if n in trace.held)])
    signature = _signature(tracer, trace, Names(name for name, _ in shared.values()))
    arguments = [leaf for tree in signature.arguments.values() for leaf in leaves(tree)]
    inputs = {leaf.feature: node for leaf, node in zip(arguments, trace.inputs, strict=True)}
    results = zip(leaves(signature.result), trace.outputs, strict=True)
    outputs = {leaf.feature: node for leaf, node in results}

    nodes = {tensor: node for node, tensor in trace.held.items()}
    is_stateful = any(tensor in nodes or tensor in trace.updates for tensor in shared)
    states = [
        _state(trace, tensor, nodes.get(tensor), name, update)
        for tensor, (name, update) in shared.items()
        if is_stateful
    ]
    if not outputs and all(state.after is state.before for state in states):
        raise PippinError("The model returns no tensor and changes no buffer. Return its result.")
    weights = {
        node: Weight(tracer.objects.tensors.get(tensor, ""), _on_cpu(tensor))
        for node, tensor in trace.held.items()
        if tensor not in shared
    }
    prepare_quantized(trace.module.graph, weights, trace.held)
    flexible = tracer.source.dims.flexible
    numbers = {s: check.ranges[s] for name, s in check.symbols.items() if flexible[name].is_number}
    return Capture(
        module=trace.module,
        inputs=inputs,
        outputs=outputs,
        weights=weights,
        states=states,
        ranges=trace.shape_env.var_to_range | check.ranges,
        dims=check.symbols,
        signature=signature,
        stretched={symbol: flexible[name].example for name, symbol in check.symbols.items()},
        conditions=check.conditions,
        needs_verifying=check.needs_verifying,
        assertions=[*assertions_of(trace, numbers), *check.assertions],
    )


def _state(
    trace: Trace, tensor: Tensor, before: fx.Node | None, name: str, update: Update
) -> State:
    """Describes one state. Functions that share state must each declare all of it."""
    if before is None:
        before = new_placeholder(trace.module.graph, name, torch.empty_like(tensor, device="meta"))
    return State(name, before, trace.updates.get(tensor, before), _on_cpu(tensor), update)


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_cpu or tensor.is_meta else tensor.detach().cpu()


def _signature(tracer: Tracer, trace: Trace, names: Names) -> Signature:
    source = tracer.source
    arguments = {name: argument_tree(name, item, names) for name, item in trace.arguments.items()}
    signature = Signature(
        parameters=source.parameters,
        arguments=arguments,
        result=result_tree(trace.result, names),
        draws_noise=any(is_draw(node) for graph in _graphs(trace) for node in graph.nodes),
    )
    if tracer.widens:
        # Callers still pass, and get back, the dtypes that they use with the model.
        given = source.named(source.args, source.kwargs)
        for name, tree in arguments.items():
            _take_dtypes(tree, trace.arguments[name], given[name])
        with suppress(TraceError):  # Some models run only in float32.
            _take_dtypes(
                signature.result, trace.result, replace(tracer, widens=False).trace().result
            )
    return signature


def _graphs(trace: Trace) -> list[fx.Graph]:
    return [each.graph for each in trace.module.modules() if isinstance(each, fx.GraphModule)]


def _take_dtypes(tree: Tree, traced: Any, actual: Any) -> None:
    pairs = zip(nesting.leaves(traced), nesting.leaves(actual), strict=True)
    examples = [example for item, example in pairs if isinstance(item, COMPUTED)]
    for leaf, example in zip(leaves(tree), examples, strict=True):
        if getattr(example, "dtype", None) in HALVES:
            leaf.dtype = dtype_name(example.dtype)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses Python's collector, since tracing makes many objects and frees few."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
