"""Joins two traces of one model into a graph that chooses between them."""

import operator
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
    nodes_after,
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
    join = _Join(usual, other)
    graph, twins, common = usual.module.graph, join.twins, join.common
    checks = _take_checks(usual, common), _take_checks(other, set(twins))
    pairs = [
        *join.parting,
        *((x, constant_node(other, x.meta["val"], 1)) for x in checks[0]),
        *((constant_node(usual, x.meta["val"], 1), x) for x in checks[1]),
    ]
    assertions = _conditional_assertions(usual, other, fork, join.symbols)
    # What either way has found of the sizes holds only on that way.
    usual.shape_env.var_to_range.update(fork.ranges)

    ours, theirs = [one for one, _ in pairs], [another for _, another in pairs]
    needed = {*needed_by(ours, common), *map(twins.get, needed_by(theirs, twins))}
    operands = [node for node in graph.nodes if node in needed and node in common]
    bodies = _body(ours, {node: node for node in common}, operands), _body(theirs, twins, operands)
    examples = [_either(usual, *pair, join.symbols) for pair in pairs]
    last, chosen = graph.output_node().prev, []
    with graph.inserting_before(graph.output_node()):
        test = _predicate(graph, fork.condition, common)
        branches = [graph.get_attr(_adopt(usual.module, body)) for body in bodies]
        call = graph.call_function(torch.ops.higher_order.cond, (test, *branches, tuple(operands)))
        call.meta["val"] = tuple(examples)
        for at, example in enumerate(examples):
            chosen.append(graph.call_function(operator.getitem, (call, at)))
            chosen[-1].meta["val"] = example
        for flag in chosen[len(join.parting) :]:
            graph.call_function(aten._assert_async.default, (flag,))
    for node in nodes_after(last):
        node.meta["place"] = fork.place
    return replace(join.finish(chosen), assertions=assertions)


def with_selection(usual: Trace, other: Trace, flag: fx.Node) -> Trace:
    """Edits `usual`, so that it computes as `other` does unless `flag` is true. Both ways run."""
    join = _Join(usual, other)
    graph, copies, chosen = usual.module.graph, dict(join.twins), []
    if _take_checks(usual, join.common) or _take_checks(other, set(copies)):
        raise Unmergeable
    if {x.condition for x in usual.assertions} != {x.condition for x in other.assertions}:
        raise Unmergeable
    with graph.inserting_before(graph.output_node()):
        for one, another in join.parting:
            for node in needed_by([another], copies):
                if node not in copies:
                    if node.op != "call_function" or symbols_from_data(node):
                        raise Unmergeable
                    copies[node] = graph.node_copy(node, copies.__getitem__)
                    copies[node].meta["val"] = _example_for(usual, node.meta.get("val"))
            if _form(one) != _form(another) or not isinstance(one.meta["val"], Tensor):
                raise Unmergeable
            chosen.append(graph.call_function(aten.where.self, (flag, one, copies[another])))
            chosen[-1].meta = {key: one.meta[key] for key in ("val", "place") if key in one.meta}
    return join.finish(chosen)


class _Join:
    """Two traces: what they share, the values on which they part, and what they do alike after.

    A choice is made only where they part, so that all else is in the graph once.
    """

    def __init__(self, usual: Trace, other: Trace) -> None:
        if form_of(usual) != form_of(other) or list(usual.kept) != list(other.kept):
            raise Unmergeable("its ways return different things")
        self._usual, self._changed = usual, list(usual.updates | other.updates)
        results = (_results_of(trace, self._changed) for trace in (usual, other))
        self._results: list[Pair] = list(zip(*results, strict=True))
        self.twins = _shared_nodes(usual, other)
        """Nodes of the other trace, each with the usual one's that computes the same."""
        self.twins |= {node: held_node(usual, x, node) for node, x in other.held.items()}
        self.common = {*self.twins.values(), *usual.held}
        self.symbols = {symbol for node in self.twins for symbol in symbols_from_data(node)}
        found, waiting = set(), list(self._results)
        while waiting:
            if (pair := waiting.pop()) not in found and not self._are_twins(pair):
                found.add(pair)
                waiting += _operand_pairs(pair) if self._is_same_call(pair) else ()
        self._alike = sorted(filter(self._is_same_call, found))
        self.parting = sorted(found.difference(self._alike))

    def finish(self, chosen: list[fx.Node]) -> Trace:
        """The usual trace, going on from a value for each pair on which the two part."""
        graph, joined = self._usual.module.graph, dict(zip(self.parting, chosen, strict=False))
        with graph.inserting_before(graph.output_node()):
            for pair in self._alike:
                operands = iter([joined.get(each, each[0]) for each in _operand_pairs(pair)])
                joined[pair] = graph.node_copy(pair[0], lambda _, rest=operands: next(rest))  # type: ignore[misc]
        results = [joined.get(pair, pair[0]) for pair in self._results]
        return _with_results(self._usual, results, self._changed)

    def _are_twins(self, pair: Pair) -> bool:
        return self.twins.get(pair[1]) is pair[0]

    def _is_choice(self, pair: Pair) -> bool:
        if not isinstance(pair[0].meta.get("val"), Tensor):
            return self._is_same_call(pair)
        return self.symbols.issuperset(symbols_from_data(pair[0]))

    def _is_same_call(self, pair: Pair) -> bool:
        """Whether both make one call, on operands between which a choice can be made."""
        calls = ((x.target, repr(fx.map_arg((x.args, x.kwargs), _form))) for x in pair)
        if pair[0].op != "call_function" or next(calls) != next(calls):
            return False
        return self.symbols.issuperset(symbols_from_data(pair[0])) and all(
            self._are_twins(each) or self._is_choice(each) for each in _operand_pairs(pair)
        )


def _operand_pairs(pair: Pair) -> list[Pair]:
    operands: tuple[list[fx.Node], list[fx.Node]] = [], []
    for node, found in zip(pair, operands, strict=True):
        fx.map_arg((node.args, node.kwargs), found.append)
    return list(zip(*operands, strict=True))


def _form(node: fx.Node) -> Any:
    return dtype_of(node), str(sizes_in(node))


def _example_for(trace: Trace, example: Any) -> Any:
    """Another trace's fake value, as one of this trace."""
    if isinstance(example, list | tuple):
        return [_example_for(trace, each) for each in example]
    if isinstance(example, Tensor):
        return _blank(trace, _example_for(trace, tuple(example.shape)), example.dtype)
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
    node.meta["val"] = _blank(trace, like.shape, like.dtype)
    return node


def _shared_nodes(first: Trace, second: Trace) -> dict[fx.Node, fx.Node]:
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
    example = _blank(trace, tensor.shape, dtype)
    trace.held[node := new_placeholder(trace.module.graph, "held", example)] = tensor
    return node


def _results_of(trace: Trace, changed: list[Tensor]) -> list[fx.Node]:
    """The outputs, what the call keeps, and the value of each of these tensors after it."""
    after = (trace.updates.get(tensor) or held_node(trace, tensor) for tensor in changed)
    return [*trace.outputs, *trace.kept.values(), *after]


def _with_results(trace: Trace, results: list[fx.Node], changed: list[Tensor]) -> Trace:
    """The inverse of `_results_of`. Calls that nothing needs any more are dropped."""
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


def _blank(trace: Trace, shape: Any, dtype: torch.dtype) -> Tensor:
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
    return _blank(trace, shape, one.dtype)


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
