"""The backend that runs a package on PyTorch's kernels, on any machine."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.package.program import Function, Model, Variable
from pippin.package.types import StateType
from pippin.runtime import features
from pippin.runtime.graph import Graph, Observer, build
from pippin.runtime.state import PortableState, State
from pippin.runtime.suppression import suppress
from pippin.runtime.tensors import held_as
from pippin.runtime.weights import Store


class PortableEngine:
    name = "portable"

    def __init__(self, model: Model, store: Store) -> None:
        self._model = model
        self._stages = [PortableEngine(stage, store) for stage in model.stages]
        self._store = store
        self._graphs: dict[tuple[str, bool], Graph] = {}
        self._lock = threading.Lock()

    def make_state(self, function: str, declared: Mapping[str, Feature]) -> State:
        return PortableState(
            {name: self._held(each) for name, each in declared.items()}, self._store.device
        )

    def graph(self, function: str, observed: bool = False) -> Graph:
        with self._lock:
            if (function, observed) not in self._graphs:
                graph = build(self._model.functions[function], self._store, observed)
                self._graphs[function, observed] = graph
            return self._graphs[function, observed]

    def run(
        self,
        function: str,
        inputs: Mapping[str, Tensor],
        state: State | None,
        observer: Observer | None,
    ) -> dict[str, Any]:
        program = self._model.functions[function]
        values: dict[str, Any] = features.with_defaults(inputs, program.interface.inputs)
        if self._stages:
            for stage in self._stages:
                values |= stage._run_stage(values, state, observer)
        elif self._model.suppression:
            values = suppress(self._model.suppression, program.interface, values)
        else:
            device = self._store.device
            # A caller's autocast would change the precision that the package declares.
            with torch.inference_mode(), torch.autocast(device.type, enabled=False):
                graph = self.graph(function, observer is not None)
                arguments = [
                    self._argument(each, program, values, state) for each in program.inputs
                ]
                results = graph(arguments, observer)
            labels = {each.name for each in program.interface.outputs if each.kind == "scalar"}
            values = {
                output.name: _label(result) if output.name in labels else _own(result)
                for output, result in zip(program.block.outputs, results, strict=True)
            }
        names = [feature.name for feature in program.interface.outputs]
        if missing := [name for name in names if name not in values]:
            raise PippinError(f"The package describes outputs {missing} that it does not compute.")
        return {name: values[name] for name in names}

    def _run_stage(
        self, values: Mapping[str, Any], state: State | None, observer: Observer | None
    ) -> dict[str, Any]:
        name = self._model.default_function
        if stage := self._model.suppression:
            # It need declare neither its shapes nor the thresholds that it takes.
            return suppress(stage, self._model.functions[name].interface, values)
        wanted = self._model.functions[name].interface.inputs
        given = {each.name: values[each.name] for each in wanted if each.name in values}
        inputs = features.to_tensors(given, wanted)
        shapes = {key: tuple(tensor.shape) for key, tensor in inputs.items()}
        if problem := features.misfit(shapes, wanted):
            raise PippinError(f"A stage of the pipeline cannot run. {problem}")
        return self.run(name, inputs, state, observer)

    def _argument(
        self, variable: Variable, program: Function, values: dict[str, Any], state: State | None
    ) -> Any:
        if isinstance(variable.type, StateType):
            for feature in program.interface.states:
                if feature.name == variable.name:
                    return self._portable(state).cell(self._held(feature))
        elif variable.name in values:
            dtype = self._store.computed_as(variable.tensor.dtype)
            return values[variable.name].to(self._store.device, held_as(dtype))
        raise PippinError(f"The program takes {variable.name!r}, which its description lacks.")

    def _held(self, state: Feature) -> Feature:
        return replace(state, dtype=self._store.computed_as(state.dtype))

    def _portable(self, state: State | None) -> PortableState:
        if not isinstance(state, PortableState) or state.device != self._store.device:
            raise PippinError("This state is of another backend or device. Call make_state().")
        return state


def _label(result: Any) -> Any:
    return result.item() if isinstance(result, Tensor) else result


def _own(result: Any) -> Any:
    """An ordinary tensor that shares no memory with an input, weight or state."""
    if not isinstance(result, Tensor):
        return result
    # Core ML has no arrays of rank 0.
    return torch.atleast_1d(result.clone(memory_format=torch.contiguous_format))
