"""Choose each weight's format so that the package fits a size with the least loss.

The harm of each group of like weights is measured by compressing that group alone. Within a group,
and from one format to another, harm is taken to follow the error in each layer's own output.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import torch

from pippin.compression.formats import Format
from pippin.compression.options import DENSE, Compression
from pippin.compression.palette import Palette
from pippin.compression.plan import suited
from pippin.compression.uniform import Uniform
from pippin.compression.weights import Weight
from pippin.package.types import Target
from pippin.progress import Steps

_MOST_GROUPS = 24
_TRIAL_ELEMENTS = 1 << 16

Choice = Format | None
Harm = Callable[[Mapping[Weight, Format]], float]
"""Measures the model with only these weights compressed."""


class Rung(NamedTuple):
    nbytes: int
    cost: float
    format: Choice


def candidates(options: Compression, target: Target, neural_engine: bool) -> list[Format]:
    if options.format == "w8a8":
        return [format for format in [options.resolve("w8a8")] if format]
    block, formats = options.block_size, list[Format]([Uniform(8)])
    if options.format in (None, DENSE, "int4", "int8"):
        formats += [Uniform(4, size, has_offsets=True) for size in (0, block * 4, block * 2, block)]
    if options.format not in ("int4", "int8"):
        formats += [Palette(bits, options.group_size) for bits in (2, 3, 4, 6)]
    return [
        format
        for format in formats
        if format.first_target <= target and (format.suits_neural_engine or not neural_engine)
    ]


def choices(weight: Weight, formats: Sequence[Format]) -> list[Format]:
    return list(dict.fromkeys(filter(None, (suited(format, weight) for format in formats))))


def nbytes(weight: Weight, format: Choice) -> int:
    return format.nbytes(weight) if format else weight.constant.nbytes


def allocate(
    options: Mapping[Weight, Sequence[Format]],
    copies: Mapping[Weight, int],
    room: int,
    importance: Callable[[Weight], torch.Tensor],
    harm: Harm,
    steps: Steps,
) -> dict[Weight, Choice]:
    """A choice among its `options`, or none, for each weight, within `room` bytes in all."""
    errors = {
        weight: _relative_errors(weight, formats, importance(weight))
        for weight, formats in options.items()
    }
    ladders = {}
    groups = _groups(list(options))
    for group in steps.each("Measuring sensitivity", groups, len(groups)):
        probes = {weight: min(options[weight], key=_unlike_int4) for weight in group}
        predicted = sum(errors[weight][format] for weight, format in probes.items())
        sensitivity = max(harm(probes), 1e-12) / (predicted or 1)
        for weight in group:
            ladders[weight] = [
                Rung(nbytes(weight, format) * copies[weight], error * sensitivity, format)
                for format, error in errors[weight].items()
            ]
    return _climb(ladders, room)


def _unlike_int4(format: Format) -> tuple[int, int]:
    """Four bits harm enough to measure, and not so much that the harm stops adding up."""
    return abs(format.bits - 4), getattr(format, "block", 0) or 1 << 30


def _groups(weights: list[Weight]) -> list[list[Weight]]:
    """Weights with one role in repeated layers, cut by depth as far as the trials allow."""
    roles = defaultdict(list)
    for weight in weights:
        roles[re.sub(r"\d+", "", weight.name), weight.constant.shape].append(weight)
    groups = list(roles.values())
    if len(groups) > _MOST_GROUPS:
        groups = [weights]
    while len(groups) < _MOST_GROUPS and len(largest := max(groups, key=len)) > 1:
        groups.remove(largest)
        groups += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return groups


def _relative_errors(
    weight: Weight, formats: Sequence[Format], importance: torch.Tensor
) -> dict[Choice, float]:
    """Going by the first rows, each format's squared error as a share of the layer's output."""
    errors: dict[Choice, float] = {None: 0.0}
    for format in formats:
        rows = next(weight.matrices(format.rows_together, _TRIAL_ELEMENTS))
        grid = format.fit(weight, rows, importance)
        wrong = format.decode(format.encode(rows, grid), grid) - rows
        noise, signal = ((each.square() @ importance).sum() for each in (wrong, rows))
        errors[format] = (noise / signal).nan_to_num().item()
    return errors


def _climb(ladders: Mapping[Weight, list[Rung]], room: int) -> dict[Weight, Choice]:
    """From the smallest of all, keep taking the step that saves the most cost per byte."""
    standing = {weight: min(rungs, key=lambda rung: rung[:2]) for weight, rungs in ladders.items()}
    room -= sum(rung.nbytes for rung in standing.values())
    steps: list[tuple[float, int, Weight, Rung]] = []
    order = count()

    def offer(weight: Weight) -> None:
        here = standing[weight]
        rates = {
            rung: (rung.cost - here.cost) / max(rung.nbytes - here.nbytes, 1)
            for rung in ladders[weight]
            if rung.cost < here.cost and rung.nbytes - here.nbytes <= room
        }
        if rates:
            best = min(rates, key=rates.__getitem__)
            heapq.heappush(steps, (rates[best], next(order), weight, best))

    for weight in ladders:
        offer(weight)
    while steps:
        _, _, weight, rung = heapq.heappop(steps)
        if (growth := rung.nbytes - standing[weight].nbytes) <= room:
            standing[weight], room = rung, room - growth
        offer(weight)
    return {weight: rung.format for weight, rung in standing.items()}
