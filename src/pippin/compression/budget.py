"""Choose each weight's format so that the package fits a size with the least loss.

The harm of each group of like weights is measured by compressing that group alone. Within a group,
and from one format to another, harm is taken to follow the error in each layer's own output.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import torch
from rich.filesize import decimal

from pippin.compression.assembly import Substitution, package_bytes
from pippin.compression.encoded import Encoded
from pippin.compression.encoder import Encoder, Formats
from pippin.compression.formats import Format
from pippin.compression.options import DENSE, Compression, byte_count
from pippin.compression.palette import Palette
from pippin.compression.plan import Plan, is_for_neural_engine, suited
from pippin.compression.uniform import W8A8, Uniform
from pippin.compression.weights import Weight
from pippin.errors import PippinError
from pippin.package.constant import Constant
from pippin.package.program import Model
from pippin.progress import Steps

_LEAST_HARM, _MOST_HARM = 1e-9, 1e3
_MOST_GROUPS = 24
_AMPLE_BITS = 8.5
_MOST_RETREATS = 200
_TRIAL_ELEMENTS = 1 << 16

Choice = Format | None


class Rung(NamedTuple):
    nbytes: int
    cost: float
    format: Choice


def fit_within(
    options: Compression,
    plan: Plan,
    exact: Mapping[Constant, Encoded],
    encoder: Encoder,
    steps: Steps,
) -> None:
    """Gives the plan's free weights the formats that fill `max_size`."""
    models, limit = encoder.models, byte_count(options.max_size)
    candidates = _candidates(options, models)
    choices = {weight: _choices(weight, candidates) for weight in plan.free}
    least = {weight: found[0] for weight, found in choices.items() if found}

    def size_with(chosen: Formats) -> int:
        formats = {**plan.formats, **chosen}
        weights = {**encoder.rounded(formats), **exact}
        trial = Substitution(weights, encoder.activation_grids(formats))
        return package_bytes(trial.packaged(models))

    if (smallest := size_with(least)) > limit:
        raise PippinError(
            f"This model cannot be made smaller than {decimal(smallest)} with these formats, and"
            f" max_size is {decimal(limit)}. Allow more."
        )

    # Each part of a split model has its own copy of a tied weight.
    copies = Counter(constant for model in models for constant in model.constants())
    ladders = {}
    groups = _groups(list(least))
    for group in steps.each("Measuring sensitivity", groups, len(groups)):
        for weight, costs in _costs({each: choices[each] for each in group}, encoder).items():
            ladders[weight] = [
                Rung(_nbytes(weight, format) * copies[weight.constant], cost, format)
                for format, cost in costs.items()
            ]
    # Formats also differ in the room that their ops take, which the rungs leave out.
    room, chosen = limit - smallest, least
    while room > 0:
        climbed = _climb(ladders, room)
        if (excess := size_with(climbed) - limit) <= 0:
            chosen = climbed
            break
        room -= max(excess, (limit - smallest) // _MOST_RETREATS)
    plan.formats |= chosen
    plan.dense |= {weight: "fits as it is" for weight in plan.free if weight not in chosen}


def likely_formats(options: Compression, plan: Plan, models: Sequence[Model]) -> Formats:
    """Before they are chosen: a format for each free weight like the one that it will get."""
    if not plan.free:
        return {}
    bits = 8 * byte_count(options.max_size) / sum(weight.constant.size for weight in plan.free)
    if bits > _AMPLE_BITS and options.format != "w8a8":
        return {}
    candidates = _candidates(options, models)
    # Between four bits and eight there are only palettes.
    likely = min(candidates, key=lambda each: (abs(each.bits - 4), not isinstance(each, Palette)))
    return {weight: format for weight in plan.free if (format := suited(likely, weight))}


def _candidates(options: Compression, models: Sequence[Model]) -> list[Format]:
    if options.format == "w8a8":
        return [W8A8()]
    formats: list[Format] = [Uniform(8)]
    if options.format in (None, DENSE, "int4", "int8"):
        formats += [Uniform(4, options.block_size * times, True) for times in (0, 4, 2, 1)]
    if options.format not in ("int4", "int8"):
        formats += [Palette(bits, options.group_size) for bits in (2, 3, 4, 6)]
    return [
        format
        for format in formats
        if format.first_target <= models[0].target
        and (format.suits_neural_engine or not is_for_neural_engine(models))
    ]


def _choices(weight: Weight, formats: Sequence[Format]) -> list[Format]:
    """Smallest first."""
    fitting = dict.fromkeys(filter(None, (suited(format, weight) for format in formats)))
    return sorted(fitting, key=lambda format: format.nbytes(weight))


def _nbytes(weight: Weight, format: Choice) -> int:
    return format.nbytes(weight) if format else weight.constant.nbytes


def _costs(
    group: Mapping[Weight, Sequence[Format]], encoder: Encoder
) -> dict[Weight, dict[Choice, float]]:
    """The harm that each choice is expected to do, from one trial of the whole group."""
    errors = {
        weight: _relative_errors(weight, formats, encoder.importance(weight))
        for weight, formats in group.items()
    }
    probes = {weight: min(formats, key=_unlike_int4) for weight, formats in group.items()}
    workload, trial = encoder.workload, Substitution(encoder.encoded(probes))
    harm = workload.loss(workload.outputs(trial.meant(encoder.models), brief=True)).harm
    predicted = sum(errors[weight][format] for weight, format in probes.items())
    sensitivity = max(_LEAST_HARM, min(_MOST_HARM, harm)) / (predicted or 1)
    return {
        weight: {format: error * sensitivity for format, error in found.items()}
        for weight, found in errors.items()
    }


def _unlike_int4(format: Format) -> tuple[int, int]:
    """Four bits harm enough to measure, and not so much that the harm stops adding up."""
    return abs(format.bits - 4), getattr(format, "block", 0) or 1 << 30


def _groups(weights: list[Weight]) -> list[list[Weight]]:
    """Weights with one role in repeated layers, cut by depth as far as the trials allow."""
    roles = defaultdict(list)
    for weight in weights:
        roles[weight.role].append(weight)
    groups = list(roles.values())
    if len(groups) > _MOST_GROUPS:
        groups = [weights]
    while 0 < len(groups) < _MOST_GROUPS and len(largest := max(groups, key=len)) > 1:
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


def _climb(ladders: Mapping[Weight, list[Rung]], room: int) -> dict[Weight, Format]:
    """From the smallest of all, spend `room` on the steps that save the most cost per byte."""
    standing = {weight: min(rungs, key=lambda rung: rung[:2]) for weight, rungs in ladders.items()}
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
    return {weight: rung.format for weight, rung in standing.items() if rung.format}
