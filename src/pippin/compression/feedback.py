"""Rounding with error feedback, as in GPTQ (Frantar et al., 2022).

Columns are rounded one by one, and those still to come absorb the error so far, as far as their
inputs are correlated. That minimises the error of the layer's output rather than of its weights.
"""

import torch

from pippin.compression.formats import Rounder
from pippin.compression.recording import Moments, typical
from pippin.compression.weights import Weight

_BATCH = 64
_LEAST_SHRINKAGE, _MOST_SHRINKAGE = 0.25, 0.9
_TRUST_IN_MEAN = 0.7
_LEAST_DAMPING = 1e-3


class Feedback:
    def __init__(self, moments: torch.Tensor) -> None:
        """`moments` are the second moments of the layer's inputs."""
        # The columns with the largest inputs go first, while most others can still make up.
        backwards = moments.diagonal().argsort(stable=True)
        self._order = backwards.flip(0)
        ordered = moments.index_select(0, backwards).index_select(1, backwards)
        factor = _cholesky(ordered.div_(ordered.diagonal().mean()).nan_to_num_(0, 0, 0))
        pivots = factor.diagonal().flip(0)
        self._carry = factor.T.flip(0, 1).div_(pivots[:, None]).contiguous()
        self.importance = torch.empty_like(pivots).index_copy_(0, self._order, pivots**2)
        """What an error in each column still costs after the later ones have made up for it."""

    @torch.inference_mode()
    def round(self, matrix: torch.Tensor, nearest: Rounder) -> torch.Tensor:
        columns = matrix.T.contiguous()
        errors = torch.empty_like(columns)
        for start in range(0, len(columns), _BATCH):
            batch = slice(start, start + _BATCH)
            order, fresh = self._order[batch], errors[batch].zero_().T
            exact = columns.index_select(0, order)
            wanted = torch.addmm(exact, self._carry[batch, :start], errors[:start])
            steps = zip(order.tolist(), wanted, self._carry[batch, batch], strict=True)
            for (column, values, carry), given, error in zip(steps, exact, fresh.T, strict=True):
                torch.sub(given, nearest(values.addmv_(fresh, carry), column), out=error)
            columns.index_copy_(0, order, exact.sub_(fresh.T))
        return columns.T.contiguous()


def shrunk(moments: Moments, weight: Weight) -> torch.Tensor:
    """Second moments that trust the correlations as far as the count of rows allows."""
    powers = moments.second.diagonal()
    columns = len(powers)
    shrinkage = min(max(columns / (columns + 4 * moments.rows), _LEAST_SHRINKAGE), _MOST_SHRINKAGE)
    # A floor keeps channels that were quiet in calibration. A lookup needs all of them alike.
    floor = typical(powers) * (1 if weight.is_looked_up else 0.1) + 1e-4 * powers.mean()
    # The mean is well known, so it escapes most of the shrinkage. Inside a language model, trusting
    # all of it was measured to do harm; at the head, to help.
    mean, trust = moments.mean, 1 if weight.is_vocabulary else _TRUST_IN_MEAN
    result = moments.second.addr(mean, mean, beta=1 - shrinkage, alpha=shrinkage * trust)
    result.diagonal().copy_(powers + floor)
    return result


def _cholesky(moments: torch.Tensor) -> torch.Tensor:
    """Damped as far as it takes: a change of basis can leave too few of float32's digits."""
    damping = _LEAST_DAMPING
    while (found := torch.linalg.cholesky_ex(moments)).info:
        moments.diagonal().add_(damping)
        damping *= 4
    return found.L
