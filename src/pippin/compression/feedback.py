"""Rounding with error feedback, as in GPTQ (Frantar et al., 2022).

Columns are rounded one by one, and those still to come absorb the error so far, as far as their
inputs are correlated. That minimises the error of the layer's output rather than of its weights.
"""

from collections.abc import Sequence

import torch

from pippin.compression.formats import Rounder
from pippin.compression.recording import Sample, means, second_moments, typical

_BATCH = 64
# The moments of wider inputs would take several gigabytes to factor.
_WIDEST = 16384
_LEAST_SHRINKAGE, _MOST_SHRINKAGE = 0.15, 0.9
_TRUST_IN_MEAN = 0.7


class Feedback:
    def __init__(self, moments: torch.Tensor) -> None:
        """`moments` are the second moments of the layer's inputs, and positive definite."""
        # The columns with the largest inputs go first, while most others can still make up.
        backwards = moments.diagonal().argsort(stable=True)
        self._order = backwards.flip(0)
        factor = torch.linalg.cholesky(moments[backwards[:, None], backwards]).flip(0, 1)
        pivots = factor.diagonal().clone()
        self._carry = factor.div_(pivots).T.contiguous()
        self.importance = torch.empty_like(pivots).index_copy_(0, self._order, pivots**2)
        """What an error in each column still costs after the later ones have made up for it."""

    def round(self, matrix: torch.Tensor, nearest: Rounder) -> torch.Tensor:
        columns = matrix.T[self._order].contiguous()
        errors = torch.empty_like(columns)
        order = self._order.tolist()
        for start in range(0, len(order), _BATCH):
            batch = slice(start, start + _BATCH)
            wanted = torch.addmm(columns[batch], self._carry[batch, :start], errors[:start])
            for step, values in enumerate(wanted, start):
                values.addmv_(errors[start:step].T, self._carry[step, start:step])
                rounded = nearest(values, order[step])
                torch.sub(columns[step], rounded, out=errors[step])
                columns[step] = rounded
        return columns[self._order.argsort()].T.contiguous()


def feedback_for(samples: Sequence[Sample], columns: int, looked_up: bool) -> Feedback | None:
    """Feedback for inputs like these, trusting their correlations as far as their count allows."""
    if not samples or columns > _WIDEST:
        return None
    moments = second_moments(samples, columns)
    powers = moments.diagonal().clone()
    if not 0 < powers.mean() < torch.inf:
        return None
    count = sum(sample.count for sample in samples)
    shrinkage = min(max(columns / (columns + 4 * count), _LEAST_SHRINKAGE), _MOST_SHRINKAGE)
    # A floor keeps channels that were quiet in calibration. A lookup needs all of them alike.
    floor = typical(powers) * (1 if looked_up else 0.1) + 1e-4 * powers.mean()
    # The mean is well known, so it escapes most of the shrinkage. Inside a language model, trusting
    # all of it was measured to do harm; at the head, which is the one looked up, to help.
    mean, trust = means(samples), 1 if looked_up else _TRUST_IN_MEAN
    moments.addr_(mean, mean, beta=1 - shrinkage, alpha=shrinkage * trust)
    moments.diagonal().copy_(powers + floor)
    return Feedback(moments.div_(floor))
