"""The backend that runs a package on Apple's own runtime, through coremltools. It needs a Mac."""

import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pippin.apple import coremltools
from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.package.program import Model
from pippin.runtime import features
from pippin.runtime.graph import Observer
from pippin.runtime.state import State


class CoreMLState(State):
    def __init__(self, declared: Mapping[str, Feature], native: Any) -> None:
        super().__init__(declared)
        self.native = native

    def _read(self, feature: Feature) -> Tensor:
        with _explained(f"read state {feature.name!r}"):
            return torch.tensor(self.native.read_state(feature.name))

    def _write(self, feature: Feature, value: Tensor) -> None:
        with _explained(f"write state {feature.name!r}"):
            self.native.write_state(feature.name, _native_array(value))


class CoreMLEngine:
    name = "coreml"

    def __init__(self, path: Path, package: Model, compute_units: str) -> None:
        self._path = path
        self._package = package
        self._units = coremltools.ComputeUnit[compute_units.upper()]
        self._models: dict[str, Any] = {}
        self._lock = threading.Lock()
        if sys.platform != "darwin":
            raise PippinError('Core ML runs only on a Mac. Use backend="portable" here.')

    def make_state(self, function: str, declared: Mapping[str, Feature]) -> State:
        with _explained("make a state"):
            return CoreMLState(declared, self.native(function).make_state())

    def run(
        self,
        function: str,
        inputs: Mapping[str, Tensor],
        state: State | None,
        observer: Observer | None,
    ) -> dict[str, Any]:
        if observer is not None:
            raise PippinError('Core ML shows no intermediate values. Use backend="portable".')
        interface = self._package.functions[function].interface
        native_state = None
        if interface.states:
            if not isinstance(state, CoreMLState):
                raise PippinError("This state is of another backend. Call make_state().")
            native_state = state.native
        data = {
            each.name: _native_input(inputs[each.name], each)
            for each in interface.inputs
            if each.name in inputs
        }
        with _explained(f"run function {function!r}"):
            outputs = self.native(function).predict(data, state=native_state)
        return {each.name: _output(outputs[each.name], each) for each in interface.outputs}

    def native(self, function: str) -> Any:
        """Core ML loads one function at a time."""
        with self._lock:
            if function not in self._models:
                self._models[function] = self._load(function)
            return self._models[function]

    def _load(self, function: str) -> Any:
        # coremltools reports a failure to load as a warning, or not at all until a prediction.
        with _explained(f"load {self._path}"), warnings.catch_warnings():
            warnings.filterwarnings("error", "You will not be able to run predict", RuntimeWarning)
            return coremltools.models.MLModel(
                str(self._path),
                compute_units=self._units,
                function_name=None if function == self._package.default_function else function,
            )


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except PippinError:
        raise
    except Exception as error:  # coremltools raises the bare class too.
        raise PippinError(
            f"Core ML could not {action}: {error}\n`pippin check` names the known causes."
        ) from error


def _native_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(features.to_array(tensor))


def _native_input(tensor: Tensor, feature: Feature) -> Any:
    if feature.kind != "image":
        return _native_array(tensor)
    return features.to_image(tensor, feature).convert(features.image_mode(feature))


def _output(value: Any, feature: Feature) -> Any:
    if feature.kind in ("scalar", "dictionary"):
        return value
    return torch.atleast_1d(features.to_tensor(value, feature)).clone()
