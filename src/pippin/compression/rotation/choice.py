"""Chooses each weight's change by trial: some rows of a few layers of each kind are rounded.

A change must win by more than the ops and the bytes that it adds are taken to cost.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from pippin.compression.activations import rounding_noise
from pippin.compression.encoded import finite
from pippin.compression.feedback import Feedback
from pippin.compression.formats import Format
from pippin.compression.palette import Palette
from pippin.compression.recording import Moments, Recorder, powers
from pippin.compression.rotation.bases import PLAIN, Basis, block_for, rotated
from pippin.compression.rotation.changes import Change, scales_of
from pippin.compression.rotation.spaces import Layers, Space
from pippin.compression.uniform import W8A8
from pippin.compression.weights import Weight
from pippin.progress import Steps

_LAYERS_TRIED = 3
_PIECES_TRIED, _ROWS_PER_PIECE = 4, 32
_ROWS_PER_COLUMN = 16
# The share of a layer's error that one more op has to save.
_OP_COST = 0.025
_MOST_GAIN, _WIDEST_GAINS = 2, 8

Item = TypeVar("Item")
Siblings = list[Weight]
_Way = Callable[["_Trial"], Basis]


def gains_from_rotation(format: Format) -> bool:
    """Eight-bit weights alone lose too little to be worth it."""
    return format.bits < 8 or isinstance(format, W8A8)


def choose(
    layers: Layers,
    formats: Mapping[Weight, Format],
    recorder: Recorder,
    adds_ops: bool,
    steps: Steps,
) -> tuple[list[Change], list[Space]]:
    """Unless `adds_ops`, only tables and the ends of a space get new ops."""
    space_of = {weight: space for space in layers.spaces() for weight in space.readers}
    kinds = {space: frozenset(each.role for each in space.readers) for space in space_of.values()}

    def role(weight: Weight) -> Hashable:
        return weight.role, formats[weight], kinds.get(space_of.get(weight))  # type: ignore[arg-type]

    total = sum(weight.constant.size for weight in layers.weights)
    roles = _grouped(layers.siblings(), lambda group: tuple(map(role, group)))
    ways: dict[Weight, _Way] = {}
    savings = defaultdict[Hashable, float](float)
    for alike in steps.each("Trying rotations", roles, len(roles)):
        trials = [_Trial(group, formats, recorder) for group in _spread(alike, _LAYERS_TRIED)]
        costs = _costs(trials, space_of, _ways(alike[0], formats, adds_ops), total)
        folded = costs.pop(None, math.inf)
        best = min(costs, key=costs.__getitem__)
        for weight in (weight for group in alike for weight in group):
            ways[weight] = best
            if space := space_of.get(weight):
                savings[kinds[space]] += costs[best] - folded

    spaces = [space for space, kind in kinds.items() if savings[kind] > 0]
    changes = {
        weight: Change(weight, basis, is_folded=True)
        for space in spaces
        for weight, basis in space.readers.items()
    }
    for group in (group for alike in roles for group in alike):
        if rest := [weight for weight in group if weight not in changes]:
            basis = ways[rest[0]](_Trial(rest, formats, recorder))
            changes |= {weight: Change(weight, basis) for weight in rest}
    for space in spaces:
        changes |= {each: replace(changes[each], row_block=space.block) for each in space.writers}
    for like in _grouped(changes, role) if adds_ops else ():
        if _gains_from_even_rows([changes[each] for each in _spread(like, _LAYERS_TRIED)], formats):
            changes |= {each: replace(changes[each], evens_rows=True) for each in like}
    return [each for each in changes.values() if each != Change(each.weight)], spaces


class _Trial:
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
        gain = (gain / gain.nanmedian()).nan_to_num(1).clamp(1 / _WIDEST_GAINS, _WIDEST_GAINS)
        # An input must keep its room in float16.
        return Basis(
            self._block, 1 / (gain * min(1, _MOST_GAIN / gain.max().item())).half().float()
        )

    def whitened(self) -> Basis:
        """With uncorrelated columns, which spend no bits on what many rows have in common."""
        columns = self.weights[0].columns
        stride = max(1, sum(each.rows for each in self.weights) // (_ROWS_PER_COLUMN * columns))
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
        return [
            (self._noises(basis, moments, samples) / torch.stack(signals)).nan_to_num(0, 0).tolist()
            for basis in bases
        ]

    def _noises(self, basis: Basis, moments: Moments, samples: list[torch.Tensor]) -> torch.Tensor:
        first = self.weights[0]
        second = basis.second_moments(moments, first.is_looked_up)
        feedback, noises, of_inputs = Feedback(second), [], 0.0
        if self._quantizes_inputs:
            of_inputs = rounding_noise(map(basis.inputs, self._recorder.rows(first)))
        for weight, rows in zip(self.weights, map(basis.weights, samples), strict=True):
            format = self._formats[weight]
            grid = format.fit(weight, rows, feedback.importance)
            wrong = feedback.round(rows, format.rounder(grid, weight.columns)) - rows
            noises.append((wrong @ second * wrong).sum() + of_inputs * rows.square().sum())
        return torch.stack(noises)


def _ways(group: Siblings, formats: Mapping[Weight, Format], adds_ops: bool) -> list[_Way]:
    is_table = all(weight.is_looked_up for weight in group)
    if not (gains_from_rotation(formats[group[0]]) and block_for(group[0].columns)):
        return [_Trial.plain]
    if is_table:
        return [_Trial.plain, _Trial.rotated, _Trial.balanced, _Trial.whitened]
    return [_Trial.plain, _Trial.rotated, _Trial.balanced] if adds_ops else [_Trial.plain]


def _costs(
    trials: Sequence[_Trial], space_of: Mapping[Weight, Space], ways: list[_Way], total: int
) -> dict[_Way | None, float]:
    """Of each way, and under None of rotating their space, as a multiple of the plain error."""
    errors, prices = [], []
    for trial in trials:
        first, size = trial.weights[0], sum(each.constant.size for each in trial.weights)
        bases = [way(trial) for way in ways]
        prices = [_price(basis, size, total) for basis in bases]
        if space := space_of.get(first):
            bases.append(space.readers[first])
            prices.append(_price(Basis(space.block), size, total, space.crossings))
        errors.append(trial.errors(bases))
    sums = torch.tensor(errors).sum(0)
    costs = (sums / sums[0]).nan_to_num(1).mean(1) * torch.tensor(prices)
    return dict(zip([*ways, None], costs.tolist(), strict=False))


def _price(basis: Basis, size: int, total: int, share: float = 1.0) -> float:
    """For `size` weights of a model of `total`. One more bit each would quarter their error."""
    ops, bits = 0, 0.0
    if basis.matrix is not None:
        ops, bits = 1, 16 * basis.matrix.numel() / size
    elif basis.block:
        ops, bits = 3, 2 * 16 * basis.block**2 / total
    if basis.scale is not None:
        ops, bits = ops + 1, bits + 16 * len(basis.scale) / size
    return (1 + _OP_COST * ops * share) * 4 ** min(bits, 16)


def _gains_from_even_rows(changes: Sequence[Change], formats: Mapping[Weight, Format]) -> bool:
    """Rows that share a table do not share a length. A short row counts as much as a long one."""
    ratios = []
    for change in changes:
        weight, format = change.weight, formats[change.weight]
        if (
            not isinstance(format, Palette)
            or not gains_from_rotation(format)
            or weight.is_looked_up
        ):
            return False
        rows = _sample(replace(weight, constant=change.constant), format)
        scales = scales_of(rows.norm(dim=1))[:, None]
        uneven = (_rounding_error(weight, format, rows) / scales).square().sum()
        even = _rounding_error(weight, format, rows / scales).square().sum()
        ratios.append((even / uneven).nan_to_num(1).item())
    return statistics.mean(ratios) * (1 + _OP_COST) * 4 ** (16 / weight.columns) < 1


def _rounding_error(weight: Weight, format: Format, rows: torch.Tensor) -> torch.Tensor:
    grid = format.fit(weight, rows, None)
    return format.decode(format.encode(rows, grid), grid) - rows


def _sample(weight: Weight, format: Format) -> torch.Tensor:
    """Whole groups of rows, from all over the weight."""
    together = format.rows_together
    step = math.ceil(_ROWS_PER_PIECE / together) * together
    wanted = set(_spread(range(math.ceil(weight.rows / step)), _PIECES_TRIED))
    pieces = (piece for rows in weight.matrices(step) for piece in rows.split(step))
    return finite(weight, torch.cat([x.clone() for at, x in enumerate(pieces) if at in wanted]))


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(most, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
