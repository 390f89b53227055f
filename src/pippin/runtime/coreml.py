"""The backend that runs a package on Apple's own runtime, through coremltools. It needs a Mac."""

import ctypes
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pippin.apple import coremltools
from pippin.errors import PippinError
from pippin.package import layout
from pippin.package.interface import Feature
from pippin.package.program import Model
from pippin.runtime import features
from pippin.runtime.graph import Observer
from pippin.runtime.state import State

_PROCESSORS = {
    "MLCPUComputeDevice": "CPU",
    "MLGPUComputeDevice": "GPU",
    "MLNeuralEngineComputeDevice": "Neural Engine",
}


class Compiled:
    """A package that is compiled once, for all its functions and any compute units."""

    def __init__(self, package: Path) -> None:
        self.package = package
        self._folder = Path(tempfile.mkdtemp(prefix="pippin-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    @cached_property
    def path(self) -> str:
        source, files = self.package, list(self.package.rglob("*"))
        with _explained(f"compile {source}"), tempfile.TemporaryDirectory() as scratch:
            # Core ML copies a link as it is, and those of a Hub cache then lead nowhere.
            if source.is_dir() and (
                source.suffix != layout.SUFFIX or any(map(Path.is_symlink, files))
            ):
                source = Path(scratch, f"model{layout.SUFFIX}")
                for file in filter(Path.is_file, files):
                    copy = source / file.relative_to(self.package)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copy)
            destination = self._folder / "model.mlmodelc"
            return coremltools.utils.compile_model(str(source), str(destination))


class CoreMLEngine:
    name = "coreml"

    def __init__(self, compiled: Compiled, package: Model, compute_units: str) -> None:
        self.compiled = compiled
        self.package = package
        self._units = coremltools.ComputeUnit[compute_units.upper()]
        self._models: dict[str, Any] = {}
        self._lock = threading.Lock()

    def make_state(self, function: str, declared: Mapping[str, Feature]) -> State:
        return CoreMLState(declared, self)

    def run(
        self,
        function: str,
        inputs: Mapping[str, Tensor],
        state: State | None,
        observer: Observer | None,
    ) -> dict[str, Any]:
        if observer is not None:
            raise PippinError('Core ML shows no intermediate values. Use backend="portable".')
        interface = self.package.functions[function].interface
        native_state = None
        if interface.states:
            if not isinstance(state, CoreMLState):
                raise PippinError("This state is of another backend. Call make_state().")
            native_state = state.native_for(self, function)
        data = {each.name: each.default for each in interface.inputs if each.kind == "scalar"} | {
            each.name: _native_input(inputs[each.name], each)
            for each in interface.inputs
            if each.name in inputs
        }
        outputs = self._predict(function, data, native_state)
        return {each.name: _output(outputs[each.name], each) for each in interface.outputs}

    def _predict(self, function: str, data: dict[str, Any], state: Any) -> dict[str, Any]:
        with _explained(f"run function {function!r}"):
            return self.native(function).predict(data, state=state)

    def native(self, function: str) -> Any:
        """Core ML loads one function at a time."""
        with self._lock:
            if function not in self._models:
                name = None if function == self.package.default_function else function
                with _explained(f"load function {function!r} of {self.compiled.package.name}"):
                    self._models[function] = coremltools.models.CompiledMLModel(
                        self.compiled.path, self._units, name
                    )
            return self._models[function]

    def placement(self) -> dict[str, int]:
        """How many ops Core ML's compute plan gives to each processor.

        coremltools can ask only for the plan of the default function.
        """
        plans = import_module("coremltools.models.compute_plan").MLComputePlan
        with _explained("make a compute plan"):
            plan = plans.load_from_path(self.compiled.path, self._units)
            program = plan.model_structure.program
            blocks = [each.block for each in program.functions.values()] if program else []
            counts: Counter[str] = Counter()
            while blocks:
                for op in blocks.pop().operations:
                    blocks += op.blocks
                    if usage := plan.get_compute_device_usage_for_mlprogram_operation(op):
                        device = type(usage.preferred_compute_device).__name__
                        counts[_PROCESSORS.get(device, "unknown")] += 1
        return dict(counts.most_common())


class CoreMLState(State):
    """Core ML makes a state for one function, so there is one for each set that is declared.

    A value that two sets share is copied when it is needed in the other.
    """

    def __init__(self, declared: Mapping[str, Feature], engine: CoreMLEngine) -> None:
        super().__init__(declared)
        self._engine = engine
        self._natives: dict[frozenset[str], Any] = {}
        self._latest: dict[str, Any] = {}
        """Which of them has each state's current value."""

    def native_for(self, engine: CoreMLEngine, function: str) -> Any:
        wanted = engine.package.functions[function].interface.states
        names = frozenset(self._fitting(each).name for each in wanted)
        with _explained("make a state"):
            if names not in self._natives:
                self._natives[names] = engine.native(function).make_state()
            native = self._natives[names]
            for name in names:
                if (latest := self._latest.get(name, native)) is not native:
                    native.write_state(name, _LOANS.lend(latest.read_state(name)))
                self._latest[name] = native
        return native

    def _holder(self, feature: Feature) -> Any:
        if feature.name in self._latest:
            return self._latest[feature.name]
        functions = self._engine.package.functions.items()
        function = next(name for name, each in functions if feature in each.interface.states)
        return self.native_for(self._engine, function)

    def _read(self, feature: Feature) -> Tensor:
        with _explained(f"read state {feature.name!r}"):
            return torch.tensor(self._holder(feature).read_state(feature.name))

    def _write(self, feature: Feature, value: Tensor) -> None:
        with _explained(f"write state {feature.name!r}"):
            self._holder(feature).write_state(feature.name, _LOANS.lend(features.to_array(value)))


class _Loans:
    """Keeps each array that Core ML is given until Core ML has let go of it.

    It does so a second after a prediction, on a thread without the GIL. Were that the last
    reference, freeing the array there would corrupt Python's heap (apple/coremltools#2827).
    """

    def __init__(self) -> None:
        self._by_address: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        # So that they outlast the interpreter's shutdown too.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._by_address))

    def lend(self, values: np.ndarray) -> np.ndarray:
        """A copy that nothing else refers to. The binding needs one that it may write to."""
        array = np.array(values, order="C")
        with self._lock:
            for address in list(self._by_address):
                # `sys.getrefcount` would change the count, and so race with that thread.
                if ctypes.c_ssize_t.from_address(address).value == 1:
                    del self._by_address[address]
            self._by_address[id(array)] = array
        return array


_LOANS = _Loans()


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


def _native_input(tensor: Tensor, feature: Feature) -> Any:
    if feature.kind == "scalar":
        return tensor.item()
    if feature.kind != "image":
        return _LOANS.lend(features.to_array(tensor))
    return features.to_image(tensor, feature).convert(features.image_mode(feature))


def _output(value: Any, feature: Feature) -> Any:
    if feature.kind in ("scalar", "dictionary"):
        return value
    return torch.atleast_1d(features.to_tensor(value, feature)).clone()
