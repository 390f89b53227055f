"""Record what each weight is multiplied by while the float model runs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pippin.compression.rewriting import Inputs, Inserter, rewritten
from pippin.compression.storage import Scratch, Stored
from pippin.compression.weights import Use, Weight
from pippin.package.program import Model, Operation, Variable
from pippin.runtime.products import project

_ROWS_AT_ONCE = 2048
_BAND = 192
# The moments of wider inputs would take several gigabytes to factor.
_WIDEST = 16384


class Moments(NamedTuple):
    """Of the rows that a layer reads."""

    mean: torch.Tensor
    second: torch.Tensor
    rows: int


class Reading(NamedTuple):
    """How a product reads an activation: as rows as long as those of the weight's matrix."""

    variable: Variable
    channel_axis: int
    window: tuple[tuple[int, int, int, int], ...] = ()
    """For each spatial axis of a convolution: kernel size, stride, dilation and padding."""


@dataclass(eq=False)
class Sample:
    """Some rows of one activation, on disk, and the range of all of it."""

    pieces: list[Stored] = field(default_factory=list)
    count: int = 0
    low: float = 0.0
    high: float = 0.0

    def rows(self) -> Iterator[torch.Tensor]:
        return (piece().float() for piece in self.pieces)


class Recorder:
    """An observer for the runtime, to be used with `models`."""

    def __init__(self, models: Sequence[Model], weights: Iterable[Weight]) -> None:
        self.rows_per_call = _ROWS_AT_ONCE
        self._scratch = Scratch()
        self._random = torch.Generator().manual_seed(0)
        self._readings = {
            use: reading
            for weight in weights
            for use in weight.uses
            if (reading := _reading(weight, use))
        }
        self._samples = {reading: Sample() for reading in self._readings.values()}
        self._read_by = {use.operation: reading for use, reading in self._readings.items()}
        self._taps: dict[Variable, dict[Reading, Sample]] = {}
        self.models = [rewritten(model, self._tap) for model in models]

    @property
    def typical_count(self) -> int:
        counts = sorted(sample.count for sample in self._samples.values() if sample.count)
        return counts[len(counts) // 2] if counts else 0

    def sample(self, use: Use) -> Sample | None:
        reading = self._readings.get(use)
        return self._samples[reading] if reading and self._samples[reading].count else None

    def samples(self, weight: Weight) -> tuple[Sample, ...]:
        found = (self.sample(use) for use in weight.uses if use.axes == weight.axes)
        return tuple(dict.fromkeys(filter(None, found)))

    def rows(self, weight: Weight) -> Iterator[torch.Tensor]:
        return (rows for sample in self.samples(weight) for rows in sample.rows())

    def moments(self, weight: Weight) -> Moments | None:
        """None if they tell nothing, or are too wide to use."""
        if (columns := weight.columns) > _WIDEST:
            return None
        if samples := self.samples(weight):
            return _moments(samples, columns)
        # A lookup needs all columns alike.
        return Moments(torch.zeros(columns), torch.eye(columns), 1) if weight.is_looked_up else None

    def __call__(self, operation: Operation, values: tuple[Any, ...]) -> None:
        if operation.type == "identity":
            for reading, sample in self._taps.get(operation.outputs[0], {}).items():
                self._record(values[0], reading, sample)

    def _tap(self, operation: Operation, inserter: Inserter) -> Inputs:
        """Observers see only results, so a function's input needs an op to show it."""
        if reading := self._read_by.get(operation):
            source = reading.variable
            tap = inserter.insert("identity", source.name, source.tensor, x=source)
            self._taps.setdefault(tap, {})[reading] = self._samples[reading]
        return operation.inputs

    def _record(self, value: torch.Tensor, reading: Reading, sample: Sample) -> None:
        if not value.numel():
            return
        low, high = value.aminmax()
        if not (low.isfinite() and high.isfinite()):
            value = value.nan_to_num(0, 0, 0)
            low, high = value.aminmax()
        sample.low, sample.high = min(sample.low, low.item()), max(sample.high, high.item())
        for axis, (size, stride, dilation, padding) in enumerate(reading.window, 2):
            value = torch.nn.functional.pad(value.movedim(axis, -1), (padding, padding))
            value = value.movedim(-1, axis).unfold(axis, (size - 1) * dilation + 1, stride)
            value = value[..., ::dilation]
        # Now (*places, channels, *kernel), still a view: only the rows chosen are copied.
        value = value.movedim(reading.channel_axis, -1 - len(reading.window))[None]
        places = value.shape[: -1 - len(reading.window)]
        if (count := math.prod(places)) > self.rows_per_call:
            chosen = torch.randperm(count, generator=self._random)[: self.rows_per_call]
            value, count = value[torch.unravel_index(chosen, places)], self.rows_per_call
        rows = value.reshape(count, -1)
        sample.pieces.append(self._scratch.store(rows.bfloat16()))
        sample.count += len(rows)


def _moments(samples: Sequence[Sample], columns: int) -> Moments | None:
    upper, total = torch.zeros(columns, columns), torch.zeros(columns)
    waiting: list[torch.Tensor] = []
    pieces = [piece for sample in samples for piece in sample.pieces]
    for piece in pieces:
        waiting.append(piece())
        if piece is pieces[-1] or sum(map(len, waiting)) >= _ROWS_AT_ONCE:
            channels = torch.cat(waiting).T.contiguous().float()
            total += channels.sum(1)
            # Symmetry saves nearly half of the products.
            for start in range(0, columns, _BAND):
                band = channels[start : start + _BAND]
                upper[start : start + _BAND, start:] += project(band, channels[start:], None)
            waiting = []
    count = sum(sample.count for sample in samples)
    second = upper.triu_().add_(upper.triu(1).T)
    is_sound = 0 < second.trace() < torch.inf
    return Moments(total / count, second.div_(count), count) if is_sound else None


def powers(pieces: Iterable[torch.Tensor]) -> torch.Tensor:
    """The mean square of each column."""
    sums, counts = zip(*((rows.square().sum(0), len(rows)) for rows in pieces), strict=True)
    return torch.stack(sums).sum(0) / sum(counts)


def typical(powers: torch.Tensor) -> torch.Tensor:
    """Of the channels that are ever active."""
    return powers[powers > 0].median()


def activation_parameter(use: Use) -> str:
    return "y" if use.operation.type == "matmul" and use.parameter == "x" else "x"


def _reading(weight: Weight, use: Use) -> Reading | None:
    operation, shape = use.operation, weight.constant.shape
    parameter = activation_parameter(use)
    source = operation.operand(parameter)
    if not isinstance(source, Variable):
        return None
    if operation.type == "linear" or use.parameter.startswith("weight_ih"):
        return Reading(source, -1)
    if operation.type == "matmul" and len(use.axes.columns) == 1:
        flipped = operation.literal(f"transpose_{parameter}", False) != (parameter == "y")
        return Reading(source, -2 if flipped and len(source.tensor.shape) > 1 else -1)
    if operation.type != "conv" or operation.literal("groups", 1) != 1:
        return None
    kernel, ones = shape[2:], [1] * len(shape[2:])
    dilations = operation.literal("dilations", ones)
    # Enough on both sides is as good for statistics as the exact amount on each.
    pads = [size // 2 * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    if operation.literal("pad_type", "valid") in ("valid", "custom"):
        sides = operation.literal("pad", [0] * 2 * len(kernel))
        pads = list(map(max, sides[::2], sides[1::2]))
    strides = operation.literal("strides", ones)
    return Reading(source, 1, tuple(zip(kernel, strides, dilations, pads, strict=True)))
