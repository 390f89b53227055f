"""Runs a partitioned package: its segments on a backend, and the gaps between them on PyTorch."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Feature, Interface
from pippin.package.metadata import damaged
from pippin.package.plan import Argument, Call, Named, Plan, Route, Segment, Value
from pippin.package.program import Block, Function, Model
from pippin.package.signature import Leaf
from pippin.runtime import calling, features
from pippin.runtime.engine import Engine
from pippin.runtime.graph import Observer
from pippin.runtime.pure_ops import Op, is_built_in, pure_op
from pippin.runtime.state import State
from pippin.runtime.tensors import MAX_ELEMENTS, restated, within_limit

Ops = Mapping[str, Op]

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def with_plan(package: Model, engine: Engine, ops: Ops | None) -> tuple[Model, Engine]:
    """If the package has a plan, its routes then appear as functions that the engine can run."""
    if (plan := Plan.read(package)) is None:
        return package, engine
    opset = package.target.opset
    routes = {
        name: Function(opset, [], Block([], []), _whole_interface(route, package))
        for name, route in plan.routes.items()
    }
    functions = routes | package.functions
    whole = replace(package, functions=functions, default_function=next(iter(routes)))
    return whole, PlanEngine(package, plan, engine, ops or {})


def _whole_interface(route: Route, package: Model) -> Interface:
    states = list(route.interface.states)
    for segment in (step for step in route.steps if isinstance(step, Segment)):
        if segment.function not in package.functions:
            raise damaged(f"the plan calls {segment.function!r}, which is no function")
        interface = package.functions[segment.function].interface
        names = [[each.name for each in role] for role in (interface.inputs, interface.outputs)]
        if names != [segment.inputs, segment.outputs]:
            raise damaged(f"the plan has other features for {segment.function!r} than it does")
        states += interface.states
    return replace(route.interface, states=states)


class PlanState(State):
    """Each segment's own state, and the tensors that no segment holds."""

    def __init__(
        self, declared: Mapping[str, Feature], owners: dict[str, State], kept: dict[str, Tensor]
    ) -> None:
        super().__init__(declared)
        self.owners = owners
        self.kept = kept

    def _read(self, feature: Feature) -> Tensor:
        if feature.name in self.owners:
            return self.owners[feature.name]._read(feature)
        return self.kept[feature.name].clone()

    def _write(self, feature: Feature, value: Tensor) -> None:
        if feature.name in self.owners:
            self.owners[feature.name]._write(feature, value)
        else:
            self.kept[feature.name] = value.clone()


class PlanEngine:
    def __init__(self, package: Model, plan: Plan, engine: Engine, supplied: Ops) -> None:
        if not isinstance(supplied, Mapping) or not all(map(callable, supplied.values())):
            raise PippinError('ops must map names to functions, as in {"mylib.warp": warp}.')
        self.name = engine.name
        self._package = package
        self._routes = plan.routes
        self._engine = engine
        self._ops = {
            call.op: _op(call.op, supplied)
            for route in plan.routes.values()
            for call in route.calls()
        }
        self._constants = {
            name: {key: _constant(package, route, key) for key in route.constants}
            for name, route in plan.routes.items()
        }

    def make_state(self, function: str, declared: Mapping[str, Feature]) -> State:
        owners: dict[str, State] = {}
        for name, segment in self._package.functions.items():
            own = {each.name: each for each in segment.interface.states}
            if own.keys() - owners.keys():
                owners |= dict.fromkeys(own, self._engine.make_state(name, own))
        kept = {}
        for name, route in self._routes.items():
            for feature in route.interface.states:
                if feature.name not in route.constants:
                    raise damaged(f"the plan has no first value for state {feature.name!r}")
                kept[feature.name] = as_feature(self._constants[name][feature.name])
        return PlanState(declared, owners, kept)

    def run(
        self,
        function: str,
        inputs: Mapping[str, Tensor],
        state: State | None,
        observer: Observer | None,
    ) -> dict[str, Any]:
        if state is not None and not isinstance(state, PlanState):
            raise PippinError("This state is of another package. Call make_state().")
        if function not in self._routes:
            return self._predict(function, inputs, state, observer)
        route = self._routes[function]
        kept = state.kept if state else {}
        given = {**inputs, **{each.name: kept[each.name] for each in route.interface.states}}
        values = self._constants[function] | _from_features(given, route)
        for step in route.steps:
            if isinstance(step, Segment):
                values |= _from_features(self._run_segment(step, values, state, observer), route)
            else:
                for call in step.calls:
                    values |= self._run_call(call, values, route)
        results = {name: as_feature(values[value]).clone() for name, value in route.results.items()}
        kept.update((each.name, results.pop(each.name)) for each in route.interface.states)
        return results

    def _run_segment(
        self,
        segment: Segment,
        values: Mapping[str, Any],
        state: PlanState | None,
        observer: Observer | None,
    ) -> dict[str, Any]:
        wanted = self._package.functions[segment.function].interface.inputs
        try:
            given = {name: as_feature(values[name]) for name in segment.inputs}
            inputs = features.to_tensors(given, wanted)
            shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
            if problem := features.misfit(shapes, wanted):
                raise PippinError(problem)
        except PippinError as error:
            raise restated(error, f"Segment {segment.function} cannot run. {error}") from None
        return self._predict(segment.function, inputs, state, observer)

    def _predict(
        self,
        function: str,
        inputs: Mapping[str, Tensor],
        state: PlanState | None,
        observer: Observer | None,
    ) -> dict[str, Any]:
        states = self._package.functions[function].interface.states
        own = state.owners.get(states[0].name) if state and states else None
        return self._engine.run(function, inputs, own, observer)

    def _run_call(self, call: Call, values: Mapping[str, Any], route: Route) -> dict[str, Any]:
        if (op := self._ops[call.op]) is None:
            name = call.op.removesuffix(".default")
            raise PippinError(
                f"The package leaves {name} to its caller. Supply it, as in"
                f" pippin.load(path, ops={{{name!r}: function}})."
            )
        with cpu_call(call.op + f" in {call.place}" * bool(call.place)):
            args = [_argument(each, values) for each in call.args]
            kwargs = {name: _argument(each, values) for name, each in call.kwargs.items()}
            if hasattr(op, "_schema"):
                _require_within_limit(op, args, kwargs)
            result = op(*args, **kwargs)
            results = result if isinstance(result, tuple | list) else [result]
            return {
                name: _as_declared(each, route.values[name])
                for name, each in zip(call.results, results, strict=True)
                if name is not None
            }


def _require_within_limit(op: Op, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Holds a call's results to the size that any op's are, by trying it without data."""
    given = list(_flattened([args, list(kwargs.values())]))
    numbers = (x.numel() if isinstance(x, Tensor) else x for x in given)
    sizes = (abs(n) for n in numbers if isinstance(n, int | float) and n)
    if math.prod(max(size, 1 / size) for size in sizes) <= MAX_ELEMENTS:
        return
    device = {"device": "meta"} if any(x.name == "device" for x in op._schema.arguments) else {}  # type: ignore[attr-defined]
    try:
        results = op(*_on_meta(args), **{name: _on_meta(x) for name, x in kwargs.items()} | device)
    except (RuntimeError, TypeError, AttributeError):
        return  # Its size depends on the data, or the real call will say what is wrong.
    for result in _flattened([results]):
        within_limit(getattr(result, "shape", ()))


def _flattened(items: list[Any] | tuple[Any, ...]) -> Iterator[Any]:
    for item in items:
        yield from _flattened(item) if isinstance(item, list | tuple) else [item]


def _on_meta(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_on_meta, item))
    return item.to("meta") if isinstance(item, Tensor) else item


@contextmanager
def cpu_call(call: str) -> Iterator[None]:
    """Runs a call on the CPU, whatever the caller's modes, and names it in any error."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    except Exception as error:  # Kernels, and a caller's own ops, raise anything.
        reason = str(error).strip().partition("\n")[0]
        raise PippinError(f"{call} failed on the CPU: {reason}") from error


def as_feature(value: Any) -> Tensor:
    """A tensor or number of PyTorch's, in the form that a feature carries."""
    tensor = features.numbers(value)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    is_carried = tensor.dtype not in (torch.bool, torch.bfloat16)
    return torch.atleast_1d(tensor if is_carried else tensor.float())


def _from_features(given: Mapping[str, Tensor], route: Route) -> dict[str, Any]:
    def leaf(name: str) -> Leaf:
        value = route.values[name]
        kind: Any = "number" if value.shape is None else "tensor"
        return Leaf(kind=kind, feature=name, dtype=value.dtype, rank=len(value.shape or ()))

    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in given.items()}
    try:
        return {name: calling.unflatten(leaf(name), on_cpu) for name in given}
    except RuntimeError:
        raise damaged(f"the plan has the wrong type for one of {list(given)}") from None


def _op(name: str, supplied: Ops) -> Op | None:
    """None for a user's op that was not supplied. It is never looked up by the package's word."""
    for key in (name, name.rpartition(".")[0]):
        if key in supplied:
            return supplied[key]
    if not is_built_in(name):
        return None
    if (op := pure_op(name)) is None:
        raise PippinError(
            f"The package's plan calls {name!r}, which is not one of PyTorch's pure tensor ops."
            " Pippin does not run it."
        )
    return op


def _constant(package: Model, route: Route, name: str) -> Tensor:
    value, data = route.values[name], package.attachments.get(route.constants[name])
    dtype, shape = vars(torch).get(value.dtype), [size or 0 for size in value.shape or ()]
    if not isinstance(dtype, torch.dtype) or data is None:
        raise damaged(f"the plan's constant {name!r} has no data or no dtype")
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise damaged(f"the plan's constant {name!r} is not {value}")
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.zeros(0, dtype=dtype)
    return flat.view(shape)


def _argument(argument: Argument, values: Mapping[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_argument(each, values) for each in argument]
    if not isinstance(argument, Named):
        return argument
    match argument.kind:
        case "value":
            return values[argument.name]
        case "device":
            return torch.device("cpu")
        case "float":
            return float(argument.name)
        case "complex":
            return complex(argument.name)
    if not isinstance(found := vars(torch).get(argument.name), _TORCH_CONSTANTS):
        raise ValueError(f"{argument.name!r} is not a dtype, layout or memory format")
    return found


def _as_declared(result: Any, value: Value) -> Any:
    if value.shape is None:
        if not isinstance(result, int | float):
            raise TypeError(f"it gave a {type(result).__name__}, and the plan has {value}")
        return result
    tensor = features.numbers(result)
    found = Value(dtype=str(tensor.dtype).removeprefix("torch."), shape=list(tensor.shape))
    pairs = zip(tensor.shape, value.shape, strict=False)
    fits = tensor.ndim == len(value.shape) and all(want in (None, got) for got, want in pairs)
    if not fits or found.dtype != value.dtype or tensor.layout is not torch.strided:
        raise ValueError(f"it gave {found}, and the plan has {value}")
    return tensor
