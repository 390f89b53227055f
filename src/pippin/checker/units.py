"""Which compute units to recommend for a model."""

from pippin.checker.eligibility import whole_graph_obstacle
from pippin.checker.findings import Finding
from pippin.checker.graph import Graph
from pippin.checker.report import check_model
from pippin.checker.rules import RULES
from pippin.package.metadata import ComputeUnits
from pippin.package.program import Model

_BY_PREFERENCE: tuple[ComputeUnits, ...] = ("all", "cpu_and_gpu", "cpu_and_ne", "cpu_only")
_WITHOUT_NEURAL_ENGINE: tuple[ComputeUnits, ...] = ("cpu_and_gpu", "cpu_only")


def recommended_units(model: Model, preferred: ComputeUnits | None = None) -> ComputeUnits:
    """The first units with no known fault, or failing that, those with the fewest."""
    if preferred and not faults_of_units(model, preferred):
        return preferred
    is_flexible = any(whole_graph_obstacle(Graph(model, name, "all")) for name in model.functions)
    counts = {}
    for units in _WITHOUT_NEURAL_ENGINE if is_flexible else _BY_PREFERENCE:
        if not (found := faults_of_units(model, units)):
            return units
        counts[units] = sum(each.level == "error" for each in found), len(found)
    return min(counts, key=counts.__getitem__)


def faults_of_units(model: Model, units: ComputeUnits) -> list[Finding]:
    """The findings of wrong numbers or failure that other units would not have."""
    return [
        found
        for found in check_model(model, units)
        if RULES[found.rule].section != "placement" and RULES[found.rule].units != "any"
    ]
