"""Traces each distinct PyTorch call once, and copies the nodes when it comes again.

Working out a result's shape is nearly all that tracing costs, and the blocks of a model make the
same calls on the same shapes. The model's own Python still runs for every block, so nothing is
assumed about its attributes, hooks or side effects.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from pippin.capture.nodes import SYMBOLIC, nodes_after, operator_of
from pippin.capture.origins import PYTORCH
from pippin.capture.trace.internals import (
    DisableTorchFunction,
    FakeTensor,
    OpOverload,
    OpOverloadPacket,
    ProxyTensor,
    fast_detach,
    free_unbacked_symbols,
    no_dispatch,
    peek_interpreter_stack,
)

_PLAIN = {
    *(int, bool, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_COMPILED = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


class _NoKey(Exception):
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
    def __init__(self, tracer: Any, is_on: bool) -> None:
        self._tracer, self._is_on = tracer, is_on
        self._tracked = tracer.tensor_tracker
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._forms: dict[Hashable, int] = {}
        self.replayed = 0

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_on:
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        with DisableTorchFunction():
            try:
                key = (func, _settings(), self._key((args, *kwargs.items()), tensors))
            except _NoKey:
                key = None
            if recording := self._recordings.get(key):
                return self._replay(recording, tensors)
            operands = [self._node(tensor) for tensor in tensors] if key else []
        last = self._tracer.graph._root.prev
        result = func(*args, **kwargs)
        with DisableTorchFunction():
            is_intact = self._refresh_forms(_tensors_in((args, *kwargs.values())))
            if key and is_intact and _is_pytorch(func):
                self._recordings[key] = self._record(tensors, operands, nodes_after(last), result)
        return result

    def have_same_form(self, first: Tensor, second: Tensor) -> bool:
        return self._form(first) == self._form(second)

    def _key(self, item: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
        kind = type(item)
        if kind is FakeTensor:
            if not self._is_variable(item):
                raise _NoKey
            twin = _position(item, tensors)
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
        raise _NoKey

    def _form(self, tensor: Tensor) -> int:
        """A number for all that PyTorch knows of a fake tensor. Reading symbolic sizes is slow."""
        if (form := vars(tensor).get("form")) is None:
            sizes: tuple[Any, ...] = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
            flags = (tensor.dtype, tensor.requires_grad, tensor.is_conj(), tensor.is_neg())
            key = (*flags, *(size if type(size) is int else size.node.expr for size in sizes))
            form = vars(tensor)["form"] = self._forms.setdefault(key, len(self._forms))
        return form

    def _refresh_forms(self, tensors: Iterator[Tensor]) -> bool:
        """Whether a call has left its operands' shapes alone."""
        known = [(tensor, vars(tensor).pop("form")) for tensor in tensors if "form" in vars(tensor)]
        return all(self._form(tensor) == form for tensor, form in known)

    def _is_variable(self, item: Any) -> bool:
        """Whether it is a traced tensor and no small constant, whose value the tracer would use."""
        tracked = self._tracked.get(item) if type(item) is FakeTensor else None
        return tracked is not None and tracked.constant is None and item.constant is None

    def _node(self, tensor: Tensor) -> fx.Node:
        return self._tracked[tensor].proxy.node

    def _record(
        self, tensors: list[Tensor], operands: list[fx.Node], made: list[fx.Node], result: Any
    ) -> _Recording | None:
        # A size is the same number wherever it was computed, so copies share its node.
        nodes = [node for node in made if not _is_number(node)]
        inside = {*operands, *nodes}
        container = type(result) if isinstance(result, tuple | list) else None
        items = result if container else [] if result is None else [result]
        if not (items or nodes) or not all(_can_copy(node, inside) for node in nodes):
            return None
        if not all(self._is_variable(x) and x.layout is torch.strided for x in items):
            return None
        results = [(_position(x, tensors), self._node(x), self._form(x)) for x in items]
        if any(position is None and node not in nodes for position, node, _ in results):
            return None
        return _Recording(operands, nodes, list(map(self._node, tensors)), results, container)

    def _replay(self, recording: _Recording, tensors: list[Tensor]) -> Any:
        self.replayed += 1
        copies = dict(zip(recording.operands, map(self._node, tensors), strict=True))
        for node in recording.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: copies.get(n, n))
            copy = copies[node] = self._tracer.graph.create_node(
                node.op, node.target, args, kwargs, operator_of(node).__name__
            )
            copy.meta["val"] = node.meta.get("val")
        for tensor, before, after in zip(
            tensors, recording.operands, recording.operands_after, strict=True
        ):
            if after is not before:
                track(self._tracer, tensor, copies[after])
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
        track(self._tracer, tensor, node)
        return tensor


def track(tracer: Any, tensor: Tensor, node: fx.Node, constant: Tensor | None = None) -> None:
    """Makes a fake tensor stand for a node. Its sizes must be known to the tracer already."""
    tracer.tensor_tracker[tensor] = ProxyTensor(fx.Proxy(node, tracer), constant)


def _settings() -> Hashable:
    """The global settings that decide a result's type."""
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    if peek_interpreter_stack() is not None:
        raise _NoKey  # Inside vmap.
    return autocast, torch.get_default_dtype(), torch.is_grad_enabled()


def _is_pytorch(func: Any) -> bool:
    """Whether a function is PyTorch's own, and so depends on nothing but its arguments."""
    if isinstance(func, OpOverload | OpOverloadPacket):
        return True
    if isinstance(func, FunctionType):
        # Its `__module__` may be borrowed, as by `functools.wraps`.
        code, wrapped = func.__code__, getattr(func, "__wrapped__", None)
        return code.co_filename.startswith(PYTORCH) and (wrapped is None or _is_pytorch(wrapped))
    if not isinstance(func, _COMPILED):
        return False
    owner = getattr(func, "__objclass__", func)
    return (getattr(owner, "__module__", None) or "").partition(".")[0] == "torch"


def _can_copy(node: fx.Node, inside: set[fx.Node]) -> bool:
    """Whether a node can be replayed. A size from the data would differ in each copy."""
    sources = node.all_input_nodes
    return (
        (isinstance(node.target, OpOverload) or node.target is operator.getitem)
        and all(source in inside or _is_number(source) for source in sources)
        and not any(free_unbacked_symbols(each.meta.get("val")) for each in (node, *sources))
    )


def _position(tensor: Tensor, tensors: list[Tensor]) -> int | None:
    return next((at for at, other in enumerate(tensors) if other is tensor), None)


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC)


def _tensors_in(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, tuple | list):
        for child in item:
            yield from _tensors_in(child)
