"""Compile specs, under the keys that ExecuTorch's own Core ML backend uses."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from executorch.exir.backend.compile_spec_schema import CompileSpec

from pippin.compression import Compression
from pippin.errors import PippinError, require_choice
from pippin.options import TargetName
from pippin.package.metadata import ComputeUnits
from pippin.package.types import Target, parse_target

Precision = Literal["float16", "float32"]

_TARGETS = {str(target.value): target for target in Target if target >= Target.IOS17}
_ONLY_FOR_COREMLTOOLS = {
    "op_linear_quantizer_config": 'Use pippin.executorch.compile_specs(compress="int8").',
    "pass_pipeline": "Leave it out: Pippin runs none of coremltools' passes.",
}


def compile_specs(
    *,
    target: TargetName = "ios18",
    precision: Precision = "float16",
    compute_units: ComputeUnits = "all",
    compress: str | None = None,
) -> list[CompileSpec]:
    """Like `CoreMLBackend.generate_compile_specs`, whose result the partitioner takes too."""
    values = {
        "compute_units": compute_units,
        "min_deployment_target": str(parse_target(target).value),
        "model_compute_precision": precision,
        "pippin_compress": compress,
    }
    return [CompileSpec(key, value.encode()) for key, value in values.items() if value]


def without_neural_engine(specs: list[CompileSpec]) -> list[CompileSpec]:
    units = Settings.of(specs).compute_units
    allowed = {"all": "cpu_and_gpu", "cpu_and_ne": "cpu_only"}.get(units, units)
    others = [spec for spec in specs if spec.key != "compute_units"]
    return [*others, CompileSpec("compute_units", allowed.encode())]


@dataclass(frozen=True)
class Settings:
    target: Target
    is_half: bool
    compute_units: ComputeUnits
    compression: Compression | None
    listed_shapes: dict[str, tuple[tuple[int, ...], ...]]
    """By the name of the input."""

    @staticmethod
    def of(specs: Iterable[CompileSpec]) -> "Settings":
        given: dict[str, Any] = {spec.key: bytes(spec.value).decode() for spec in specs}
        for key in given.keys() & _ONLY_FOR_COREMLTOOLS:
            raise PippinError(f"Pippin has no compile spec {key}. {_ONLY_FOR_COREMLTOOLS[key]}")
        if given.get("model_type", "model") != "model":
            raise PippinError("Pippin writes packages, not compiled models. Leave model_type out.")
        target = _TARGETS.get(given.get("min_deployment_target") or str(Target.IOS18.value))
        if target is None:
            raise PippinError("Pippin needs a minimum deployment target of iOS 17 or later.")
        precision = given.get("model_compute_precision", "float16")
        require_choice("precision", precision, get_args(Precision))
        units = given.get("compute_units", "all")
        require_choice("compute_units", units, get_args(ComputeUnits))
        compression = Compression.of(given.get("pippin_compress"))
        if compression and target < compression.first_target:
            raise PippinError(f"Core ML has this format only from {compression.first_target}.")
        listed = {
            name: tuple(map(tuple, shapes))
            for _, (shapes, names) in json.loads(given.get("enumerated_shapes", "[]"))
            for name in names
        }
        return Settings(target, precision == "float16", units, compression, listed)
