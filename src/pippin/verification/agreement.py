"""What running a package beside its source has shown."""

from dataclasses import dataclass, field
from enum import Enum

HALF_TOLERANCE = 1e-2
FULL_TOLERANCE = 5e-4
PEAK_ALLOWANCE = 5
"""One element may be this many times further off than the output as a whole."""
POOR_ERROR = 0.4
"""Only a compressed package, or a limit of the user's own, lets an error come near this."""
POOR_KL = 0.4
"""From here on, a language model keeps its top token only about two times in three."""
SMALL_MODEL = 1 << 20
"""Up to this many weights, fp32 costs so little that a package is judged more strictly."""
EMULATED = "with the Neural Engine's reported numerics"
_MOST_LISTED = 3


class Kind(Enum):
    """How natural a sample is, which sets how closely it is judged."""

    GIVEN = "given"
    """From the user, or real data."""
    SIMILAR = "similar"
    """Like the example, with other values or sizes."""
    EXTREME = "extreme"
    """It is there to find overflow and collapse, not drift."""
    LOUD = "loud"
    """Extreme, and already several times the size of the example."""
    MEANINGLESS = "meaningless"
    """An app may send it, and will not use the answer."""

    @property
    def allowance(self) -> float:
        """The multiple of the tolerance that it is held to."""
        return {Kind.GIVEN: 1, Kind.SIMILAR: 3, Kind.MEANINGLESS: 1000}.get(self, 10)

    @property
    def is_natural(self) -> bool:
        return self in (Kind.GIVEN, Kind.SIMILAR)

    @property
    def room(self) -> float:
        """How many times its values must fit into float16."""
        return 1.25 if self in (Kind.LOUD, Kind.MEANINGLESS) else 4


@dataclass(frozen=True)
class Difference:
    """One output of one call. Errors are relative, and infinite where integers or shapes differ."""

    output: str
    error: float
    """The root-mean-square error over the output's scale; for logits, the mean KL divergence."""
    peak_error: float
    """The worst element's error, over its own size plus its scale."""
    detail: str = ""
    call: str = ""
    kind: Kind = Kind.GIVEN
    near_ties: int = 0
    """Elements left out because they follow from a comparison that rounding can flip."""
    sensitive: int = 0
    """Elements left out because PyTorch's own move as far when its layers round."""
    noise: float = 0.0
    """If it excuses the error: how far PyTorch's answer moves as quantizers round otherwise."""
    step: int = 0
    """The call's place in its run."""
    is_emulated: bool = False
    overflows_int32: bool = False

    @property
    def allowance(self) -> float:
        """The Neural Engine's numerics are coarser, and our model of them is rough."""
        return self.kind.allowance * (2 if self.is_emulated else 1)

    @property
    def drift(self) -> float:
        return 0 if self.noise else max(self.error, self.peak_error / PEAK_ALLOWANCE)

    @property
    def excess(self) -> float:
        """The least tolerance at which it passes."""
        return self.drift / self.allowance

    def __str__(self) -> str:
        what = self.detail or f"has relative error {self.error:.2g}"
        where = f", on {self.call}" * bool(self.call) + f", {EMULATED}" * self.is_emulated
        return f"{self.output} {what}{where}"


@dataclass
class NativeRun:
    """What Core ML itself did with a package, under one choice of compute units."""

    compute_units: str
    is_recommended: bool
    loads: bool = False
    matches: bool = False
    detail: str = ""
    """The figures, or what went wrong."""
    ops: dict[str, int] = field(default_factory=dict)
    """By processor, in the compute plan of the default function. Empty if none was made."""
    load_seconds: float = 0.0
    call_seconds: dict[str, float] = field(default_factory=dict)
    """The median of each function's calls, added up over the parts."""

    def __str__(self) -> str:
        head = self.compute_units + " (recommended)" * self.is_recommended
        if not self.loads:
            return f"{head}: does not load. {self.detail}"
        facts = ["does not match: " * (not self.matches) + self.detail]
        if self.ops:
            facts.append("ops: " + ", ".join(f"{n} on the {name}" for name, n in self.ops.items()))
        facts.append(f"loads in {self.load_seconds:.2f} s")
        facts += (f"{name} takes {s * 1e3:.1f} ms" for name, s in self.call_seconds.items())
        return f"{head}: {'; '.join(facts)}"


@dataclass
class Agreement:
    """The outcome of running a package beside its source."""

    tolerance: float
    against: str = "PyTorch"
    calls: int = 0
    inputs: list[str] = field(default_factory=list)
    """What was tried, in a few words each."""
    skipped: list[str] = field(default_factory=list)
    """What could not be tried, with the reason."""
    differences: list[Difference] = field(default_factory=list)
    native: list[NativeRun] = field(default_factory=list)
    """Empty unless Core ML itself has run the package."""

    @property
    def worst(self) -> Difference:
        return max(self.differences, key=lambda found: found.excess, default=Difference("", 0, 0))

    @property
    def matches(self) -> bool:
        return self.worst.excess <= self.tolerance

    def __str__(self) -> str:
        text = self.headline()
        if ties := sum(found.near_ties for found in self.differences):
            text += f", apart from {ties} near-ties"
        if any(found.sensitive for found in self.differences):
            text += ", apart from the few values that rounding moves most, in PyTorch too"
        if any(found.noise for found in self.differences):
            text += ", or as far as PyTorch itself moves when near-ties round to other codes"
            if noise := max(found.noise for found in self._given()):
                text += f" ({noise:.1e})"
        skipped = self.skipped[:_MOST_LISTED]
        if more := len(self.skipped) - len(skipped):
            skipped.append(f"{more} more")
        tried = f"tried: {', '.join(self.inputs)}"
        if emulated := [found.error for found in self._given() if found.is_emulated]:
            tried += f"; {EMULATED}, {max(emulated):.1e}"
        text = "; ".join([text, tried, *(f"not tried: {reason}" for reason in skipped)])
        return "\n".join([text, *(f"On Core ML, {run}" for run in self.native)])

    def _given(self) -> list[Difference]:
        return [found for found in self.differences if found.kind is Kind.GIVEN] or self.differences

    def headline(self) -> str:
        error = max((found.error for found in self._given() if not found.is_emulated), default=0)
        return "POOR, though it " * (error > POOR_ERROR) + (
            f"matches {self.against} on {self.calls} call{'s' * (self.calls != 1)},"
            f" relative error {error:.1e} (limit {self.tolerance:g})"
        )


@dataclass
class LanguageAgreement(Agreement):
    """Its tolerance is on the mean KL divergence of each text."""

    tokens: int = 0
    """How many tokens' logits were compared."""
    mean_kl: float = 0.0
    same_choice: float = 0.0
    """The share of tokens for which both find the same next token likeliest."""
    worst_error: float = 0.0
    """The greatest relative error in a token's logits."""

    perplexity: float | None = None
    """The package's, over all of the user's own texts. Only `verify` measures it."""
    source_perplexity: float | None = None
    sample_tokens: int = 0

    def headline(self) -> str:
        return "POOR, with " * (self.mean_kl > POOR_KL) + (
            f"mean KL {self.mean_kl:.1e} (limit {self.tolerance:g}) and the same top token for"
            f" {self.same_choice:.0%} of {self.tokens} tokens, against PyTorch in float32"
        )

    def __str__(self) -> str:
        if self.perplexity is None:
            return super().__str__()
        return (
            f"{super().__str__()}\nPerplexity on the {self.sample_tokens:,} tokens of the samples:"
            f" {self.perplexity:.2f}, and {self.source_perplexity:.2f} in {self.against}"
        )
