"""Finds the grid that a weight already lies on, so that it is stored with the codes that it has.

The grid is read from the values. It is thus found whichever library quantized them, and after
conversion has transposed or split the weight, or scaled its channels.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pippin.compression.encoded import Encoded
from pippin.compression.floats import Sparse
from pippin.compression.formats import TORCH_FLOATS, Format, Grid
from pippin.compression.palette import Palette
from pippin.compression.storage import Scratch
from pippin.compression.uniform import LEAST_SCALE, Uniform
from pippin.compression.weights import Axes, Weight
from pippin.lowering.constants import TorchConstant
from pippin.package.types import DType, Target

# The values may have been rounded to float16.
_TOLERANCE = 2.0**-10
_MOST_STEPS = 255
_SHORTEST_BLOCK = 8
_PALETTE_BITS = (1, 2, 3, 4, 6, 8)
_PROBED_ROWS = 8
# Only integers are multiplied in eight bits, and small groups are slow on the Neural Engine. So a
# palette is chosen where integers would do only if it is this many times smaller.
_SMALL_GROUP, _PALETTE_HANDICAP, _SMALL_GROUPS_HANDICAP = 8, 1.4, 2.2
# Smaller groups or blocks than were asked for may add this much, to lose nothing.
_ALLOWED_GROWTH = 1.15


@dataclass(frozen=True)
class _FullRange(Uniform):
    """Uses the lowest code even without offsets, as other quantizers do."""

    @property
    def _lowest(self) -> int:
        return -self._highest - 1


class Exact(Encoded):
    """Raises `_OffGrid` unless the format holds each of the weight's values."""

    is_exact = True

    def __init__(self, weight: Weight, format: Format, scratch: Scratch) -> None:
        super().__init__(weight, format, scratch)
        dtype = TORCH_FLOATS[weight.constant.dtype]
        if isinstance(format, Uniform):
            grids = (_uniform_grid(each, format, weight) for each in _unrounded(weight).matrices())
        elif isinstance(format, Sparse):
            return
        else:
            grids = (_table(each, format, dtype) for each in self._matrices())
        self._grids = [self._store(grid) for grid in grids]


class _OffGrid(Exception):
    pass


def exact_encodings(weight: Weight, scratch: Scratch) -> Iterator[Exact]:
    """Each way to store the weight without loss, the best first, whatever the target has."""
    views = [weight, *_transposed(weight)]
    found = [(view, format) for view in views for format in (*_uniforms(view), *_palettes(view))]
    return _that_fit(found, weight.constant.nbytes - 1, scratch)


def exactly_as(weight: Weight, format: Format, scratch: Scratch) -> Exact | None:
    """The weight without loss in the format, or in one of its kind that is hardly larger."""
    if type(format) not in (Uniform, Palette):
        return None
    found = _palettes(weight) if isinstance(format, Palette) else _uniforms(weight)
    alike = (
        (weight, each)
        for each in found
        if each.bits == format.bits and each.suits_neural_engine >= format.suits_neural_engine
    )
    fitting = _that_fit(alike, format.nbytes(weight) * _ALLOWED_GROWTH, scratch)
    return next((each for each in fitting if each.format.first_target <= weight.target), None)


def _that_fit(
    candidates: Iterable[tuple[Weight, Format]], most_bytes: float, scratch: Scratch
) -> Iterator[Exact]:
    def cost(candidate: tuple[Weight, Format]) -> float:
        weight, format = candidate
        if not isinstance(format, Palette):
            return format.nbytes(weight)
        is_slow = format.group < _SMALL_GROUP
        return format.nbytes(weight) * (_SMALL_GROUPS_HANDICAP if is_slow else _PALETTE_HANDICAP)

    for weight, format in sorted(candidates, key=cost):
        if format.nbytes(weight) <= most_bytes:
            try:
                yield Exact(weight, format, scratch)
            except _OffGrid:
                continue


def _transposed(weight: Weight) -> list[Weight]:
    """The weight with a row for each input channel, along which its grid may vary instead."""
    rows, (inputs, *kernel) = weight.axes.rows, weight.axes.columns
    axes = Axes((inputs,), (*rows, *kernel))
    uses = [replace(use, axes=axes) for use in weight.uses]
    return [replace(weight, uses=uses)] if len(rows) == 1 else []


def _unrounded(weight: Weight) -> Weight:
    """With the source's own values, if conversion still has them."""
    if isinstance(weight.constant, TorchConstant):
        return replace(weight, constant=weight.constant.astype(DType.FP32))
    return weight


def _first_rows(weight: Weight, count: int) -> Tensor:
    return next(weight.matrices(elements=count * weight.columns))[:count]


def _divisors(size: int) -> list[int]:
    return [each for each in range(1, size + 1) if size % each == 0]


def _uniforms(weight: Weight) -> Iterator[Format]:
    """The integer formats that the first rows fit."""
    rows = _first_rows(_unrounded(weight), _PROBED_ROWS)
    blocks = [each for each in _divisors(weight.inputs)[:-1] if each >= _SHORTEST_BLOCK]
    for block in (0, *blocks):
        try:
            _, low, high = _steps(rows, block, weight)
        except _OffGrid:
            continue
        for bits in (4, 8):
            formats = (_FullRange(bits, block, has_offsets) for has_offsets in (False, True))
            yield from (format for format in formats if _holds(format, low, high))


def _holds(format: Uniform, low: Tensor, high: Tensor) -> bool:
    half = 2 ** (format.bits - 1)
    fits = high - low < 2 * half if format.has_offsets else (low >= -half) & (high < half)
    return bool(fits.all())


def _uniform_grid(matrix: Tensor, format: Uniform, weight: Weight) -> Grid:
    step, low, high = _steps(matrix, format.block, weight)
    if not _holds(format, low, high):
        raise _OffGrid
    if weight.constant.dtype is DType.FP32:
        step = _to_the_last_bit(step, matrix.reshape(*step.shape, -1))
    grid = {"scale": step.clamp(min=LEAST_SCALE).to(TORCH_FLOATS[weight.constant.dtype])}
    if format.has_offsets:
        grid["offset"] = (-(2 ** (format.bits - 1)) - low).to(torch.int8)
    return grid


def _to_the_last_bit(step: Tensor, blocks: Tensor) -> Tensor:
    """The step, or a neighbour in float32 that gives each value exactly. Division has rounded."""
    codes, best = (blocks / step[..., None]).round(), step
    for other in (step.nextafter(step * 2), step.nextafter(step * 0), step):
        best = other.where((codes * other[..., None] == blocks).all(-1), best)
    return best


def _steps(matrix: Tensor, block: int, weight: Weight) -> tuple[Tensor, Tensor, Tensor]:
    """For each block, the largest step that divides its values, and their range in steps.

    Zero is on every grid, so the least magnitude is a whole number of steps: most often one.
    """
    blocks = matrix.reshape(len(matrix) * (weight.inputs // block if block else 1), -1)
    sizes = blocks.abs()
    most, least = sizes.amax(1), sizes.masked_fill(sizes == 0, torch.inf).amin(1)
    step, pending, multiple = torch.ones(len(blocks)), most.nonzero()[:, 0], 1
    while len(pending):
        count = (most[pending] / least[pending] * multiple).round()
        if not count.max() <= _MOST_STEPS:
            raise _OffGrid
        step[pending] = most[pending] / count
        codes = sizes[pending] / step[pending, None]
        is_off = (codes - codes.round()).abs_() > codes * _TOLERANCE
        pending, multiple = pending[is_off.any(1)], multiple + 1
    low = (blocks.amin(1) / step).round().clamp(max=0)
    high = (blocks.amax(1) / step).round().clamp(min=0)
    shape = len(matrix), -1
    return step.view(shape), low.view(shape), high.view(shape)


def _palettes(weight: Weight) -> Iterator[Format]:
    """The palettes that the first group of rows may fit."""
    rows = _first_rows(weight, _PROBED_ROWS**2)
    groups = _divisors(weight.outputs) if weight.target >= Target.IOS18 else [weight.outputs]
    for group in groups:
        count = len(rows[:group].unique())
        if count > 2 ** _PALETTE_BITS[-1]:
            return
        yield from (Palette(bits, group) for bits in _PALETTE_BITS if count <= 2**bits)


def _table(matrix: Tensor, format: Format, dtype: torch.dtype) -> Grid:
    values = matrix.reshape(len(matrix) // format.rows_together, -1).sort().values
    places = (values.diff(prepend=values[:, :1]) != 0).cumsum(1)
    if places.max() >= 2**format.bits or not values.sum().isfinite():
        raise _OffGrid
    table = values[:, -1:].repeat(1, 2**format.bits).scatter_(1, places, values)
    return {"lut": table.to(dtype)[:, None, :, None]}
