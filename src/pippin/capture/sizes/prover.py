"""Decides whether a condition on sizes holds over their ranges: proved, broken or undecided.

Interval arithmetic settles a box of sizes where it can. A small box is evaluated at every point,
and a large one is halved.
"""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import sympy

from pippin.capture.sizes.dims import between
from pippin.capture.trace.internals import ValueRanges, bound_sympy

Point = dict[sympy.Symbol, int]
Ranges = Mapping[sympy.Symbol, ValueRanges]
_Box = dict[sympy.Symbol, tuple[float, float]]

_SMALL_BOX = 1 << 18
_MOST_BOXES = 512
_FEW_BOXES = 24
_EXACT_IN_FLOAT64 = 2.0**53


def _floor_divide(x: Any, y: Any) -> Any:
    """Exact below 2 ** 53, and far faster than NumPy's. Where `y` is 0, the model itself fails."""
    return np.floor(x / np.where(y, y, 1))


# By the names of SymPy's and PyTorch's expression classes.
_CHAINED: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "StrictLessThan": np.less,
    "LessThan": np.less_equal,
    "StrictGreaterThan": np.greater,
    "GreaterThan": np.greater_equal,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), lambda x, y: x - y * _floor_divide(x, y)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.divide),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), np.power),
    "BitwiseFn_bitwise_and": lambda x, y: (np.int64(x) & np.int64(y)).astype(float),
}
_APPLIED: dict[str, Callable[..., Any]] = {
    "Not": np.logical_not,
    "Abs": np.abs,
    "Where": np.where,
    "RoundToInt": np.rint,
    **dict.fromkeys(("floor", "FloorToInt"), np.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), np.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), np.trunc),
    **dict.fromkeys(("ToFloat", "Identity"), np.asarray),
    "OpaqueUnaryFn_sqrt": np.sqrt,
    "OpaqueUnaryFn_log2": np.log2,
}


class Undecided(Exception):
    """The condition was neither proved nor broken within the limit of work."""


def counterexample(
    condition: sympy.Basic, ranges: Ranges, most_boxes: int = _MOST_BOXES
) -> Point | None:
    """Returns small sizes that break the condition, or None if it holds for all in range."""
    if not condition.free_symbols <= ranges.keys():
        raise Undecided
    symbols = sorted(condition.free_symbols, key=str)
    boxes = [{s: (float(ranges[s].lower), float(ranges[s].upper)) for s in symbols}]
    for _ in range(most_boxes if math.isfinite(_count(boxes[0])) else _FEW_BOXES):
        box = boxes.pop()
        if not _holds_by_intervals(condition, box):
            if not all(symbol.is_integer for symbol in symbols):
                break
            if (truth := _truth_table(condition, box)) is None:
                boxes += _halves(box)
            elif not truth.all():
                offsets = np.unravel_index(truth.argmin(), truth.shape)
                return {s: int(box[s][0] + at) for s, at in zip(box, offsets, strict=True)}
        if not boxes:
            return None
    raise Undecided


def is_proved(condition: sympy.Basic, ranges: Ranges, most_boxes: int = _MOST_BOXES) -> bool:
    try:
        return counterexample(condition, ranges, most_boxes) is None
    except Undecided:
        return False


def is_about_layout(condition: sympy.Basic) -> bool:
    """Whether it only tests for a size of 0 or 1, by which PyTorch's ops choose a memory layout."""
    if isinstance(condition, sympy.Ne):
        return condition.rhs in (0, 1)
    if isinstance(condition, sympy.StrictGreaterThan | sympy.StrictLessThan):
        return condition.lts == 1
    return isinstance(condition, sympy.GreaterThan | sympy.LessThan) and condition.lts == 2


def holds_at(condition: sympy.Basic, point: Point) -> bool:
    return is_proved(condition, {symbol: between(size, size) for symbol, size in point.items()})


def widest_ranges(
    condition: sympy.Basic, ranges: Ranges, start: Point
) -> dict[sympy.Symbol, ValueRanges]:
    """Returns ranges around `start` over which the condition is proved, grown one end at a time."""
    found = {s: between(start[s], start[s]) for s in sorted(condition.free_symbols, key=str)}

    def grow(symbol: sympy.Symbol, end: float) -> bool:
        wider = found[symbol] | between(*sorted((start[symbol], end)))
        if holds := is_proved(condition, found | {symbol: wider}, _FEW_BOXES):
            found[symbol] = wider
        return holds

    for side in ("lower", "upper"):
        for symbol in found:
            limit = getattr(ranges[symbol], side)
            if not grow(symbol, int(limit) if limit.is_Integer else float(limit)):
                good, bad = start[symbol], int(np.clip(float(limit), -(2**31), 2**31))
                while abs(bad - good) > 1:
                    middle = (good + bad) // 2
                    good, bad = (middle, bad) if grow(symbol, middle) else (good, middle)
    return found


def _count(box: _Box) -> float:
    return math.prod(upper - lower + 1 for lower, upper in box.values())


def _holds_by_intervals(condition: sympy.Basic, box: _Box) -> bool:
    ranges = {
        symbol: between(*(int(end) if end.is_integer() else end for end in ends))
        for symbol, ends in box.items()
    }
    # PyTorch has no bounds for some functions, and none for some signs of an operand.
    with suppress(ArithmeticError, AssertionError, KeyError, TypeError, ValueError):
        return bound_sympy(condition, ranges).lower == sympy.true
    return False


def _halves(box: _Box) -> list[_Box]:
    """Splits the longest side. The half nearer to zero comes last, to be taken first."""
    symbol = max(box, key=lambda each: box[each][1] - box[each][0])
    lower, upper = box[symbol]
    if lower < 0 <= upper:
        middle = -1.0
    elif math.isinf(upper - lower):
        middle = lower + _SMALL_BOX - 1 if lower >= 0 else upper - _SMALL_BOX
    else:
        middle = (lower + upper) // 2
    halves = [box | {symbol: (middle + 1, upper)}, box | {symbol: (lower, middle)}]
    return halves[::-1] if lower < 0 else halves


def _truth_table(condition: sympy.Basic, box: _Box) -> np.ndarray | None:
    """Evaluates a box at every point. None if it is too large, or float64 would not be exact."""
    if _count(box) > _SMALL_BOX:
        return None
    axes = np.ix_(*(np.arange(lower, upper + 1) for lower, upper in box.values()))
    grids = dict(zip(box, axes, strict=True))

    @functools.cache
    def evaluate(expression: sympy.Basic) -> Any:
        kind = type(expression).__name__
        if not expression.args:
            is_truth = expression in (sympy.true, sympy.false)
            return bool(expression) if is_truth else np.float64(grids.get(expression, expression))
        if kind in ("Add", "Mul") and (ratio := expression.as_numer_denom())[1] != 1:
            return evaluate(ratio[0]) / evaluate(ratio[1])
        operands = list(map(evaluate, expression.args))
        if kind in _APPLIED:
            return _APPLIED[kind](*operands)
        result = functools.reduce(_CHAINED[kind], operands)
        if expression.is_integer and np.abs(result).max() >= _EXACT_IN_FLOAT64:
            raise OverflowError
        return result

    try:
        with np.errstate(all="ignore"):
            return np.asarray(evaluate(condition))
    except (KeyError, OverflowError, TypeError):
        if _count(box) > 1:
            return None
    point = {symbol: sympy.Integer(int(lower)) for symbol, (lower, _) in box.items()}
    with suppress(ArithmeticError, TypeError):
        return np.full([1] * len(box), bool(condition.xreplace(point)))
    raise Undecided
