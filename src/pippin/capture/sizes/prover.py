"""Looks for sizes that break a condition."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import sympy

from pippin.capture.trace.internals import SYMPY_INTERP, PythonPrinter, ValueRanges, bound_sympy

Point = dict[sympy.Symbol, int]

_MOST_POINTS = 1 << 13
_LARGEST_SIZE = 1 << 24


def counterexamples(
    condition: sympy.Basic, ranges: Mapping[sympy.Symbol, ValueRanges], usual: Point
) -> list[Point]:
    """Tries all of a small range, and of a large one its start, its end and the numbers named."""
    symbols = sorted(condition.free_symbols, key=str)
    if bound_sympy(condition, dict(ranges)).lower == sympy.true:
        return []
    count = int(_MOST_POINTS ** (1 / len(symbols)))
    marks = {abs(int(number)) for number in condition.atoms(sympy.Integer)}
    values = [_values(ranges[symbol], count, {*marks, usual[symbol]}) for symbol in symbols]
    rows = itertools.islice(itertools.product(*values), 16 * _MOST_POINTS)
    points = (usual | dict(zip(symbols, row, strict=True)) for row in rows)
    return [point for point in points if not holds(condition, point)]


def interval(
    condition: sympy.Basic, symbol: sympy.Symbol, within: ValueRanges, start: int
) -> ValueRanges:
    """The part of a range where a condition holds, if that is one stretch; or else all of it."""
    bad = [point[symbol] for point in counterexamples(condition, {symbol: within}, {symbol: start})]
    lower = max((size + 1 for size in bad if size < start), default=within.lower)
    upper = min((size - 1 for size in bad if size > start), default=within.upper)
    beyond = [size + step for size in bad[:64] for step in (-1, 1)]
    outside = (size for size in beyond if size in within and not lower <= size <= upper)
    is_broken_up = any(holds(condition, {symbol: size}) for size in outside)
    return within if is_broken_up else ValueRanges(lower, upper)


def holds(condition: sympy.Basic, point: Point) -> bool:
    try:
        return bool(_compiled(condition)({symbol.name: size for symbol, size in point.items()}))
    except (ArithmeticError, NameError, ValueError):
        return False


def as_python(condition: sympy.Basic) -> str:
    return PythonPrinter().doprint(condition)


@functools.lru_cache(maxsize=1024)
def _compiled(condition: sympy.Basic) -> Callable[[dict[str, int]], object]:
    """As PyTorch runs its own guards. SymPy's substitution is far too slow."""
    code = compile(as_python(condition), "<guard>", "eval")
    return functools.partial(eval, code, {**SYMPY_INTERP, "math": math})


def _values(allowed: ValueRanges, count: int, marks: set[int]) -> list[int]:
    lower = int(allowed.lower) if allowed.lower.is_Integer else -count // 2
    upper = int(allowed.upper) if allowed.upper.is_Integer else _LARGEST_SIZE
    near = {mark + step for mark in (*marks, upper) for step in (-1, 0, 1)}
    return sorted(v for v in {*range(lower, lower + count), *near} if lower <= v <= upper)
