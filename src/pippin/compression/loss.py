"""How far a compressed model's outputs are from the float model's."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from pippin.verification.agreement import POOR_ERROR, POOR_KL
from pippin.verification.metrics import has_collapsed, kl_divergences

Outputs = Sequence[Mapping[str, torch.Tensor]]
"""By name, for each call."""

COLLAPSED_DB = 3.0


@dataclass(frozen=True)
class LanguageLoss:
    kl: float
    """The mean divergence of the next token's distribution from the float model's, in nats."""
    top1: float
    """How often both models rank the same token first."""
    perplexity: float
    float_perplexity: float
    tokens: int

    @property
    def harm(self) -> float:
        """A measure that roughly adds up over independent errors."""
        return self.kl

    @property
    def collapsed(self) -> bool:
        return has_collapsed(self.kl, self.top1)

    @property
    def is_poor(self) -> bool:
        return self.kl > POOR_KL

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.3g}, top-1 agreement {self.top1:.1%}, perplexity {self.perplexity:.2f}"
            f" (float {self.float_perplexity:.2f}) over {self.tokens:,} tokens"
        )


@dataclass(frozen=True)
class SignalLoss:
    sqnr: float
    """The ratio of signal to noise in the worst output, in decibels."""
    output: str
    values: int

    @property
    def harm(self) -> float:
        return 10 ** (-self.sqnr / 10)

    @property
    def collapsed(self) -> bool:
        return self.sqnr < COLLAPSED_DB

    @property
    def is_poor(self) -> bool:
        return self.harm > POOR_ERROR**2

    def __str__(self) -> str:
        if not self.values:
            return "unknown, as no output had finite values to compare"
        return f"SQNR {self.sqnr:.1f} dB over {self.values:,} values of {self.output!r}"


Loss = LanguageLoss | SignalLoss


def language_loss(
    texts: Sequence[Sequence[int]], expected: Sequence[torch.Tensor], found: Sequence[torch.Tensor]
) -> LanguageLoss:
    """From both models' logits for each text."""
    sums = torch.zeros(4, dtype=torch.float64)
    for text, wanted, got in zip(texts, expected, found, strict=True):
        following = torch.tensor(text[1:])[:, None]
        wanted, got = (logits[:-1].float().log_softmax(-1) for logits in (wanted, got))
        terms = [
            kl_divergences(got, wanted),
            wanted.argmax(-1) == got.argmax(-1),
            -got.gather(1, following),
            -wanted.gather(1, following),
        ]
        sums += torch.tensor([term.sum().item() for term in terms])
    tokens = sum(len(text) - 1 for text in texts)
    means = sums / tokens
    kl, top1, perplexity, float_perplexity = *means[:2].tolist(), *means[2:].exp().tolist()
    return LanguageLoss(kl, top1, perplexity, float_perplexity, tokens)


def signal_loss(expected: Outputs, found: Outputs) -> SignalLoss:
    signal: dict[str, float] = defaultdict(float)
    noise: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for wanted, got in zip(expected, found, strict=True):
        for name, values in wanted.items():
            # A shape that depends on values may change with them.
            if values.shape == got[name].shape:
                finite = values.isfinite()
                values, others = values.float().where(finite, 0), got[name].float().where(finite, 0)
                signal[name] += _energy(values)
                noise[name] += _energy(values - others)
                counts[name] += int(finite.sum())
    losses = (
        SignalLoss(_decibels(signal[name], noise[name]), name, counts[name]) for name in counts
    )
    return min(losses, key=lambda loss: loss.sqnr, default=SignalLoss(math.inf, "", 0))


def _energy(values: torch.Tensor) -> float:
    return torch.linalg.vector_norm(values, dtype=torch.float64).item() ** 2


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and math.isfinite(noise) else -math.inf
