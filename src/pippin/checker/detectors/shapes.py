"""Flexible input shapes: ranges and enumerated lists."""

from collections import Counter
from collections.abc import Iterable

from pippin.checker.detectors.registry import in_function
from pippin.checker.graph import Graph, tensor
from pippin.checker.rules import Hit, Hits
from pippin.package.interface import Feature
from pippin.package.types import Target

MOST_SHAPES = 128
_UNBOUNDED = -1


def listing(features: Iterable[Feature]) -> str:
    return ", ".join(f"`{feature.name}`" for feature in features)


@in_function("H-DEFAULT")
def default_shapes(graph: Graph) -> Hits:
    for feature in graph.interface.inputs:
        what, shape = f"input `{feature.name}`", feature.shape
        if feature.enumerated == () or feature.ranges == ():
            yield Hit(f"{what} is flexible, and allows no shape")
        elif feature.enumerated and shape and shape not in feature.enumerated:
            yield Hit(f"{what} does not list its default shape {list(shape)}")
        elif feature.ranges:
            if any(lower > upper != _UNBOUNDED for lower, upper in feature.ranges):
                yield Hit(f"{what} has a lower bound above its upper one in {feature.ranges}")
            elif shape and not _is_within(shape, feature.ranges):
                yield Hit(f"{what} has its default shape {list(shape)} outside {feature.ranges}")


def _is_within(shape: tuple[int, ...], ranges: tuple[tuple[int, int], ...]) -> bool:
    return len(shape) == len(ranges) and all(
        lower <= size and (size <= upper or upper == _UNBOUNDED)
        for size, (lower, upper) in zip(shape, ranges, strict=True)
    )


@in_function("H-UNBOUNDED")
def unbounded_ranges(graph: Graph) -> Hits:
    for feature in graph.range_inputs:
        for axis, (_, upper) in enumerate(feature.ranges or ()):
            if upper == _UNBOUNDED:
                yield Hit(f"axis {axis} of input `{feature.name}` has no upper bound")


@in_function("H-RANGE0")
def ranges_from_zero(graph: Graph) -> Hits:
    for feature in graph.range_inputs:
        for axis, (lower, _) in enumerate(feature.ranges or ()):
            if lower == 0:
                yield Hit(f"axis {axis} of input `{feature.name}` may have size 0")


@in_function("H-NOFLEX")
def undescribed_flexibility(graph: Graph) -> Hits:
    fixed = {each.name for each in graph.interface.inputs if not (each.ranges or each.enumerated)}
    for variable in graph.function.inputs:
        if variable.name in fixed and None in tensor(variable).shape:
            yield Hit(f"input `{variable.name}` is {tensor(variable)}, with no range or list")


@in_function("H-ENUM-N")
def list_lengths(graph: Graph) -> Hits:
    features = graph.enumerated_inputs
    lengths = [len(feature.enumerated or ()) for feature in features]
    if max(lengths, default=0) > MOST_SHAPES:
        yield Hit(f"{listing(features)} list {max(lengths)} shapes; the limit is {MOST_SHAPES}")
    if len(features) > 1 and graph.model.target < Target.IOS18:
        yield Hit(f"{listing(features)} all list shapes, and {graph.model.target} allows one to")
    if len(set(lengths)) > 1:
        yield Hit(f"{listing(features)} list different numbers of shapes: {lengths}")


@in_function("H-ENUM-PAIR")
def rows(graph: Graph) -> Hits:
    features = graph.enumerated_inputs
    lists = [feature.enumerated or () for feature in features]
    if len(lists) < 2 or len(set(map(len, lists))) > 1:
        return
    counts = Counter(zip(*lists, strict=True))
    if len(counts) < len(lists[0]):
        kept = "; ".join(" with ".join(str(list(shape)) for shape in row) for row in counts)
        yield Hit(
            f"the {len(lists[0])} rows of {listing(features)} repeat themselves, so combinations"
            f" were lost; only these can run: {kept}"
        )
    defaults = tuple(feature.shape for feature in features)
    if all(defaults) and defaults not in counts:
        yield Hit(f"the default shapes of {listing(features)} are not one row of their lists")


@in_function("H-ENUM-MIX")
def lists_beside_ranges(graph: Graph) -> Hits:
    ranged = [feature for feature in graph.interface.inputs if feature.ranges]
    if ranged and (listed := graph.enumerated_inputs):
        yield Hit(f"shapes are listed for {listing(listed)} and ranged for {listing(ranged)}")


@in_function("H-MF-RANGE")
def ranges_among_functions(graph: Graph) -> Hits:
    if len(graph.model.functions) > 1 and (ranged := graph.range_inputs):
        yield Hit(f"it is one of several functions, and has ranges for {listing(ranged)}")


@in_function("H-ENUM-CPU")
def lists_with_arithmetic(graph: Graph) -> Hits:
    if (listed := graph.enumerated_inputs) and graph.computes_with_sizes:
        yield Hit(f"shapes are listed for {listing(listed)}, and the function computes with sizes")


@in_function("W-PASSTHRU")
def returned_inputs(graph: Graph) -> Hits:
    listed = {feature.name for feature in graph.enumerated_inputs}
    sources = {graph.behind(output, ["identity"]) for output in graph.function.block.outputs}
    for variable in graph.function.inputs:
        if variable.name in listed and variable in sources:
            yield Hit(f"input `{variable.name}` lists shapes and is returned as it is")
