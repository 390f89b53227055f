"""The bases that a layer could take, and the error of rounding some of its rows in each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from pippin.compression.activations import rounding_noise
from pippin.compression.encoded import finite
from pippin.compression.feedback import Feedback
from pippin.compression.formats import Format
from pippin.compression.recording import Moments, Recorder, powers
from pippin.compression.rotation.bases import PLAIN, Basis, block_for, rotated
from pippin.compression.rotation.changes import Change, scales_of
from pippin.compression.uniform import W8A8
from pippin.compression.weights import Weight

_PIECES_TRIED, _ROWS_PER_PIECE = 4, 32
ROWS_PER_COLUMN = 16
"""How many of a table's rows show how its columns are correlated."""
# A column's rounding error grows by its gain, and one huge weight can make a column long. An input
# must also keep its room in float16.
_LEAST_GAIN, _MOST_GAIN = 1 / 8, 2

Item = TypeVar("Item")
Siblings = list[Weight]


class Trial:
    """Some weights that read one value, and the bases that they could take."""

    def __init__(
        self, weights: Siblings, formats: Mapping[Weight, Format], recorder: Recorder
    ) -> None:
        self.weights = weights
        self._formats = formats
        self._recorder = recorder
        self._block = block_for(weights[0].columns)
        self._quantizes_inputs = isinstance(formats[weights[0]], W8A8) and recorder.samples(
            weights[0]
        )

    def plain(self) -> Basis:
        return PLAIN

    def rotated(self) -> Basis:
        return Basis(self._block)

    def balanced(self) -> Basis:
        """Rotated, with columns of one length. For w8a8, inputs and weights meet half way."""
        columns = torch.stack([powers(each.matrices()) for each in self.weights])
        gain = (columns / columns.sum(1, keepdim=True)).sum(0).sqrt()
        if self._quantizes_inputs:
            gain = (gain / powers(self._recorder.rows(self.weights[0])).sqrt()).sqrt()
        gain = (gain / gain.nanmedian()).nan_to_num(1).clamp(_LEAST_GAIN, _MOST_GAIN)
        return Basis(self._block, 1 / gain.half().float())

    def whitened(self) -> Basis:
        """With uncorrelated columns, which spend no bits on what many rows have in common."""
        columns = self.weights[0].columns
        stride = max(1, sum(each.rows for each in self.weights) // (ROWS_PER_COLUMN * columns))
        pieces = (finite(each, rows[::stride]) for each in self.weights for rows in each.matrices())
        spreads, axes = torch.linalg.eigh(sum((x.T @ x for x in pieces), torch.zeros(())))
        lengths = (spreads / spreads.median()).nan_to_num(1).clamp(1e-2, 1e4).sqrt()
        return Basis(
            matrix=rotated((axes * lengths) @ axes.T, self._block).T.half().float().contiguous()
        )

    def errors(self, bases: Iterable[Basis]) -> list[list[float]]:
        """In each basis, each weight's squared error as a share of its output."""
        first = self.weights[0]
        if not (moments := self._recorder.moments(first)):
            return [[0.0] * len(self.weights) for _ in bases]
        samples = [_sample(each, self._formats[each]) for each in self.weights]
        signals = [(rows @ moments.second * rows).sum() for rows in samples]
        noises = torch.stack([self._noises(basis, moments, samples) for basis in bases])
        # A basis that float32 cannot follow must not win.
        return (noises / torch.stack(signals)).where(noises >= 0, math.inf).tolist()

    def _noises(self, basis: Basis, moments: Moments, samples: list[torch.Tensor]) -> torch.Tensor:
        first = self.weights[0]
        second = basis.second_moments(moments, first)
        feedback, noises, of_inputs = Feedback(second), [], 0.0
        if self._quantizes_inputs:
            of_inputs = rounding_noise(map(basis.inputs, self._recorder.rows(first)))
        for weight, rows in zip(self.weights, map(basis.weights, samples), strict=True):
            format = self._formats[weight]
            grid = format.fit(weight, rows, feedback.importance)
            wrong = feedback.round(rows, format.rounder(grid, weight.columns)) - rows
            noises.append((wrong @ second * wrong).sum() + of_inputs * rows.square().sum())
        return torch.stack(noises)


def error_of_even_rows(change: Change, format: Format) -> float:
    """As a multiple of that of the rows as they are. A short row counts as much as a long one."""
    weight = change.weight
    rows = _sample(replace(weight, constant=change.constant), format)
    scales = scales_of(rows.norm(dim=1))[:, None]
    uneven = (_rounding_error(weight, format, rows) / scales).square().sum()
    even = _rounding_error(weight, format, rows / scales).square().sum()
    return (even / uneven).nan_to_num(1).item()


def _rounding_error(weight: Weight, format: Format, rows: torch.Tensor) -> torch.Tensor:
    grid = format.fit(weight, rows, None)
    return format.decode(format.encode(rows, grid), grid) - rows


def _sample(weight: Weight, format: Format) -> torch.Tensor:
    """Whole groups of rows, from all over the weight."""
    together = format.rows_together
    step = math.ceil(_ROWS_PER_PIECE / together) * together
    wanted = set(spread(range(math.ceil(weight.rows / step)), _PIECES_TRIED))
    pieces = (piece for rows in weight.matrices(step) for piece in rows.split(step))
    return finite(weight, torch.cat([x.clone() for at, x in enumerate(pieces) if at in wanted]))


def spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]
