"""Which format each weight gets, by the user's rules and the limits of the hardware."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pippin.compression.adapters import adapter_kind
from pippin.compression.formats import Format
from pippin.compression.options import Compression
from pippin.compression.tables import table_kind
from pippin.compression.uniform import Uniform
from pippin.compression.weights import Weight
from pippin.errors import PippinError
from pippin.package.language_model import LanguageModel
from pippin.package.metadata import Loading
from pippin.package.program import Model
from pippin.runtime.features import abridged, closest

# With so few inputs, as in a first or depthwise convolution, errors do not average out.
_NARROWEST = 8
# A short convolution's taps take no room, and a palette on them has failed on the Neural Engine.
_SHORT_KERNEL = 4


@dataclass
class Plan:
    formats: dict[Weight, Format]
    free: list[Weight]
    """The weights that no rule names."""
    dense: dict[Weight, str]
    """Why each of the others stays as it is."""


def make_plan(
    weights: Sequence[Weight], options: Compression, kept: Mapping[Weight, object]
) -> Plan:
    """`kept` weights were quantized before. Each has its encoding, or None if it stays dense."""
    _require_matches(weights, options)
    plan = Plan({}, [], {})
    for weight in weights:
        if weight in kept:
            if kept[weight] is None:
                plan.dense[weight] = "to keep its quantized values"
            continue
        rule = next((each for each in options.rules if _matches(each, weight)), None)
        format = options.resolve(options.format if rule is None else options.rules[rule])
        if not (rule and _singles_out(rule, weight)) and (
            kind := adapter_kind(weight) or table_kind(weight)
        ):
            plan.dense[weight] = kind
        elif rule is None and options.max_size is not None:
            plan.free.append(weight)
        elif format is None:
            plan.dense[weight] = "as asked"
        elif sized := suited(format, weight, strictly=rule is not None):
            plan.formats[weight] = sized
        else:
            plan.dense[weight] = "would not shrink"
    return plan


def suited(format: Format, weight: Weight, strictly: bool = False) -> Format | None:
    """The format as it fits a weight, if that saves room."""
    if weight.columns <= _SHORT_KERNEL and not strictly:
        return None
    if format.bits < 8 and weight.inputs < _NARROWEST and not strictly:
        format = Uniform(8)
    format = format.sized_for(weight)
    return format if format.nbytes(weight) < weight.constant.nbytes else None


def is_for_neural_engine(models: Sequence[Model]) -> bool:
    language, loading = LanguageModel.read(models[0]), Loading.read(models[0]) or Loading()
    return loading.compute_units == "cpu_and_ne" or (
        language is not None and language.layout == "ane"
    )


def _matches(rule: str, weight: Weight) -> bool:
    """Whether it matches a run of the parts of one of the weight's paths."""
    joint = _joint(weight)
    pattern = f"*{joint}{rule.replace('.', joint)}{joint}*"
    return any(fnmatchcase(f"{joint}{path}{joint}", pattern) for path in weight.paths)


def _singles_out(rule: str, weight: Weight) -> bool:
    """A wildcard or an enclosing module is too loose to say that a table is meant."""
    joint = _joint(weight)
    ends = (f".{rule}{last}".replace(".", joint) for last in ("", ".weight"))
    return f"{joint}{weight.name}".endswith(tuple(ends))


def _joint(weight: Weight) -> str:
    """Another converter's package has only the names of its ops, which can hold no dots."""
    return "." if weight.modules or "." in weight.name else "_"


def _require_matches(weights: Sequence[Weight], options: Compression) -> None:
    for rule in options.rules:
        if not any(_matches(rule, weight) for weight in weights):
            paths = [path for weight in weights for path in weight.paths]
            listed = abridged(repr(weight.name) for weight in weights) or "none"
            raise PippinError(
                f"The rule {rule!r} names no weight that can be compressed. Those are {listed}."
                + closest(rule, paths)
            )
