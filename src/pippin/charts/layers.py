"""Groups a package's ops into layers, and gathers what is known of each. No weight is read."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pippin.checker.eligibility import Verdict, verdicts
from pippin.checker.graph import is_constexpr, result_type
from pippin.checker.report import graphs_of
from pippin.package.constant import Constant
from pippin.package.origins import with_ancestors
from pippin.package.program import Model, Operand, Operation
from pippin.package.summary import compressed_formats
from pippin.package.types import DType

# A smaller constant is a parameter of its op, such as a list of axes.
_SMALLEST_WEIGHT = 10
LARGE_ERROR = 0.05
# A large error that is this many times those of all later layers has not reached the outputs.
_VANISHING = 4
_NO_ORIGIN = "(added in conversion)"


class Peak(NamedTuple):
    """The largest magnitude that an op gave in float16, and the largest that it may give."""

    value: float
    limit: float

    @property
    def share(self) -> float:
        return self.value / self.limit


@dataclass
class Measurements:
    """What runs of a package have shown."""

    against: str = ""
    inputs: str = ""
    """What the errors were measured on."""
    errors: Mapping[Any, float] = field(default_factory=dict)
    """The relative error in the result of a module, by its path, or of an op."""
    peaks: Mapping[Operation, Peak] = field(default_factory=dict)


class Exit(NamedTuple):
    """Ops that are not eligible for the Neural Engine."""

    op: str
    source: str
    reason: str
    rule: str
    splits: bool


@dataclass
class Layer:
    """A module's own ops. Outside any module, those of a source line, or of one weight."""

    name: str
    module: str
    sources: dict[str, None] = field(default_factory=dict)
    ops: int = 0
    float32_ops: int = 0
    ineligible_ops: int = 0
    """These three count one function, since others mostly repeat it."""
    exits: dict[Exit, None] = field(default_factory=dict)
    weight_bytes: Counter[str] = field(default_factory=Counter)
    """By format. A shared weight counts for its first user."""
    error: float | None = None
    error_vanishes: bool = False
    """Whether later layers do not show it, as when the package has the result at another scale."""
    peak: Peak | None = None

    @property
    def splits(self) -> bool:
        return any(each.splits for each in self.exits)


def layers_of(models: Sequence[Model], measured: Measurements) -> list[Layer]:
    """In the order in which their results are ready."""
    formats = {x: name for model in models for x, name in compressed_formats(model).items()}
    decoders = {x: op for op in _all_ops(models) if is_constexpr(op) for x in op.outputs}
    has_origins = any(op.origin.module or op.origin.source for op in _all_ops(models))
    counted: set[Constant] = set()
    layers: dict[tuple[str, str], Layer] = {}
    for judged in _functions(models):
        known, ends, heading = set(layers), dict[object, int](), _NO_ORIGIN
        for at, verdict in enumerate(judged):
            op = verdict.op
            weights = [weight for x in op.operands() for weight in _weights(x, decoders)]
            if not has_origins and (not at or any(len(each.shape) > 1 for each in weights)):
                heading = op.name
            key = op.origin.module, "" if op.origin.module else op.origin.source or heading
            layer = layers.setdefault(key, Layer(key[0] or key[1], key[0]))
            _add(layer, verdict, measured, counts=key not in known)
            for weight in (each for each in weights if each not in counted):
                counted.add(weight)
                layer.weight_bytes[formats.get(weight, str(weight.dtype))] += weight.nbytes
            ends[key] = at
            ends.update(((path, ""), at) for path in with_ancestors(op.origin.module))
        for key in sorted(layers.keys() - known, key=lambda key: (ends[key], -len(key[0]))):
            layers[key] = layers.pop(key)
    ordered = list(layers.values())
    last = next((layer for layer in reversed(ordered) if layer.name != _NO_ORIGIN), None)
    for layer in ordered:
        if layer.module or layer is last:
            layer.error = measured.errors.get(layer.module, layer.error)
    _mark_vanishing(ordered)
    return ordered


def common_obstacle(layers: Sequence[Layer]) -> Exit | None:
    """One of the exits, if a single reason keeps every op off the Neural Engine."""
    by_reason = {each.reason: each for layer in layers for each in layer.exits}
    is_whole = len(by_reason) == 1 and all(x.ineligible_ops == x.ops for x in layers)
    return by_reason.popitem()[1] if is_whole else None


def _mark_vanishing(layers: Sequence[Layer]) -> None:
    later = None
    for layer in reversed(layers):
        if layer.error is not None:
            most = math.inf if later is None else max(LARGE_ERROR, _VANISHING * later)
            layer.error_vanishes = layer.error > most
            later = later if layer.error_vanishes else max(later or 0, layer.error)


def _add(layer: Layer, verdict: Verdict, measured: Measurements, counts: bool) -> None:
    op = verdict.op
    if op.origin.source:
        layer.sources[op.origin.source] = None
    if obstacle := verdict.obstacle:
        found = Exit(op.type, op.origin.source, obstacle.reason, obstacle.rule, verdict.splits)
        layer.exits[found] = None
    if counts:
        layer.ops += 1
        layer.float32_ops += result_type(op).dtype is DType.FP32
        layer.ineligible_ops += obstacle is not None
    layer.error = measured.errors.get(op, layer.error)
    if (peak := measured.peaks.get(op)) and (not layer.peak or peak.share > layer.peak.share):
        layer.peak = peak


def _all_ops(models: Sequence[Model]) -> Iterator[Operation]:
    return (op for x in models for each in x.programs().values() for op in each.block.walk())


def _functions(models: Sequence[Model]) -> Iterator[list[Verdict]]:
    """The ops of each function, through all the parts."""
    found: dict[str, list[Verdict]] = defaultdict(list)
    for graph in (graph for model in models for graph in graphs_of(model, "cpu_and_ne")):
        found[graph.name] += verdicts(graph)
    return iter(found.values())


def _weights(operand: Operand, decoders: Mapping) -> Iterator[Constant]:
    """The stored constants that an operand is, or is decoded from."""
    pending, seen = [operand], {operand}
    while pending:
        if isinstance(each := pending.pop(), Constant):
            if each.size >= _SMALLEST_WEIGHT:
                yield each
        elif each in decoders:
            pending += (x for x in decoders[each].operands() if x not in seen)
            seen.update(pending)
