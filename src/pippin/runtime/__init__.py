"""Runs any ML Program package: on PyTorch's kernels anywhere, or on Core ML on a Mac."""

import os
import weakref
from collections.abc import Callable
from typing import Literal, get_args

import torch

from pippin.errors import PippinError, require_choice
from pippin.package import hub, layout
from pippin.package.metadata import ComputeUnits, Loading
from pippin.package.program import Model
from pippin.package.reader import read
from pippin.runtime import mac
from pippin.runtime.calling import Record
from pippin.runtime.debugging import NonFinite
from pippin.runtime.engine import Engine
from pippin.runtime.graph import Observer
from pippin.runtime.model import LoadedModel
from pippin.runtime.plan import Ops, with_plan
from pippin.runtime.portable import PortableEngine
from pippin.runtime.state import State
from pippin.runtime.weights import Store

__all__ = [
    "Backend",
    "LoadedModel",
    "NonFinite",
    "Observer",
    "Record",
    "State",
    "from_model",
    "load",
]

Backend = Literal["auto", "portable", "coreml"]
Emulation = Literal["ane"]


def load(
    path: str | os.PathLike[str],
    backend: Backend = "auto",
    function: str | None = None,
    compute_units: ComputeUnits | None = None,
    device: str | torch.device = "cpu",
    keep_bytes: int = 3 << 30,
    ops: Ops | None = None,
    round_fp16: bool = True,
    emulate: Emulation | None = None,
) -> LoadedModel:
    """Opens a package for prediction. Its weights are mapped, and none of its code is run.

    Args:
        path: A package, or its Hub id: `owner/name`, with `@revision` and `/path` if need be.
        backend: "auto" is what `PIPPIN_BACKEND` says, or else Core ML on a Mac that can run
            the package, and otherwise the portable runtime.
        function: An entry point or function of a multifunction package.
        compute_units: What Core ML may use. By default, what the package asks for.
        device: The PyTorch device of the portable runtime.
        keep_bytes: How much the portable runtime keeps decoded, of the compressed weights that it
            cannot use packed. The rest are decoded at each use.
        ops: For a partitioned package, the function to call for each custom op, by name.
        round_fp16: If false, the portable runtime holds fp16 values in fp32, as a device may.
        emulate: "ane" gives the portable runtime the Neural Engine's reported numerics.
    """
    if emulate and backend == "coreml":
        raise PippinError('Only the portable runtime emulates. Leave out backend="coreml".')
    if backend == "auto" and emulate:
        backend = "portable"
    if backend == "auto":
        backend = mac.chosen_backend()  # type: ignore[assignment]
    require_choice("backend", backend, get_args(Backend))
    # coremltools' `ComputeUnit` members have the same names, in capitals.
    units = getattr(compute_units, "name", compute_units)
    if units is not None:
        require_choice("compute_units", units := str(units).lower(), get_args(ComputeUnits))
    package = read(path := hub.local(path))
    if backend == "auto":
        native = str(device) == "cpu" and round_fp16 and not mac.why_not_coreml(package)
        backend = "coreml" if native else "portable"
    if backend == "portable":
        return from_model(package, function, device, keep_bytes, ops, round_fp16, emulate=emulate)
    if reason := mac.why_not_coreml(package):
        raise PippinError(f'This cannot run on Core ML: {reason}. Use backend="portable".')
    from pippin.runtime.coreml import Compiled, CoreMLEngine  # Importing coremltools takes seconds.

    units = units or Loading.units(package)
    engine = CoreMLEngine(Compiled(layout.locate(path)), package, units)
    model = LoadedModel(*with_plan(package, engine, ops), function)
    # So that a package which Core ML refuses fails here.
    first = model.functions[0]
    engine.native(first if first in package.functions else package.default_function)
    return model


def from_model(
    model: Model,
    function: str | None = None,
    device: str | torch.device = "cpu",
    keep_bytes: int = 1 << 30,
    ops: Ops | None = None,
    round_fp16: bool = True,
    engine_for: Callable[[Model], Engine] | None = None,
    emulate: Emulation | None = None,
) -> LoadedModel:
    """Runs a model that is in memory, on the portable runtime or on what `engine_for` gives.

    Weights that are not mapped from a file are kept up to `keep_bytes`, and past that are asked
    for again at each use.
    """
    if engine_for:
        return LoadedModel(*with_plan(model, engine_for(model), ops), function)
    if emulate is not None:
        require_choice("emulate", emulate, get_args(Emulation))
        if not round_fp16:
            raise PippinError("The Neural Engine rounds to fp16. Leave out round_fp16 or emulate.")
    store = Store(_device(device), keep_bytes, round_fp16, emulate)
    engine = PortableEngine(model, store)
    weakref.finalize(engine, store.forget)
    return LoadedModel(*with_plan(model, engine, ops), function)


def _device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise PippinError(f"PyTorch cannot use device {str(name)!r} here: {reason}") from None
