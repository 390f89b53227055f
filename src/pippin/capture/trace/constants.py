"""The values of tensors that do not depend on the inputs, for Python to branch and loop on."""

import operator
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from pippin.capture.nodes import mutates, nodes_after
from pippin.capture.quantized import plain
from pippin.capture.trace.internals import OpOverload, disable_proxy_modes_tracing, no_dispatch
from pippin.capture.trace.mutation import written_by
from pippin.capture.trace.views import GraphEditor


class ConstantEvaluator:
    def __init__(
        self, tracer: Any, held: Mapping[fx.Node, Tensor], changing: Container[Tensor]
    ) -> None:
        self._tracer, self._held, self._changing = tracer, held, changing
        self._editor = GraphEditor()
        self._last = tracer.graph._root
        self._varying: set[fx.Node] = set()
        self._writes: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        """By the node that owns the memory."""
        self.read: set[Tensor] = set()
        """Held tensors whose values may have gone into Python, and so into the graph."""

    def value(self, tensor: Tensor) -> Tensor | None:
        """Runs the calls that made a fake tensor, and those that have written to it since."""
        if (tracked := self._tracer.tensor_tracker.get(tensor)) is None:
            return None
        self._catch_up()
        needed, pending = set(), [tracked.proxy.node]
        while pending:
            if self._varies(node := pending.pop()):
                return None
            if node not in needed:
                needed.add(node)
                pending += [*node.all_input_nodes, *self._writes.get(node, ())]
        values: dict[fx.Node, Any] = {}
        with no_dispatch():
            for node in sorted(needed):
                values[node] = self._evaluate(node, values)
        return values[tracked.proxy.node]

    def depends_on_inputs(self, node: fx.Node) -> bool:
        self._catch_up()
        return self._varies(node)

    def _catch_up(self) -> None:
        for node in nodes_after(self._last):
            self._last = node
            if node.op == "call_function" and any(map(self._varies, node.all_input_nodes)):
                self._varying.add(node)
            for owner in written_by(node) if mutates(node) else ():
                with disable_proxy_modes_tracing():
                    while viewed := self._editor.viewed(owner):
                        owner = viewed
                self._writes[owner].append(node)

    def _varies(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            held = self._held.get(node)
            return held is None or held.is_meta or held in self._changing
        if node.op == "get_attr":
            return type(getattr(self._tracer.root, str(node.target))) is not Tensor
        if isinstance(node.target, OpOverload):
            return node in self._varying or torch.Tag.nondeterministic_seeded in node.target.tags
        return node in self._varying or node.target is not operator.getitem

    def _evaluate(self, node: Any, values: dict[fx.Node, Any]) -> Any:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            return node.target(*args, **kwargs)
        is_held = node in self._held
        tensor = self._held[node] if is_held else getattr(self._tracer.root, node.target)
        self.read.add(tensor)
        dtype = node.meta["val"].dtype
        return plain(tensor).detach().to("cpu", dtype, copy=node in self._writes)
