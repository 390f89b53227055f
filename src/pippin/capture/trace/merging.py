"""Joins two traces of one model into a graph that chooses between them."""

import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from pippin.capture.nodes import (
    SYMBOLIC,
    dtype_of,
    is_draw,
    needed_by,
    new_placeholder,
    operator_of,
    sizes_in,
    symbols_from_data,
)
from pippin.capture.trace.comparison import form_of
from pippin.capture.trace.forks import Fork
from pippin.capture.trace.internals import (
    PythonReferenceAnalysis,
    ValueRanges,
    bound_sympy,
    sympy_interp,
)
from pippin.capture.trace.numbering import Numbering
from pippin.capture.trace.result import Trace

aten = torch.ops.aten

Pair = tuple[fx.Node, fx.Node]


class Unmergeable(Exception):
    """Says what keeps two traces from being branches of one graph."""


def with_branch(usual: Trace, other: Trace, fork: Fork) -> Trace:
    """Edits `usual`, so that it computes as `other` does unless the fork's condition holds."""
    if form_of(usual) != form_of(other) or list(usual.kept) != list(other.kept):
        raise Unmergeable("its ways return different things")
    graph, end = usual.module.graph, usual.module.graph.output_node()
    shared = shared_nodes(usual, other)
    changed = list(usual.updates | other.updates)
    ours, theirs = results_of(usual, changed), results_of(other, changed)
    shared |= {node: held_node(usual, tensor, node) for node, tensor in other.held.items()}
    common = {*shared.values(), *usual.held}
    differing = [at for at, node in enumerate(theirs) if shared.get(node) is not ours[at]]
    checks = _take_checks(usual, common), _take_checks(other, set(shared))
    results = (
        [
            *(ours[at] for at in differing),
            *checks[0],
            *(constant_node(usual, x.meta["val"], 1) for x in checks[1]),
        ],
        [
            *(theirs[at] for at in differing),
            *(constant_node(other, x.meta["val"], 1) for x in checks[0]),
            *checks[1],
        ],
    )
    symbols = {symbol for node in shared for symbol in symbols_from_data(node)}
    assertions = _conditional_assertions(usual, other, fork, symbols)
    # What either way has found of the sizes holds only on that way.
    usual.shape_env.var_to_range.update(fork.ranges)

    needed = set(needed_by(results[0], common))
    needed |= {shared[node] for node in needed_by(results[1], shared) if node in shared}
    operands = [node for node in graph.nodes if node in needed and node in common]
    bodies = [
        _body(results[0], {node: node for node in common}, operands),
        _body(results[1], shared, operands),
    ]
    examples = [_either(usual, a, b, symbols) for a, b in zip(*results, strict=True)]
    with graph.inserting_before(end):
        first = end.prev
        test = _predicate(graph, fork.condition, common)
        branches = [graph.get_attr(_adopt(usual.module, body)) for body in bodies]
        call = graph.call_function(torch.ops.higher_order.cond, (test, *branches, tuple(operands)))
        call.meta["val"] = tuple(examples)
        for at, example in enumerate(examples):
            result = graph.call_function(operator.getitem, (call, at))
            result.meta["val"] = example
            if at < len(differing):
                ours[differing[at]] = result
            else:
                graph.call_function(aten._assert_async.default, (result,))
    while (first := first.next) is not end:
        first.meta["place"] = fork.place
    return replace(with_results(usual, ours, changed), assertions=assertions)


def with_selection(usual: Trace, other: Trace, flag: fx.Node) -> Trace:
    """Edits `usual`, so that it computes as `other` does unless `flag` is true.

    The choice is made at the values on which they part, so that what follows is computed once.
    """
    if form_of(usual) != form_of(other):
        raise Unmergeable
    graph, changed = usual.module.graph, list(usual.updates | other.updates)
    ours, theirs = results_of(usual, changed), results_of(other, changed)
    twins = shared_nodes(usual, other)
    twins |= {node: held_node(usual, tensor, node) for node, tensor in other.held.items()}
    if _take_checks(usual, set(twins.values())) or _take_checks(other, set(twins)):
        raise Unmergeable
    if {x.condition for x in usual.assertions} != {x.condition for x in other.assertions}:
        raise Unmergeable

    def imported(node: fx.Node) -> fx.Node:
        for each in needed_by([node], twins):
            if each not in twins:
                if each.op != "call_function" or symbols_from_data(each):
                    raise Unmergeable
                twins[each] = graph.node_copy(each, twins.__getitem__)
                twins[each].meta["val"] = _example_for(usual, each.meta.get("val"))
        return twins[node]

    chosen: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
    with graph.inserting_before(graph.output_node()):
        for one, another in _parting_pairs(zip(ours, theirs, strict=True), twins):
            if twins.get(another) is one:
                chosen[one, another] = one
                continue
            if _is_same_call(one, another):
                operands = map(chosen.get, zip(_operands(one), _operands(another), strict=True))
                node = graph.node_copy(one, lambda _, rest=operands: next(rest))  # type: ignore[misc]
            elif _form(one) == _form(another) and isinstance(one.meta["val"], Tensor):
                node = graph.call_function(aten.where.self, (flag, one, imported(another)))
                node.meta = {key: one.meta[key] for key in ("val", "place") if key in one.meta}
            else:
                raise Unmergeable
            chosen[one, another] = node
    results = [chosen[pair] for pair in zip(ours, theirs, strict=True)]
    return with_results(usual, results, changed)


def _parting_pairs(pairs: Iterable[Pair], twins: dict[fx.Node, fx.Node]) -> list[Pair]:
    """The pairs, and those of their operands for as long as they make the same call, in order."""
    found, waiting = set(), list(pairs)
    while waiting:
        one, another = pair = waiting.pop()
        if pair not in found and twins.get(another) is not one and _is_same_call(one, another):
            waiting += zip(_operands(one), _operands(another), strict=True)
        found.add(pair)
    return sorted(found)


def _is_same_call(one: fx.Node, another: fx.Node) -> bool:
    calls = ((x.target, repr(fx.map_arg((x.args, x.kwargs), _form))) for x in (one, another))
    return one.op == "call_function" and next(calls) == next(calls)


def _operands(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def _form(node: fx.Node) -> Any:
    """With the call that gives several results, since no choice can be made between such lists."""
    is_several = isinstance(node.meta.get("val"), list | tuple)
    call = (node.target, fx.map_arg((node.args, node.kwargs), _form)) if is_several else None
    return dtype_of(node), str(sizes_in(node)), call


def _example_for(trace: Trace, example: Any) -> Any:
    """Another trace's fake value, as one of this trace."""
    if isinstance(example, list | tuple):
        return [_example_for(trace, each) for each in example]
    if isinstance(example, Tensor):
        return blank(trace, _example_for(trace, tuple(example.shape)), example.dtype)
    if isinstance(example, torch.SymInt):
        return trace.shape_env.create_symintnode(example.node.expr, hint=example.node.hint)
    return example


def constant_node(trace: Trace, like: Tensor, value: bool | int) -> fx.Node:
    """Adds a call that fills a tensor of this form."""
    graph = trace.module.graph
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(
            aten.full.default, (list(like.shape), value), {"dtype": like.dtype}
        )
    node.meta["val"] = blank(trace, like.shape, like.dtype)
    return node


def shared_nodes(first: Trace, second: Trace) -> dict[fx.Node, fx.Node]:
    """Each node of the second that the first has too, with all that feeds it, and that twin."""
    numbers: dict[Any, int] = {}
    ours, theirs = Numbering(first, numbers, {}), Numbering(second, numbers, {})
    twins: dict[Any, fx.Node] = {}
    for node in first.module.graph.nodes:
        twins.setdefault((ours[node], str(sizes_in(node))), node)
    shared: dict[fx.Node, fx.Node] = dict(zip(second.inputs, first.inputs, strict=True))
    for node in second.module.graph.nodes:
        twin = twins.get((theirs[node], str(sizes_in(node))))
        is_fed = all(x in shared or x in second.held for x in node.all_input_nodes)
        if twin and is_fed and node.op in ("call_function", "get_attr"):
            shared[node] = twin
    return shared


def held_node(trace: Trace, tensor: Tensor, like: fx.Node | None = None) -> fx.Node:
    """The placeholder of a held tensor, which is added if the trace has none."""
    for node, each in trace.held.items():
        if each is tensor:
            return node
    dtype = (like.meta["val"] if like else tensor).dtype
    example = blank(trace, tensor.shape, dtype)
    trace.held[node := new_placeholder(trace.module.graph, "held", example)] = tensor
    return node


def results_of(trace: Trace, changed: list[Tensor]) -> list[fx.Node]:
    """The outputs, what the call keeps, and the value of each of these tensors after it."""
    after = (trace.updates.get(tensor) or held_node(trace, tensor) for tensor in changed)
    return [*trace.outputs, *trace.kept.values(), *after]


def with_results(trace: Trace, results: list[fx.Node], changed: list[Tensor]) -> Trace:
    """The inverse of `results_of`. Calls that nothing needs any more are dropped."""
    graph, count = trace.module.graph, len(trace.outputs)
    graph.output_node().args = (list(results),)
    for node in reversed(graph.nodes):
        is_kept = node.meta.get("unbacked_bindings") or is_draw(node) or node.users
        if node.op == "call_function" and not is_kept and node.meta.get("val") is not None:
            graph.erase_node(node)
    updates = dict(zip(changed, results[count + len(trace.kept) :], strict=True))
    kept = dict(zip(trace.kept, results[count:], strict=False))
    replaced = [(old, updates.get(old, new)) for old, new in trace.replaced]
    return replace(trace, outputs=results[:count], kept=kept, updates=updates, replaced=replaced)


def blank(trace: Trace, shape: Any, dtype: torch.dtype) -> Tensor:
    """A fake tensor of the trace's own mode."""
    with trace.fake_mode:
        return torch.empty(shape, dtype=dtype)


def _take_checks(trace: Trace, shared: set[fx.Node]) -> list[fx.Node]:
    """Removes the assertions that only this way makes, and returns their tensors."""
    graph = trace.module.graph
    own = [x for x in graph.nodes if operator_of(x) is aten._assert_async and x not in shared]
    tensors = [node.all_input_nodes[0] for node in own]
    for node in own:
        graph.erase_node(node)
    return tensors


def _conditional_assertions(usual: Trace, other: Trace, fork: Fork, symbols: set[Any]) -> list[Any]:
    found = [guard for guard in usual.assertions if guard in other.assertions]
    known = symbols | usual.shape_env.backed_var_to_val.keys()
    for trace, excuse in ((usual, ~fork.condition), (other, fork.condition)):
        for guard in trace.assertions:
            if guard not in found and guard.is_checked:
                if not guard.condition.free_symbols <= known:
                    raise Unmergeable("one of its ways demands something of such a size")
                found.append(guard._replace(condition=excuse | guard.condition, is_own=True))
    return found


def _body(
    results: list[fx.Node], outside: dict[fx.Node, fx.Node], operands: list[fx.Node]
) -> fx.GraphModule:
    """A graph for the results. `outside` has the operand that stands for each shared node."""
    graph, nodes = fx.Graph(), needed_by(results, outside)
    given = {node: graph.placeholder(f"operand_{at}") for at, node in enumerate(operands)}
    for node, placeholder in given.items():
        placeholder.meta["val"] = node.meta.get("val")
    copies, parts = {}, {}
    for node in nodes:
        if node in outside:
            copies[node] = given[outside[node]]
            copies[node].meta["val"] = node.meta.get("val")
            continue
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "get_attr":
            parts[str(node.target)] = operator.attrgetter(str(node.target))(
                node.graph.owning_module
            )
    graph.output([copies[node] for node in results])
    return fx.GraphModule(parts, graph)


def _either(trace: Trace, first: fx.Node, second: fx.Node, symbols: set[Any]) -> Tensor:
    """A fake result for both ways. A size that they do not share comes from the data."""
    one, other = first.meta["val"], second.meta["val"]
    are_tensors = isinstance(one, Tensor) and isinstance(other, Tensor)
    if not are_tensors or (one.dtype, one.ndim) != (other.dtype, other.ndim):
        raise Unmergeable("its ways return different types or ranks")
    env, shape = trace.shape_env, []
    known = symbols | env.backed_var_to_val.keys()
    for ours, theirs in zip(one.shape, other.shape, strict=True):
        expression = ours.node.expr if isinstance(ours, SYMBOLIC) else sympy.Integer(ours)
        if str(ours) != str(theirs) or not expression.free_symbols <= known:
            allowed = _range(ours) | _range(theirs)
            with env.ignore_fresh_unbacked_symbols():
                ours = env.create_unbacked_symint()
            env._constrain_range(ours.node.expr, max(allowed.lower, 0), allowed.upper)
        shape.append(ours)
    return blank(trace, shape, one.dtype)


def _range(size: Any) -> ValueRanges:
    if isinstance(size, int):
        return ValueRanges(size, size)
    return bound_sympy(size.node.expr, size.node.shape_env.var_to_range)


def _predicate(graph: fx.Graph, condition: sympy.Basic, common: set[fx.Node]) -> fx.Node:
    """Adds the calls that compute a condition, from nodes that both ways have."""
    tracer, sizes = fx.proxy.GraphAppendingTracer(graph), {}
    before = set(graph.nodes)
    for node in sorted(common):
        example = node.meta.get("val")
        for axis, size in enumerate(() if isinstance(example, list | tuple) else sizes_in(node)):
            symbol = size.node.expr if isinstance(size, SYMBOLIC) else None
            if symbol in condition.free_symbols and symbol not in sizes:
                proxy = fx.Proxy(node, tracer)
                sizes[symbol] = proxy if size is example else aten.sym_size.int(proxy, axis)
    if not condition.free_symbols <= sizes.keys():
        raise Unmergeable("one of its ways fixes that size")
    test = sympy_interp(PythonReferenceAnalysis, sizes, condition).node
    for node in graph.nodes:
        if node not in before:
            args = fx.map_arg(node.args, lambda source: source.meta["val"])
            node.meta["val"] = node.target(*args)
    return test


def _adopt(module: fx.GraphModule, body: fx.GraphModule) -> str:
    name = f"way_{len(list(module.children()))}"
    module.add_submodule(name, body)
    return name
