"""Named sizes: every combination that was asked for, in a form that devices serve."""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import sympy

from pippin.capture.program import Capture, shape_at
from pippin.capture.trace.internals import ValueRanges
from pippin.errors import PippinError, Refused
from pippin.lowering import Lowered, lower
from pippin.options import SizeChoices
from pippin.package.program import Function
from pippin.package.types import Target
from pippin.runtime.model import VARIANT_MARK

Combination = dict[str, int]

MOST_COMBINATIONS = 128
"""Core ML's limit on enumerated shapes. Each function also adds to the time that loading takes."""


def combinations(sizes: SizeChoices) -> list[Combination]:
    """Every combination of a dict of lists, or the chosen ones of a list of dicts."""
    usage = 'sizes must be like {"q": [16, 32], "kv": [256, 512]} or [{"q": 16, "kv": 256}].'
    try:
        if isinstance(sizes, Mapping):
            lists = [[values] if isinstance(values, int) else values for values in sizes.values()]
            _require_few(math.prod(map(len, lists)))
            rows = [dict(zip(sizes, row, strict=True)) for row in itertools.product(*lists)]
        else:
            _require_few(len(sizes))
            rows = [dict(row) for row in sizes]
    except (TypeError, ValueError):
        raise PippinError(usage) from None
    if not rows or not rows[0] or any(row.keys() != rows[0].keys() for row in rows):
        raise PippinError(f"{usage} Each name needs a value in every combination.")
    for row in rows:
        for name, size in row.items():
            if not hasattr(size, "__index__") or size < 1:
                raise PippinError(f"Size {name} is {size!r}, and must be a whole number from 1.")
    return _distinct([{name: int(row[name]) for name in rows[0]} for row in rows])


def _require_few(count: int) -> None:
    if count > MOST_COMBINATIONS:
        raise PippinError(
            f"sizes gives {count} combinations, and the limit is {MOST_COMBINATIONS}. List only"
            " those that you need, as a list of dicts, or leave sizes out to get ranges."
        )


def _distinct(rows: list[Combination]) -> list[Combination]:
    return list({tuple(row.values()): row for row in rows}.values())


def restricted(rows: list[Combination], names: Container[str]) -> list[Combination]:
    return _distinct([{name: size for name, size in row.items() if name in names} for row in rows])


def varying(rows: list[Combination]) -> list[str]:
    return [name for name in rows[0] if len({row[name] for row in rows}) > 1]


def require_known(rows: list[Combination], captures: Sequence[Capture]) -> None:
    known = sorted({name for capture in captures for name in capture.dims})
    for name in rows[0]:
        if name not in known:
            have = f"The Dims are {', '.join(known)}." if known else "Name one in dynamic_shapes."
            raise PippinError(f"sizes lists {name!r}, but no Dim has that name. {have}")


def require_fixed(captures: Iterable[Capture]) -> None:
    for capture in captures:
        if example := capture.example_sizes():
            names = {symbol: name for name, symbol in capture.dims.items()}
            listed = {names.get(symbol, "NAME"): [size] for symbol, size in example.items()}
            raise PippinError(
                "The Neural Engine runs only fixed shapes, and this model has ranges. List the"
                f" sizes that you need, as in sizes={listed}."
            )


def own_combinations(rows: list[Combination], capture: Capture) -> list[Combination]:
    """The combinations of the sizes that this capture has, the example's first if it is listed."""
    rows = restricted(rows, capture.dims)
    example = capture.example_sizes()
    listed = {capture.dims[name] for name in rows[0]}
    for symbol in example.keys() - listed:
        name = next((name for name, dim in capture.dims.items() if dim == symbol), "an unnamed Dim")
        raise PippinError(
            f"sizes does not list {name}, and Core ML cannot mix listed sizes with ranges. List its"
            " values too, or fix that axis."
        )
    for row in rows:
        for name, size in row.items():
            allowed = capture.ranges[capture.dims[name]]
            if not allowed.lower <= size <= allowed.upper:
                upper = allowed.upper if allowed.upper.is_Integer else "any size"
                raise PippinError(
                    f"Size {name}={size} is outside its Dim, which goes from {allowed.lower} to"
                    f" {upper}. Widen the Dim."
                )
    return sorted(rows, key=lambda row: by_symbol(row, capture) != example)


def by_symbol(row: Combination, capture: Capture) -> dict[sympy.Symbol, int]:
    return {capture.dims[name]: size for name, size in row.items()}


def lower_combinations(
    entry: str,
    capture: Capture,
    rows: list[Combination],
    target: Target,
    may_enumerate: bool,
    precise: bool,
) -> dict[str, Lowered]:
    """One function with enumerated shapes, or else one for each combination.

    Shapes are enumerated if one size varies, or the sides of a picture, or there is no other way.
    """
    if len(rows) == 1:
        return {entry: lower(capture, target, by_symbol(rows[0], capture), precise=precise)}
    # Nobody is known to have run enumerated shapes together with state.
    if may_enumerate and not capture.states:
        if len(varying(rows)) == 1 or target < Target.IOS18:
            return {entry: _enumerated(capture, rows, target)}
        if _are_sides_of_a_picture(capture, rows):
            with suppress(Refused):
                return {entry: _enumerated(capture, rows, target)}
    return {
        variant_name(entry, row): lower(capture, target, by_symbol(row, capture), precise=precise)
        for row in rows
    }


def _are_sides_of_a_picture(capture: Capture, rows: list[Combination]) -> bool:
    """Whether all that varies is the height and width of one input, which has channels."""
    listed = (
        {shape_at(x, by_symbol(row, capture)) for row in rows} for x in capture.inputs.values()
    )
    flexible = [shapes for shapes in listed if len(shapes) > 1]
    leading = {shape[:-2] for shapes in flexible for shape in shapes}
    return len(flexible) == len(leading) == 1 and (len(min(leading)) == 2 or min(leading) == (3,))


def variant_name(entry: str, row: Combination) -> str:
    return entry + VARIANT_MARK + "_".join(f"{name}{size}" for name, size in row.items())


def _enumerated(capture: Capture, rows: list[Combination], target: Target) -> Lowered:
    listed = {capture.dims[name]: [row[name] for row in rows] for name in varying(rows)}
    ranges = capture.ranges | {dim: ValueRanges(min(x), max(x)) for dim, x in listed.items()}
    fixed = {dim: size for dim, size in by_symbol(rows[0], capture).items() if dim not in listed}
    unmet = {refusal for row in rows for refusal in capture.unmet(by_symbol(row, capture))}
    conditions = [condition for condition in capture.conditions if condition.refusal in unmet]
    lowered = lower(replace(capture, ranges=ranges, conditions=conditions), target, fixed)

    def shape_of(feature: str, row: Combination) -> tuple[int, ...]:
        return shape_at(capture.inputs[feature], by_symbol(row, capture))

    enumerate_shapes(lowered.function, rows, shape_of, target)
    return lowered


def enumerate_shapes(
    function: Function,
    rows: list[Combination],
    shape_of: Callable[[str, Combination], tuple[int, ...]],
    target: Target,
) -> None:
    """Lists each flexible input's shapes. Core ML pairs the lists by position."""
    features = function.interface.inputs
    flexible = [at for at in range(len(features)) if None in function.inputs[at].tensor.shape]
    if len(flexible) > 1 and target < Target.IOS18:
        raise PippinError('Before ios18 only one input may list sizes. Pass target="ios18".')
    for at in flexible:
        shapes = tuple(shape_of(features[at].name, row) for row in rows)
        features[at] = replace(features[at], shape=shapes[0], ranges=None, enumerated=shapes)
