"""Weighted k-means on a line, for thousands of small problems at once.

Once values are sorted a cluster is a run of them, so running sums make each step of Lloyd's
algorithm cost the number of clusters, not the number of values.
"""

import numpy as np
import torch
from torch.nn.functional import pad

_STEPS = 20
# With many clusters, the best centres are as dense as the cube root of the values' density.
# Outliers call for other starts.
_POWERS = (1 / 3, 0.27, 0.4)
_SEGMENTS_PER_CLUSTER = 8


def cluster_rows(values: torch.Tensor, count: int, importance: torch.Tensor | None) -> torch.Tensor:
    """Ascending centres for each row, which minimise squared errors weighted by column."""
    # NumPy sorts several times as fast as PyTorch.
    if importance is None:
        ordered = torch.from_numpy(np.sort(values.numpy()))
        masses = torch.ones(()).expand_as(ordered)
    else:
        order = torch.from_numpy(np.argsort(values.numpy()))
        ordered, masses = values.gather(1, order), importance[order]
    mass = pad(masses.cumsum(1, dtype=torch.float64), (1, 0))
    moment = pad((masses * ordered).cumsum(1, dtype=torch.float64), (1, 0))

    def settled(centres: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Where Lloyd's steps take them, and how much of the values' energy they explain there."""
        for _ in range(_STEPS):
            cuts = torch.searchsorted(ordered, (centres[:, 1:] + centres[:, :-1]) / 2)
            cuts = pad(pad(cuts, (1, 0)), (0, 1), value=ordered.shape[1])
            within, total = mass.gather(1, cuts).diff(), moment.gather(1, cuts).diff()
            centres = (total / within).float().where(within > 0, centres)
        return centres.sort().values, (total**2 / within).nan_to_num(0, 0, 0).sum(1)

    tries = (settled(_spread(ordered, mass, count, power)) for power in _POWERS)
    centres, explained = map(torch.stack, zip(*tries, strict=True))
    return centres[explained.argmax(0), torch.arange(len(values))]


def _spread(ordered: torch.Tensor, mass: torch.Tensor, count: int, power: float) -> torch.Tensor:
    """Centres whose density is this power of the values' density."""
    # Knots crowd towards both ends, so that each outlier gets a segment.
    turns = torch.linspace(0, torch.pi, count * _SEGMENTS_PER_CLUSTER + 1, dtype=torch.float64)
    knots = ((1 - turns.cos()) / 2 * (ordered.shape[1] - 1)).round().long()
    places = ordered[:, knots].double()
    shares = mass[:, knots + 1].diff() ** power * places.diff() ** (1 - power)
    reached = pad(shares.cumsum(1), (1, 0))
    wanted = reached[:, -1:] * (torch.arange(count) + 0.5) / count
    segment = (torch.searchsorted(reached, wanted) - 1).clamp(min=0)
    along = ((wanted - reached.gather(1, segment)) / shares.gather(1, segment)).nan_to_num()
    # Each starts on a value: one in a gap between outliers would never be used.
    return ordered.gather(1, (knots[segment] + knots.diff()[segment] * along).round().long())
