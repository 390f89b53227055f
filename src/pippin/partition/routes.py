"""Writes a partition down as the plain data of a package's plan."""

import hashlib
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from pippin.capture.nodes import needed_by
from pippin.capture.program import shape_at
from pippin.capture.trace.internals import OpOverload
from pippin.errors import Refusal, Refused
from pippin.package import plan
from pippin.package.interface import Feature, Interface
from pippin.package.types import DType
from pippin.partition import values
from pippin.partition.host import Host
from pippin.partition.result import Gap, Partition, Segment, Step
from pippin.partition.summary import op_name, refusal_at
from pippin.runtime.pure_ops import NUMBER_OPS, is_built_in, pure_op

_NUMBER_NAMES: dict[object, str] = {function: name for name, function in NUMBER_OPS.items()}
# A plan may not show what was in memory, and zeros are as good as any other values.
_ZEROED = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}
_NUMBER_DTYPES = {torch.SymBool: torch.bool, torch.SymFloat: torch.float64}
_NUMBER_DTYPES |= {bool: torch.bool, float: torch.float64}
_WIDE_FEATURES = {torch.float64: DType.FP64, torch.complex128: DType.FP64, torch.int64: DType.INT64}


class PlanHost(Host):
    def can_run(self, call: fx.Node) -> bool:
        name = planned_name(call)
        return call.target is operator.getitem or bool(name and pure_op(name))


def planned_name(call: fx.Node) -> str | None:
    if isinstance(call.target, OpOverload):
        return _ZEROED.get(str(call.target), str(call.target))
    return _NUMBER_NAMES.get(call.target)


class RouteWriter:
    """Writes a partition as a route of the plan. Refuses calls that a plan cannot hold."""

    def __init__(
        self, cut: Partition, functions: list[str], sizes: Mapping[sympy.Symbol, int]
    ) -> None:
        self._cut, self._capture, self._sizes = cut, cut.capture, sizes
        self._names = dict(cut.names)
        self._constants = values.constant_nodes(cut.capture, cut.reasons)
        self._values: dict[str, plan.Value] = {}
        self._stored: dict[str, str] = {}
        self._unfit: list[Refusal] = []
        self.attachments: dict[str, bytes] = {}
        self.route = self._route(iter(functions))

    def _route(self, functions: Iterator[str]) -> plan.Route:
        capture, states = self._capture, self._cut.host_states
        for state in states:
            self._store(state.before, state.initial)
        steps = [
            plan.Segment(
                function=next(functions),
                inputs=self._declare(*step.inputs),
                outputs=self._declare(*step.outputs),
            )
            if isinstance(step, Segment)
            else self._gap(step)
            for step in self._cut.steps
        ]
        results = capture.outputs | {state.name: state.after for state in states}
        fixed = [node for node in dict.fromkeys(results.values()) if node in self._constants]
        if fixed and (last := self._gap(Gap([], [], fixed))).calls:
            steps.append(last)
        if self._unfit:
            raise Refused(self._unfit)
        self._declare(*capture.inputs.values())
        interface = Interface(
            inputs=[self._input(name, node) for name, node in capture.inputs.items()],
            outputs=[self._feature(name, node) for name, node in capture.outputs.items()],
            states=[self._feature(state.name, state.before) for state in states],
        )
        return plan.Route(
            interface=interface,
            steps=steps,
            results={name: self._names[node] for name, node in results.items()},
            values=self._values,
            constants=self._stored,
        )

    def _gap(self, gap: Step) -> plan.Gap:
        read = [*gap.outputs, *(item for call in gap.calls for item in call.all_input_nodes)]
        needed = {*gap.calls, *needed_by(read, within=self._constants)}
        calls = []
        for node in sorted(needed):
            if node in self._capture.weights:
                self._store(node, self._capture.weights[node].tensor)
            elif node.op == "get_attr":
                held = operator.attrgetter(str(node.target))(self._capture.module)
                if isinstance(held, Tensor):
                    self._store(node, held)
            elif node.target is not operator.getitem and (call := self._call(node)):
                calls.append(call)
        return plan.Gap(
            inputs=self._declare(*gap.inputs), outputs=self._declare(*gap.outputs), calls=calls
        )

    def _call(self, node: fx.Node) -> plan.Call | None:
        name, reason = planned_name(node), self._cut.reasons.get(node, "")
        refusal = self._cut.refusals.get(node) or refusal_at(node, reason)
        kwargs = dict(node.kwargs)
        if name == "aten.zeros.default":
            kwargs.pop("memory_format", None)
        try:
            if name is None or (is_built_in(name) and not pure_op(name)):
                raise TypeError(op_name(node))
            return plan.Call(
                op=name,
                args=[self._argument(item) for item in node.args],
                kwargs={key: self._argument(item) for key, item in kwargs.items()},
                results=self._results(node),
                reason=reason,
                place=refusal.place,
            )
        except TypeError as problem:
            reason = f"{reason or 'the CPU needs it'}; and a plan cannot hold {problem}"
            cure = "Move the call out of the model, or out of any branch or loop."
            self._unfit.append(replace(refusal, reason=reason, cure=cure))
            return None

    def _results(self, node: fx.Node) -> list[Any]:
        if (example := node.meta["val"]) is None:
            return [None]
        if not isinstance(example, list | tuple):
            return self._declare(node)
        results: list[Any] = [None] * len(example)
        # One result may have been picked out twice. A name that crosses or is returned must stay.
        for item in node.users:
            index: Any = item.args[1]
            if results[index] is not None:
                raise TypeError("a result that is unpacked twice")
            (results[index],) = self._declare(item) if item.meta.get("val") is not None else [None]
        return results

    def _argument(self, item: Any) -> plan.Argument:
        if isinstance(item, fx.Node):
            return plan.Named(kind="value", name=self._names[item])
        if isinstance(item, list | tuple):
            return [self._argument(each) for each in item]
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
            return plan.Named(kind="torch", name=str(item).removeprefix("torch."))
        if isinstance(item, torch.device):
            return plan.Named(kind="device", name="cpu")
        if isinstance(item, complex):
            return plan.Named(kind="complex", name=str(item))
        if isinstance(item, float) and not math.isfinite(item):
            return plan.Named(kind="float", name=str(item))
        if isinstance(item, bool | int | float | str | None):
            return item
        raise TypeError(f"an argument of type {type(item).__name__}")

    def _declare(self, *nodes: fx.Node) -> list[str]:
        for node in nodes:
            is_tensor = isinstance(node.meta["val"], Tensor)
            self._values[self._names[node]] = plan.Value(
                dtype=str(_dtype(node)).removeprefix("torch."),
                shape=self._shape(node) if is_tensor else None,
            )
        return [self._names[node] for node in nodes]

    def _shape(self, node: fx.Node) -> list[int | None]:
        sizes = zip(
            getattr(node.meta["val"], "shape", ()), shape_at(node, self._sizes), strict=True
        )
        return [
            fixed
            if isinstance(size, int) or size.node.expr.free_symbols <= set(self._sizes)
            else None
            for size, fixed in sizes
        ]

    def _store(self, node: fx.Node, tensor: Tensor) -> None:
        (name,) = self._declare(node)
        flat = tensor.detach().to("cpu", _dtype(node)).resolve_conj().flatten().contiguous()
        data = flat.clone().view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        self._stored[name] = f"plan/{hashlib.sha256(data).hexdigest()[:16]}.bin"
        self.attachments[self._stored[name]] = data

    def _feature(self, name: str, node: fx.Node) -> Feature:
        dtype, shape = _dtype(node), self._shape(node)
        is_float = dtype.is_floating_point or dtype.is_complex or dtype is torch.bool
        carried = _WIDE_FEATURES.get(dtype, DType.FP32 if is_float else DType.INT32)
        return Feature(name, carried, () if None in shape else _carried_shape(node, self._sizes))

    def _input(self, name: str, node: fx.Node) -> Feature:
        feature = self._feature(name, node)
        if feature.shape:
            return feature
        capture = self._capture
        example = capture.example_sizes()
        largest = {size: int(capture.ranges[size].upper) for size in example}
        ends = (_carried_shape(node, each) for each in (values.smallest_sizes(capture), largest))
        ranges = tuple(zip(*ends, strict=True))
        return replace(feature, shape=_carried_shape(node, example), ranges=ranges)


def _dtype(node: fx.Node) -> torch.dtype:
    example = node.meta["val"]
    is_tensor = isinstance(example, Tensor)
    return example.dtype if is_tensor else _NUMBER_DTYPES.get(type(example), torch.int64)


def _carried_shape(node: fx.Node, sizes: Mapping[sympy.Symbol, int]) -> tuple[int, ...]:
    shape = shape_at(node, sizes)
    return (*shape, 2) if _dtype(node).is_complex else shape or (1,)
