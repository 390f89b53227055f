"""What compression did, and what it cost."""

import math
from collections import Counter
from dataclasses import dataclass, field

from rich.filesize import decimal

from pippin.compression.loss import Loss
from pippin.compression.tasks import TaskScore

_POOR = (
    "this is noticeably worse than the model was. Use more bits, for all of it or by rules, or give"
    " max_size to have them spent where they matter"
)


@dataclass(frozen=True)
class WeightReport:
    name: str
    shape: tuple[int, ...]
    format: str
    """"none" for a weight that stays as it was. A block size follows a slash."""
    bytes: int
    reason: str = ""
    """Why it stays as it was."""
    is_exact: bool = False
    """Whether its format holds the values that it had."""


@dataclass
class CompressionReport:
    float_bytes: int
    """All constants, before."""
    bytes: int
    """All constants, after."""
    weights: list[WeightReport]
    calibrated_on: str = ""
    rotations: dict[str, int] = field(default_factory=dict)
    """How many weights had each kind of rewrite before they were rounded."""
    quantized_activations: int = 0
    float_activations: int = 0
    """Inputs of w8a8 weights that stay float, for their outliers or for want of a range."""
    source_activations: int = 0
    """Activations that the source itself rounds to eight bits."""
    notes: list[str] = field(default_factory=list)
    """What has become of a quantized source's other activations."""
    loss: Loss | None = None
    """From the float model."""
    task: TaskScore | None = None
    """The same in the task's terms, where there were real inputs to measure it on."""
    measured_on: str = ""
    was_compressed: bool = False
    """Whether the loss is from a package that had lost something already."""
    saved_sqnr: float | None = None
    """How well the saved package matches the weights that we meant, in decibels."""

    @property
    def is_lossless(self) -> bool:
        return all(each.reason or each.is_exact for each in self.weights)

    @property
    def is_poor(self) -> bool:
        """Whether it has lost enough for its users to notice, though it has not collapsed."""
        return any(each.is_poor for each in (self.task, self.loss) if each)

    def lines(self) -> dict[str, str]:
        formats = Counter(weight.format for weight in self.weights if not weight.reason)
        reasons = Counter(weight.reason for weight in self.weights if weight.reason)
        sizes = f"{decimal(self.float_bytes)} of weights to {decimal(self.bytes)}"
        activations = self.quantized_activations + self.float_activations
        stored = f"{sizes} ({_tally(formats)})" if formats else "no weight is fit for it"
        if exact := sum(weight.is_exact for weight in self.weights):
            which = "all" if self.is_lossless else exact
            stored += f"; {which} keep the values that they had"
        rounded = f"activations in 8 bits, as in the source: {self.source_activations}"
        unmeasured = "" if self.is_lossless else "not measured"
        loss = "; ".join(str(each) for each in (self.task, self.loss) if each)
        loss += (
            f", on {self.measured_on}" + ", beyond what it had lost before" * self.was_compressed
        )
        lines = {
            "Compressed": stored,
            "Quantized": "; ".join([*[rounded] * bool(self.source_activations), *self.notes]),
            "Unchanged" if self.was_compressed else "Left dense": _tally(reasons),
            "Rotated": _tally(Counter(self.rotations)),
            "Inputs": activations and f"{self.quantized_activations} of {activations} in 8 bits",
            "Calibrated": self.calibrated_on and f"on {self.calibrated_on}",
            "Loss": loss if self.loss else unmeasured,
            "POOR": self.is_poor and _POOR,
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
