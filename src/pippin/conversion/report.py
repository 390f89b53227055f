"""What `convert` returns."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from pippin.checker import Finding
from pippin.compression import CompressionReport
from pippin.conversion.job import Verification
from pippin.package.language_model import LanguageModel
from pippin.package.metadata import ComputeUnits, Loading
from pippin.package.program import Model
from pippin.partition import Split

_SWIFT_UNITS = {
    "all": ".all",
    "cpu_only": ".cpuOnly",
    "cpu_and_gpu": ".cpuAndGPU",
    "cpu_and_ne": ".cpuAndNeuralEngine",
}
_MOST_LISTED = 8
_USAGE = "pippin.load({path!r})"
_LANGUAGE_USAGE = "pippin.load_lm({path!r}).generate('Hello')"


@dataclass
class Report:
    path: Path
    size_bytes: int
    target: str
    compute_units: ComputeUnits
    """What an app should load the package with."""
    functions: list[str]
    ops: int
    """Not counting constants."""
    seconds: float
    usage: str
    verification: Verification | None = None
    compression: CompressionReport | None = None
    split: Split | None = None
    """How the model is shared with the CPU, if it is."""
    kept_in_float32: list[str] = field(default_factory=list)
    """The calls that `precision="auto"` found unsafe in float16."""
    findings: list[Finding] = field(default_factory=list)

    @staticmethod
    def of(models: list[Model], path: Path, size: int, started: float, **results: Any) -> "Report":
        """`started` is by `time.perf_counter`."""
        functions = [function for part in models for function in part.functions.values()]
        usage = _LANGUAGE_USAGE if LanguageModel.read(models[0]) else _USAGE
        return Report(
            path=path,
            size_bytes=size,
            target=str(models[0].target),
            compute_units=(Loading.read(models[0]) or Loading()).compute_units,
            functions=list(models[0].functions),
            ops=sum(1 for function in functions for _ in function.block.walk()),
            seconds=time.perf_counter() - started,
            usage=usage.format(path=str(path)),
            **results,
        )

    def __str__(self) -> str:
        kept = self.kept_in_float32
        if len(kept) > _MOST_LISTED:
            kept = [*kept[:_MOST_LISTED], f"and {len(kept) - _MOST_LISTED} more"]
        rules = dict.fromkeys(finding.rule for finding in self.findings)
        verified = str(self.verification or "no")
        if self.compression:
            verified = f"before compression, {verified}" if self.verification else ""
        lines = {
            "Verified": verified,
            **(self.compression.lines() if self.compression else {}),
            "Split": str(self.split or ""),
            "Functions": ", ".join(self.functions) if len(self.functions) > 1 else "",
            "In float32": "; ".join(kept),
            "Warnings": f"{', '.join(rules)} (see `pippin check`)" if rules else "",
            "In Python": self.usage,
            "In Swift": f"load with computeUnits = {_SWIFT_UNITS[self.compute_units]}",
        }
        facts = f"{decimal(self.size_bytes)}, {self.ops} ops, {self.target} or later"
        head = f"Wrote {self.path} in {self.seconds:.1f} s: {facts}."
        return "\n".join(
            [head, *(f"  {label + ':':12}{text}" for label, text in lines.items() if text)]
        )


def folder_size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
