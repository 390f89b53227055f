"""Chooses the next token from logits."""

from dataclasses import dataclass

import numpy as np

from pippin.errors import PippinError


@dataclass
class Sampler:
    """Applies its settings in transformers' order: temperature, top-k, top-p."""

    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)

    def choose(self, logits: np.ndarray) -> int:
        scores = logits.astype(np.float64)
        if not np.isfinite(scores.max()):
            raise PippinError(
                "The model's logits are not finite: this text overflows float16. Convert again"
                ' with precision="float32".'
            )
        if self.temperature == 0:
            return int(scores.argmax())

        candidates = np.arange(len(scores))
        if self.top_k and self.top_k < len(scores):
            candidates = np.argpartition(-scores, self.top_k)[: self.top_k]
        weights = np.exp((scores[candidates] - scores.max()) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights)
            kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * weights.sum()) + 1]
            candidates, weights = candidates[kept], weights[kept]
        return int(self._random.choice(candidates, p=weights / weights.sum()))
