"""Apply the rules to a package, or to a model in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from pippin.checker.detectors import in_file, in_function, in_model
from pippin.checker.eligibility import Eligibility, eligibility
from pippin.checker.findings import Finding, Sighting, fold
from pippin.checker.graph import Graph
from pippin.checker.rules import SCOPES
from pippin.errors import PippinError, Refusal, Refused
from pippin.package import hub, layout, origins
from pippin.package.layout import PathLike
from pippin.package.metadata import ComputeUnits, Loading
from pippin.package.program import Model
from pippin.package.proto import Message
from pippin.package.reader import read, read_spec


@dataclass(frozen=True)
class Report:
    compute_units: ComputeUnits
    findings: list[Finding]
    neural_engine: list[Eligibility]
    """One entry for each function of each part, whatever the compute units."""


def check(path: PathLike, compute_units: ComputeUnits | None = None) -> list[Finding]:
    """The known faults of a package, or of a folder of parts, errors first.

    `compute_units` defaults to those that the package recommends, else "all".
    """
    return check_report(path, compute_units).findings


def check_report(path: PathLike, compute_units: ComputeUnits | None = None) -> Report:
    """The findings of `check`, and how much is eligible for the Neural Engine."""
    packages = {package: read(package) for package in layout.packages_at(hub.local(path))}
    units = _choose_units(compute_units, next(iter(packages.values())))
    sightings: list[Sighting] = []
    shares: list[Eligibility] = []
    for package, model in packages.items():
        part = package.name if len(packages) > 1 else ""
        origins.restore(model)
        graphs = list(graphs_of(model, units, part))
        for spec in _specifications(read_spec(package)):
            sightings += (Sighting(*found, part) for found in in_file.run(spec, units))
        sightings += _sightings(model, graphs, units, part)
        shares += map(eligibility, graphs)
    return Report(units, fold(sightings), shares)


def check_model(model: Model, compute_units: ComputeUnits | None = None) -> list[Finding]:
    """As `check`, for a model in memory."""
    units = _choose_units(compute_units, model)
    return fold(_sightings(model, list(graphs_of(model, units)), units))


def checked(models: list[Model]) -> list[Finding]:
    """The warnings on Pippin's own output. One with a known fault is refused, and never saved."""
    findings = [finding for model in models for finding in check_model(model)]
    refusals = [
        Refusal(
            finding.op or "the package",
            f"devices fail on its converted form ({finding.rule}: {finding.summary})",
            finding.source,
            finding.module,
            finding.fix,
            code="device-fault",
        )
        for finding in findings
        if finding.level == "error"
    ]
    if refusals:
        raise Refused(refusals, "Pippin should have avoided this form: please report it.")
    return findings


def neural_engine(model: Model) -> list[Eligibility]:
    """How much of each function of a model in memory is eligible for the Neural Engine."""
    return [eligibility(graph) for graph in graphs_of(model, "cpu_and_ne")]


def _choose_units(asked: ComputeUnits | None, model: Model) -> ComputeUnits:
    if asked is None:
        return Loading.units(model)
    if asked not in SCOPES["any"]:
        raise PippinError(f"Unknown compute units {asked!r}. Use {', '.join(SCOPES['any'])}.")
    return asked


def _specifications(spec: Message) -> Iterator[Message]:
    yield spec
    for pipeline in (spec, spec.pipelineClassifier, spec.pipelineRegressor):
        for stage in pipeline.pipeline.models:
            yield from _specifications(stage)


def graphs_of(model: Model, units: ComputeUnits, part: str = "") -> Iterator[Graph]:
    for number, stage in enumerate(model.stages, start=1):
        yield from graphs_of(stage, units, f"{part} stage {number}".lstrip())
    if not (model.stages or model.suppression):
        yield from (Graph(model, name, units, part) for name in model.functions)


def _sightings(
    model: Model, graphs: list[Graph], units: ComputeUnits, part: str = ""
) -> Iterator[Sighting]:
    yield from (Sighting(*found, part) for found in in_model.run(model, units))
    for graph in graphs:
        for found in in_function.run(graph, units):
            yield Sighting(*found, graph.part, graph.name)


def state_avoids_neural_engine(model: Model) -> bool:
    """Whether it has a form of state that is known to fail wherever that unit is allowed."""
    has_state = any(function.interface.states for function in model.functions.values())
    return has_state and any(each.rule.startswith("H-STATE-ANE") for each in check_model(model))
