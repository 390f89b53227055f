"""Replaces in-place ops with ones that return new tensors.

PyTorch's own functionalization traces the whole model again. This touches only the tensors that
are written to, and their views.
"""

import functools
import itertools
import operator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from pippin.capture.nodes import arguments_of, mutates, operator_of
from pippin.capture.origins import refusal_of
from pippin.capture.trace.internals import OpOverload
from pippin.capture.trace.views import GraphEditor, repeats_elements
from pippin.errors import Refused

aten = torch.ops.aten

# These update running statistics without saying so in their schema.
_LEARNS = {aten.batch_norm: "training", aten.instance_norm: "use_input_stats"}


def remove_mutation(module: fx.GraphModule) -> dict[fx.Node, fx.Node]:
    """Makes a graph functional. Returns the last value of each placeholder that is written to."""
    for body in module.children():
        if isinstance(body, fx.GraphModule) and (written := remove_mutation(body)):
            _refuse(
                next(iter(written.values())), "a branch or loop writes to a tensor from outside it"
            )
    for node in module.graph.nodes:
        if operator_of(node) in _LEARNS:
            _require_no_learning(node)
        elif mutates(node) and torch.Tag.inplace_view in node.target.tags:
            # It changes a shape and no data, and later calls already use its result.
            variant = functional_variant(node.target)
            if variant is None or not variant.is_view:
                _refuse(node, "it changes the memory of a tensor")
            node.target = variant
    return _Rewriter(module.graph).run()


class _Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._editor = GraphEditor()
        self._parent = functools.cache(self._find_parent)
        self._writes = {node: written_by(node) for node in graph.nodes if mutates(node)}
        self._root: dict[fx.Node, fx.Node] = {}
        """For each tensor that is written to, and each of its views, the owner of the memory."""
        self._same: dict[fx.Node, fx.Node] = {}
        """The result of a write is the very tensor that was written to."""
        self._fresh: dict[fx.Node, dict[fx.Node, fx.Node]] = {}
        """By root, the present values of those of its views that have one."""

    def run(self) -> dict[fx.Node, fx.Node]:
        if not self._writes:
            return {}
        self._find_families()
        for node in list(self._graph.nodes):
            self._editor.at = node
            if any(source in self._root for source in node.all_input_nodes):
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), self._present)
            if node in self._writes:
                self._write(node)
            elif node in self._root and node not in self._same:
                self._fresh.setdefault(self._root[node], {})[node] = node
        for node in reversed(self._graph.nodes):
            if node in self._writes or node in self._same:
                self._graph.erase_node(node)
        roots = [root for root in self._fresh if root.op == "placeholder"]
        return {root: self._fresh[root][root] for root in roots}

    def _find_parent(self, node: fx.Node) -> fx.Node | None:
        if node in self._writes:
            return self._writes[node][0] if len(self._writes[node]) == 1 else None
        if node.target is operator.getitem and len(self._writes.get(node.args[0], ())) > 1:
            return self._writes[node.args[0]][node.args[1]]  # type: ignore[index]
        return self._editor.viewed(node)

    def _find_families(self) -> None:
        for written in self._writes.values():
            for node in written:
                while node not in self._root and (parent := self._parent(node)):
                    node = parent
                self._root.setdefault(node, node)
        for node in self._graph.nodes:
            is_near = any(x in self._root or x in self._writes for x in node.all_input_nodes)
            if is_near and (parent := self._parent(node)) in self._root:
                self._root[node] = self._root[parent]
        for node in self._graph.nodes:
            is_result = node.target is operator.getitem and node.args[0] in self._writes
            if node in self._root and (node in self._writes or is_result):
                self._same[node] = self._itself(self._parent(node))

    def _itself(self, node: Any) -> fx.Node:
        return self._same.get(node, node)

    def _present(self, node: fx.Node) -> fx.Node:
        if node not in self._root:
            return node
        node = self._itself(node)
        fresh = self._fresh[self._root[node]]
        if node not in fresh:
            fresh[node] = self._editor.repeat(node, self._present(self._parent(node)))  # type: ignore[arg-type]
        return fresh[node]

    def _write(self, node: fx.Node) -> None:
        editor, targets = self._editor, self._writes[node]
        variant = functional_variant(node.target)
        if variant is None:
            _refuse(node, "it writes to its operands, and has no form that returns a result")
        taken = {item.name for item in variant._schema.arguments}
        kwargs: dict[str, Any] = {name: item for name, item in node.kwargs.items() if name in taken}
        if variant is aten.copy.default:
            result = editor.call(variant, *node.args[:2], like=node)
        else:
            result = editor.call(variant, *node.args, **kwargs)
        several = len(targets) > 1
        for index, target in enumerate(targets):
            value = editor.call(operator.getitem, result, index) if several else result
            dtype = target.meta["val"].dtype
            if value.meta["val"].dtype != dtype:
                value = editor.call(aten._to_copy.default, value, dtype=dtype)
            self._assign(self._itself(target), value)

    def _assign(self, view: fx.Node, value: fx.Node) -> None:
        root, values = self._root[view], {view: value}
        if path := self._path_from_broadcast(view):
            view = self._itself(self._parent(path[0]))
            value = values[view] = self._editor.write_by_position(path, self._present(view), value)
        while view is not root:
            views = [view]
            parent: Any = self._parent(view)
            if not isinstance(parent.meta["val"], Tensor):
                views.insert(0, parent)
                parent = self._parent(parent)
            view = self._itself(parent)
            value = values[view] = self._editor.write_back(views, self._present(view), value)
        self._fresh[root] = values

    def _path_from_broadcast(self, view: fx.Node) -> list[fx.Node]:
        """The views from the first that repeats elements. Its other copies would undo a write."""
        path: list[fx.Node] = []
        while view is not self._root[view]:
            path.insert(0, view)
            view = self._itself(self._parent(view))
        path = list(itertools.dropwhile(lambda each: not repeats_elements(each), path))
        if path and repeats_elements(path[-1]):
            _refuse(self._editor.at, "it writes to a view whose entries share memory")
        return path


def written_by(node: fx.Node) -> list[fx.Node]:
    schema = node.target._schema  # type: ignore[union-attr]
    if not all(result.is_write for result in schema.returns):
        _refuse(node, "it writes to its operands, and returns other results too")
    given = arguments_of(node)
    written = [given[item.name] for item in schema.arguments if item.is_write]
    if not all(isinstance(item, fx.Node) for item in written):
        _refuse(node, "it writes to a list of tensors")
    return written


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """The op that returns what this one writes: `add` for `add_` and for `add(out=)`."""
    name = op._opname
    is_operator = name.startswith("__i")
    stem = f"__{name[3:]}" if is_operator else name.removesuffix("_")
    wanted = [item for item in op._schema.arguments if not item.is_out]
    for candidate in (stem, f"{stem}_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), candidate, None)
        for variant in packet.op_overloads() if packet else ():
            if not variant._schema.is_mutable and _takes(variant, wanted):
                return variant
    return None


def _takes(op: OpOverload, wanted: list[torch.Argument]) -> bool:
    """Whether an op takes these arguments. It may have more keywords, such as a dtype."""
    names = {item.name for item in wanted}
    own = [item for item in op._schema.arguments if item.name in names or not item.kwarg_only]
    return [str(item.type) for item in own] == [str(item.type) for item in wanted]


def _require_no_learning(node: fx.Node) -> None:
    given = arguments_of(node)
    statistics = [given[name] for name in ("running_mean", "running_var") if given[name]]
    if given[_LEARNS[operator_of(node)]] and any(len(each.users) > 1 for each in statistics):
        _refuse(node, "it updates running statistics that the model also reads")


def _refuse(node: fx.Node, reason: str) -> NoReturn:
    raise Refused([refusal_of(node, reason, "Compute a new tensor instead.", "mutation")])
