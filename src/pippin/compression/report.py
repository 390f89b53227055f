"""What compression did, and what it cost."""

import math
from collections import Counter
from dataclasses import dataclass

from rich.filesize import decimal

from pippin.compression.loss import Loss


@dataclass(frozen=True)
class WeightReport:
    name: str
    shape: tuple[int, ...]
    format: str
    """"none" for a weight that stays as it was. A block size follows a slash."""
    bytes: int
    reason: str = ""
    """Why it stays as it was."""


@dataclass
class CompressionReport:
    float_bytes: int
    """All constants, before."""
    bytes: int
    """All constants, after."""
    weights: list[WeightReport]
    calibrated_on: str = ""
    quantized_activations: int = 0
    float_activations: int = 0
    """Inputs of w8a8 weights that stay float, for their outliers or for want of a range."""
    loss: Loss | None = None
    """From the float model."""
    measured_on: str = ""
    saved_sqnr: float | None = None
    """How well the saved package matches the weights that we meant, in decibels."""

    def lines(self) -> dict[str, str]:
        formats = Counter(weight.format for weight in self.weights if not weight.reason)
        reasons = Counter(weight.reason for weight in self.weights if weight.reason)
        sizes = f"{decimal(self.float_bytes)} of weights to {decimal(self.bytes)}"
        activations = self.quantized_activations + self.float_activations
        lines = {
            "Compressed": f"{sizes} ({_tally(formats)})" if formats else "no weight is fit for it",
            "Left dense": _tally(reasons),
            "Inputs": activations and f"{self.quantized_activations} of {activations} in 8 bits",
            "Calibrated": self.calibrated_on and f"on {self.calibrated_on}",
            "Loss": f"{self.loss}, on {self.measured_on}" if self.loss else "not measured",
            "Read back": self._fidelity(),
        }
        return {label: text for label, text in lines.items() if text}

    def _fidelity(self) -> str:
        if self.saved_sqnr is None:
            return ""
        closely = "exactly" if math.isinf(self.saved_sqnr) else f"to {self.saved_sqnr:.0f} dB"
        return f"computes what its compressed weights should, {closely}"

    def __str__(self) -> str:
        return "\n".join(f"{label}: {text}" for label, text in self.lines().items())


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in counts.most_common())
