"""A stand-in for a Mac: coremltools' compiled binding, written from its source in `coremlpython/`.

coremltools' own Python layer runs over it. The arithmetic is the portable runtime's, so nothing
here shows what Apple's runtime computes: for that, run `pytest --backend coreml` on a Mac.
"""

import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from pippin.apple import coremltools
from pippin.package.reader import read
from pippin.runtime import LoadedModel, mac
from pippin.runtime.portable import PortableEngine
from pippin.runtime.weights import Store

plans = import_module("coremltools.models.compute_plan")
devices = import_module("coremltools.models.compute_device")

_DEVICES = {
    "CPU_ONLY": devices.MLCPUComputeDevice,
    "CPU_AND_GPU": devices.MLGPUComputeDevice,
    "CPU_AND_NE": devices.MLNeuralEngineComputeDevice,
    "ALL": devices.MLNeuralEngineComputeDevice,
}


@dataclass
class Mac:
    """What a test may set, and what the binding was asked to do."""

    version: tuple = (15, 0)
    refuses: set = field(default_factory=set)
    """The compute units under which nothing loads."""
    spoils: set = field(default_factory=set)
    """Those under which floats come out wrong."""
    compiled: list = field(default_factory=list)
    loaded: list = field(default_factory=list)
    bound: list = field(default_factory=list)
    """The arrays that Core ML still refers to after it has returned."""

    def go_idle(self):
        """Lets go of the arrays, as Core ML does later on a thread without the GIL."""
        while self.bound:
            # The list and the argument are two references.
            assert sys.getrefcount(self.bound[-1]) > 2, "an array is freed without the GIL"
            self.bound.pop()

    def take(self, value):
        if isinstance(value, float):
            return value
        if not isinstance(value, Image.Image):
            if value.dtype not in ("f4", "f8", "i4") or not value.flags.writeable:
                raise RuntimeError(f"Unsupported array type: {value.dtype}")
            self.bound.append(value)
        elif value.mode not in ("RGB", "RGBA", "L", "F"):
            raise RuntimeError(f"Unsupported image type {value.mode}")
        return value


def _binding(machine):
    class State:
        def __init__(self, model):
            self.inner = model.make_state()
            self.names = {each.name for each in model.interface.states}

        def read_state(self, name):
            return self.inner.read_state(self._known(name))

        def write_state(self, name, value):
            self.inner.write_state(self._known(name), machine.take(value))

        def _known(self, name):
            if name not in self.names:
                raise RuntimeError(f"The state name {name} is not valid")
            return name

    class Plan:
        def __init__(self, package, units):
            def block(function):
                ops = [
                    SimpleNamespace(blocks=[], is_planned=function is default)
                    for _ in function.block.walk()
                ]
                return SimpleNamespace(block=SimpleNamespace(operations=ops))

            default, kind = package.functions[package.default_function], _DEVICES[units]
            functions = {name: block(each) for name, each in package.functions.items()}
            self.model_structure = SimpleNamespace(program=SimpleNamespace(functions=functions))
            device = kind.__new__(kind)
            self._usage = plans.MLComputePlanDeviceUsage(device, [device])

        def get_compute_device_usage_for_mlprogram_operation(self, op):
            return self._usage if op.is_planned else None

    class Proxy:
        def __init__(self, path, units, function, hints, asset):
            if not path.endswith(".mlmodelc"):
                path = self.compileModel(path)
            if function and machine.version < (15, 0):
                raise RuntimeError("The 'functionName' property can only be set on macOS >= 15.0")
            if units in machine.refuses:
                raise RuntimeError("Failed to build the model execution plan, error code: -14")
            machine.loaded.append((units, function))
            package = read(Path(path, "contents.mlpackage"))
            name = function or package.default_function
            # A loaded model knows only its own function, and nothing of Pippin's metadata.
            package.functions, package.default_function = {name: package.functions[name]}, name
            package.user_metadata = {}
            engine = PortableEngine(package, Store(torch.device("cpu"), 1 << 30, True))
            self._model, self._units = LoadedModel(package, engine, name), units

        def newState(self):
            if machine.version < (15, 0):
                raise RuntimeError("Stateful model is only available on macOS >= 15.0")
            return State(self._model)

        def predict(self, data, state):
            if (state.names if state else set()) != {x.name for x in self._model.interface.states}:
                raise RuntimeError("The state is not of this function")
            given = {name: machine.take(value) for name, value in data.items()}
            outputs = self._model.predict(given, state and state.inner)
            for name, value in outputs.items() if self._units in machine.spoils else ():
                if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                    outputs[name] = np.roll(value, 1, -1)
            return outputs

        @staticmethod
        def compileModel(path):
            machine.compiled.append(path)
            compiled = Path(tempfile.mkdtemp(suffix=".mlmodelc"))
            shutil.copytree(path, compiled / "contents.mlpackage", symlinks=True)
            return str(compiled)

        @staticmethod
        def get_compute_plan(path, units):
            if machine.version < (14, 4):
                raise RuntimeError("MLComputePlan is only available on macOS >= 14.4")
            return plans.MLComputePlan(Plan(read(Path(path, "contents.mlpackage")), units))

        @staticmethod
        def maximum_supported_specification_version():
            return 10

    return SimpleNamespace(_MLModelProxy=Proxy, _MLComputePlanProxy=Plan)


def installed(monkeypatch):
    machine, models = Mac(), coremltools.models
    binding = _binding(machine)
    monkeypatch.delenv("PIPPIN_BACKEND")
    monkeypatch.setattr(mac, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", binding)
    monkeypatch.setattr(plans, "_MLComputePlanProxy", binding._MLComputePlanProxy)
    for module in (models._compiled_model, plans):
        monkeypatch.setattr(module, "_MLModelProxy", binding._MLModelProxy)
    for module in (models._compiled_model, models.utils):
        monkeypatch.setattr(module, "_macos_version", lambda: machine.version)
    return machine
