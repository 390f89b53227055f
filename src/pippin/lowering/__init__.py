"""From a captured graph to an ML Program function. The lowering is also the support check."""

from pippin.lowering import ops
from pippin.lowering.builder import Builder
from pippin.lowering.function import Lowered, lower
from pippin.lowering.passes import Caution, Plan, finish, hazards, static_plan
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value

__all__ = [
    "Builder",
    "Caution",
    "Lowered",
    "Plan",
    "Unsupported",
    "Value",
    "decomposes",
    "finish",
    "hazards",
    "lower",
    "lowers",
    "ops",
    "static_plan",
]
