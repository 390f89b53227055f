"""What `convert` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from rich.filesize import decimal

from pippin.checker import Finding
from pippin.conversion.job import Verification
from pippin.package.metadata import ComputeUnits

_SWIFT_UNITS = {
    "all": ".all",
    "cpu_only": ".cpuOnly",
    "cpu_and_gpu": ".cpuAndGPU",
    "cpu_and_ne": ".cpuAndNeuralEngine",
}
_MOST_LISTED = 8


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
    kept_in_float32: list[str] = field(default_factory=list)
    """The calls that `precision="auto"` found unsafe in float16."""
    findings: list[Finding] = field(default_factory=list)

    def __str__(self) -> str:
        kept = self.kept_in_float32
        if len(kept) > _MOST_LISTED:
            kept = [*kept[:_MOST_LISTED], f"and {len(kept) - _MOST_LISTED} more"]
        rules = dict.fromkeys(finding.rule for finding in self.findings)
        lines = {
            "Verified": str(self.verification or "no"),
            "Functions": ", ".join(self.functions) if len(self.functions) > 1 else "",
            "In float32": "; ".join(kept),
            "Warnings": f"{', '.join(rules)} (see `pippin check`)" if rules else "",
            "In Python": self.usage,
            "In Swift": f"load with configuration.computeUnits = {_SWIFT_UNITS[self.compute_units]}",
        }
        size = decimal(self.size_bytes)
        head = f"Wrote {self.path} in {self.seconds:.1f} s: {size}, {self.ops} ops, {self.target} or later."
        return "\n".join(
            [head, *(f"  {label + ':':12}{text}" for label, text in lines.items() if text)]
        )
