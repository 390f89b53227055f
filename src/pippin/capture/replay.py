"""Traces each distinct PyTorch call once, and copies the nodes when it comes again.

Working out a result's shape is nearly all that tracing costs, and the blocks of a model make the
same calls on the same shapes. The model's own Python still runs for every block, so nothing is
assumed about its attributes, hooks or side effects.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import _ProxyTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._mode_utils import no_dispatch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_PLAIN |= {torch.layout}


class _Unusual(Exception):
    """An argument that no key describes in full."""


class _Recording(NamedTuple):
    operands: list[fx.Node]
    nodes: list[fx.Node]
    operands_after: list[fx.Node]
    """An in-place call leaves its operand standing for a new node."""
    results: list[tuple[int | None, fx.Node, int]]
    """Which operand each one is, if any, with its node and its form."""
    container: type | None


class Replayer:
    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self._tracked = tracer.tensor_tracker
        self._recordings: dict[Hashable, _Recording] = {}
        self._forms: dict[Hashable, int] = {}
        self.replayed = 0

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        with torch._C.DisableTorchFunction():
            try:
                key = (func, _settings(), self._key((args, *kwargs.items()), tensors))
            except _Unusual:
                key = None
            if recording := self._recordings.get(key):
                return self._replay(recording, tensors)
            operands = [self._node(tensor) for tensor in tensors] if key else []
        last = self._tracer.graph._root.prev
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            is_intact = self._refresh_forms(_tensors_in((args, *kwargs.values())))
            if key and is_intact and _is_pytorch(func):
                if recording := self._record(tensors, operands, _nodes_after(last), result):
                    self._recordings[key] = recording
        return result

    def _key(self, item: Any, tensors: list[Tensor]) -> Hashable:
        kind = type(item)
        if kind is FakeTensor:
            tracked = self._tracked.get(item)
            if tracked is None or tracked.constant is not None or item.constant is not None:
                raise _Unusual
            twin = next((at for at, other in enumerate(tensors) if other is item), None)
            tensors.append(item)
            return kind, self._form(item), twin
        if kind in _PLAIN:
            return kind, item
        if kind in (tuple, list, torch.Size):
            return kind, *(self._key(child, tensors) for child in item)
        if kind is slice:
            return kind, self._key((item.start, item.stop, item.step), tensors)
        if kind is float:
            return kind, item.hex()
        if kind in SYMBOLIC:
            return kind, item.node.expr
        raise _Unusual

    def _form(self, tensor: Tensor) -> int:
        """A number for all that PyTorch knows of a fake tensor. Reading symbolic sizes is slow."""
        if (form := vars(tensor).get("form")) is None:
            sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
            flags = (tensor.dtype, tensor.requires_grad, tensor.is_conj(), tensor.is_neg())
            key = (*flags, *(size if type(size) is int else size.node.expr for size in sizes))  # type: ignore[attr-defined]
            form = vars(tensor)["form"] = self._forms.setdefault(key, len(self._forms))
        return form

    def _refresh_forms(self, tensors: Iterator[Tensor]) -> bool:
        """Whether a call has left its operands' shapes alone."""
        known = [(tensor, vars(tensor).pop("form")) for tensor in tensors if "form" in vars(tensor)]
        return all(self._form(tensor) == form for tensor, form in known)

    def _node(self, tensor: Tensor) -> fx.Node:
        return self._tracked[tensor].proxy.node

    def _record(
        self, tensors: list[Tensor], operands: list[fx.Node], made: list[fx.Node], result: Any
    ) -> _Recording | None:
        # A size is the same number wherever it was computed, so copies share its node.
        nodes = [node for node in made if not _is_number(node)]
        inside = {*operands, *nodes}
        for node in nodes:
            is_op = isinstance(node.target, OpOverload) or node.target is operator.getitem
            if not is_op or any(
                free_unbacked_symbols(n.meta.get("val")) for n in (node, *node.all_input_nodes)
            ):
                return None
            if not all(source in inside or _is_number(source) for source in node.all_input_nodes):
                return None
        container = type(result) if isinstance(result, tuple | list) else None
        items = result if container else [] if result is None else [result]
        if not (items or nodes):
            return None
        results = []
        for item in items:
            tracked = self._tracked.get(item) if type(item) is FakeTensor else None
            if tracked is None or tracked.constant is not None or item.constant is not None:
                return None
            position = next((at for at, tensor in enumerate(tensors) if tensor is item), None)
            if position is None and (
                tracked.proxy.node not in nodes or item.layout != torch.strided
            ):
                return None
            results.append((position, tracked.proxy.node, self._form(item)))
        return _Recording(operands, nodes, list(map(self._node, tensors)), results, container)

    def _replay(self, recording: _Recording, tensors: list[Tensor]) -> Any:
        self.replayed += 1
        copies = dict(zip(recording.operands, map(self._node, tensors), strict=True))
        for node in recording.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: copies.get(n, n))  # type: ignore[misc]
            copy = copies[node] = self._tracer.graph.create_node(
                node.op, node.target, args, kwargs, _stem(node)
            )
            copy.meta["val"] = node.meta.get("val")
        for tensor, before, after in zip(
            tensors, recording.operands, recording.operands_after, strict=True
        ):
            if after is not before:
                self._track(tensor, copies[after])
        results = [
            self._result(copies[node], form) if position is None else tensors[position]
            for position, node, form in recording.results
        ]
        return recording.container(results) if recording.container else next(iter(results), None)

    def _result(self, node: fx.Node, form: int) -> Tensor:
        example = node.meta["val"]
        with no_dispatch():
            tensor = fast_detach(example.fake_mode, example)
        vars(tensor)["form"] = form
        self._track(tensor, node)
        return tensor

    def _track(self, tensor: Tensor, node: fx.Node) -> None:
        track(self._tracer, tensor, node)


def track(tracer: Any, tensor: Tensor, node: fx.Node, constant: Tensor | None = None) -> None:
    """Makes a fake tensor stand for a node. Its sizes must be known to the tracer already."""
    tracer.tensor_tracker[tensor] = _ProxyTensor(fx.Proxy(node, tracer), constant)


def _stem(node: fx.Node) -> str:
    return getattr(node.target, "overloadpacket", node.target).__name__.strip("_") or node.name  # type: ignore[union-attr]


def _settings() -> Hashable:
    """The global settings that decide a result's type."""
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    is_in_transform = torch._C._functorch.peek_interpreter_stack() is not None
    if is_in_transform:
        raise _Unusual
    return autocast, torch.get_default_dtype(), torch.is_grad_enabled()


def _is_pytorch(func: Any) -> bool:
    """Only PyTorch's own functions are known to depend on nothing but their arguments."""
    if isinstance(func, OpOverload | OpOverloadPacket):
        return True
    owner = getattr(func, "__objclass__", func)
    return (getattr(owner, "__module__", None) or "").partition(".")[0] == "torch"


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC)


def _nodes_after(last: fx.Node) -> list[fx.Node]:
    nodes = []
    while (last := last.next).op != "root":
        nodes.append(last)
    return nodes


def _tensors_in(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, tuple | list):
        for child in item:
            yield from _tensors_in(child)
