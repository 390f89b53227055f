"""Rounding with error feedback, as in GPTQ (Frantar et al., 2022).

Columns are rounded one by one, and those still to come absorb the error so far, as far as their
inputs are correlated. That minimises the error of the layer's output rather than of its weights.
"""

import torch

from pippin.compression.formats import Rounder

_BATCH = 64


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
