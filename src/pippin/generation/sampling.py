"""Chooses tokens from scores."""

import numpy as np
import torch
from torch import Tensor

from pippin.errors import PippinError


def narrow(ids: Tensor, scores: Tensor, top_k: int, top_p: float, least: int = 1) -> Tensor:
    """A logits processor for top-k and then top-p. It sorts only what top-k leaves."""
    if not top_k and top_p == 1:
        return scores
    best, tokens = scores.topk(min(max(top_k, least), scores.shape[-1]) if top_k else len(scores.T))
    if top_p < 1:
        shares = best.softmax(-1)
        is_spare = shares.cumsum(-1) - shares >= top_p
        is_spare[:, :least] = False
        best = best.masked_fill(is_spare, -torch.inf)
    return torch.full_like(scores, -torch.inf).scatter(-1, tokens, best)


class Sampler:
    """Takes the best scores, or with `samples` draws by their softmax."""

    def __init__(self, samples: bool = False, seed: int | None = None) -> None:
        self.samples = samples
        self._random = np.random.default_rng(seed) if samples else None

    def choose(self, scores: np.ndarray) -> int:
        if self._random is None:
            return int(scores.argmax())
        weights = np.exp(finite(scores).astype(np.float64) - scores.max())
        return int(self._random.choice(len(weights), p=weights / weights.sum()))

    def choose_several(self, scores: Tensor, count: int) -> Tensor:
        """Distinct places in a vector, the best score first."""
        # The largest of the scores plus Gumbel noise are a sample without replacement.
        noise = torch.from_numpy(self._random.gumbel(size=len(scores))) if self._random else 0
        places = (scores + noise).topk(min(count, len(scores))).indices
        return places[scores[places].argsort(descending=True, stable=True)]


def finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits.max()):
        raise PippinError(
            "The model's logits are not finite: this text overflows float16. Convert again"
            ' with precision="float32".'
        )
    return logits
