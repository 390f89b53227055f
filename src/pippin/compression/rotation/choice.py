"""Chooses each weight's change by trial: some rows of a few layers of each kind are rounded.

A change must win by more than the ops and the bytes that it adds are taken to cost.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from pippin.compression.formats import Format
from pippin.compression.palette import Palette
from pippin.compression.recording import Recorder
from pippin.compression.rotation.bases import Basis, block_for
from pippin.compression.rotation.changes import Change
from pippin.compression.rotation.spaces import Layers, Space
from pippin.compression.rotation.trial import (
    ROWS_PER_COLUMN,
    Item,
    Siblings,
    Trial,
    error_of_even_rows,
    spread,
)
from pippin.compression.uniform import W8A8
from pippin.compression.weights import Weight
from pippin.progress import Steps

_LAYERS_TRIED = 3
# The share of a layer's error that one more op has to save.
_OP_COST = 0.025

_Way = Callable[[Trial], Basis]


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
    """Unless `adds_ops`, only tables, heads and the ends of a space get new ops."""
    space_of = {weight: space for space in layers.spaces() for weight in space.readers}
    spaces = dict.fromkeys(space_of.values())
    kinds = {space: frozenset(each.role for each in space.readers) for space in spaces}

    def role(weight: Weight) -> Hashable:
        return weight.role, formats[weight], weight in space_of and kinds[space_of[weight]]

    total = sum(weight.constant.size for weight in layers.weights)
    roles = _grouped(layers.siblings(), lambda group: tuple(map(role, group)))
    ways: dict[Weight, _Way] = {}
    savings = defaultdict[Hashable, float](float)
    for alike in steps.each("Trying rotations", roles, len(roles)):
        trials = [Trial(group, formats, recorder) for group in spread(alike, _LAYERS_TRIED)]
        offered = _ways(alike[0], formats, adds_ops)
        *costs, folded = _costs(trials, space_of, offered, total)
        for weight in (weight for group in alike for weight in group):
            ways[weight] = offered[costs.index(min(costs))]
            if space := space_of.get(weight):
                savings[kinds[space]] += min(costs) - folded

    chosen = [space for space, kind in kinds.items() if savings[kind] > 0]
    changes = {
        weight: Change(weight, basis, is_folded=True)
        for space in chosen
        for weight, basis in space.readers.items()
    }
    for group in (group for alike in roles for group in alike):
        if rest := [weight for weight in group if weight not in changes]:
            basis = ways[rest[0]](Trial(rest, formats, recorder))
            changes |= {weight: Change(weight, basis) for weight in rest}
    for space in chosen:
        changes |= {each: replace(changes[each], row_block=space.block) for each in space.writers}
    for like in _grouped(changes, role) if adds_ops else ():
        tried = [changes[each] for each in spread(like, _LAYERS_TRIED)]
        if _gains_from_even_rows(tried, formats[like[0]]):
            changes |= {each: replace(changes[each], evens_rows=True) for each in like}
    return [each for each in changes.values() if each != Change(each.weight)], chosen


def _ways(group: Siblings, formats: Mapping[Weight, Format], adds_ops: bool) -> list[_Way]:
    first, is_table = group[0], all(weight.is_vocabulary for weight in group)
    ways: list[_Way] = [Trial.plain]
    if (adds_ops or is_table) and gains_from_rotation(formats[first]) and block_for(first.columns):
        ways += [Trial.rotated, Trial.balanced]
        # A square matrix has no chance to earn its bytes beside a short table.
        if is_table and sum(each.rows for each in group) >= 2 * ROWS_PER_COLUMN * first.columns:
            ways.append(Trial.whitened)
    return ways


def _costs(
    trials: Sequence[Trial], space_of: Mapping[Weight, Space], ways: list[_Way], total: int
) -> list[float]:
    """Of each way, and last of rotating their space, as a multiple of the plain error."""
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
    return [*costs.tolist(), math.inf][: len(ways) + 1]


def _price(basis: Basis, size: int, total: int, share: float = 1.0) -> float:
    """For `size` weights of a model of `total`. Only a `share` of layers get the ops."""
    ops, bits = 0, 0.0
    if basis.matrix is not None:
        ops, bits = 1, 16 * basis.matrix.numel() / size
    elif basis.block:
        ops, bits = 3, 2 * 16 * basis.block**2 / total
    if basis.scale is not None:
        ops, bits = ops + 1, bits + 16 * len(basis.scale) / size
    return _worth(ops * share, bits)


def _gains_from_even_rows(changes: Sequence[Change], format: Format) -> bool:
    """Rows that share a palette would do better to share a length too."""
    weight = changes[0].weight
    if not (isinstance(format, Palette) and gains_from_rotation(format)) or weight.is_looked_up:
        return False
    error = statistics.mean(error_of_even_rows(each, format) for each in changes)
    return error * _worth(ops=1, bits=16 / weight.columns) < 1


def _worth(ops: float, bits: float) -> float:
    """One more bit for each weight would quarter the error."""
    return (1 + _OP_COST * ops) * 4 ** min(bits, 16)


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
