"""Measures a package layer by layer for the page that `report=` asks for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pippin.charts.layers import Measurements, Peak
from pippin.charts.page import PAGE, write_page
from pippin.compression import Compressed
from pippin.conversion.draft import Draft
from pippin.errors import Mismatch, PippinError
from pippin.package import layout
from pippin.package.atomic import staged
from pippin.package.layout import PathLike
from pippin.package.program import Model
from pippin.progress import Steps
from pippin.verification.agreement import EMULATED, Agreement
from pippin.verification.divergence import op_errors
from pippin.verification.ranges import PeakRecorder
from pippin.verification.verifier import Verifier


@dataclass
class Evidence:
    """What a command has got so far. It is filled in as the work goes, since that may fail."""

    read: Callable[[], Sequence[Model]] = list
    """Gives the models as they were saved."""
    verifier: Verifier | None = None
    agreement: Agreement | None = None
    compressed: Compressed | None = None

    def watching(self, draft: Draft, file: Path) -> Draft:
        """The draft, but one that leaves its verifier here. It is to be saved at `file`."""
        self.read = lambda: draft.read(file)

        def verifier(models: Sequence[Model]) -> Verifier:
            self.verifier = draft.verifier(models)
            return self.verifier

        return replace(draft, verifier=verifier)


@contextmanager
def reporting(
    path: PathLike | None, package: PathLike, sources: Iterable[PathLike], steps: Steps
) -> Iterator[Evidence]:
    """Writes the page, if there is a `path`, once the block ends or raises `Mismatch`."""
    evidence, failure = Evidence(), None
    if path is None:
        yield evidence
        return
    package = layout.expand(package).resolve()
    if layout.expand(path).resolve().is_relative_to(package):
        raise PippinError(f"The report cannot go in the package {package}. Choose another path.")
    with staged(path, sources, PAGE) as file:
        try:
            yield evidence
        except Mismatch as error:
            failure = error
        with steps.step("Measuring each layer for the report"):
            models, measured = _measured(evidence)
        outcome = str(failure or _outcome(evidence))
        write_page(file, package.name, models, measured, outcome, failure is not None)
    if failure:
        raise failure


def _outcome(evidence: Evidence) -> str:
    when = " before compression" * bool(evidence.compressed)
    lines = [f"Verified{when}: {evidence.agreement}"] if evidence.agreement else []
    if evidence.compressed and (report := evidence.compressed.report).loss:
        lines += (f"{label}: {text}" for label, text in report.lines().items() if text)
    return "\n".join(lines)


def _measured(evidence: Evidence) -> tuple[Sequence[Model], Measurements | None]:
    verifier, compressed = evidence.verifier, evidence.compressed
    if verifier and verifier.failure:
        models, trial, agreement = verifier.failure
        return models, _beside_source(verifier, models, [trial], agreement)
    # A failure may have come before the package was written.
    models = compressed.models if compressed else []
    with suppress(PippinError, OSError):
        models = evidence.read()
    if compressed and compressed.report.loss:
        return models, _beside_floats(compressed, models)
    if models and verifier and evidence.agreement:
        return models, _beside_source(verifier, models, verifier.trials, evidence.agreement)
    return models, None


def _beside_source(
    verifier: Verifier, models: Sequence[Model], trials: Sequence, agreement: Agreement
) -> Measurements:
    """Errors are those of the first trial, and peaks those of all."""
    first, recorder = trials[0], PeakRecorder(models)
    verifier.observe(models, trials, lambda _: recorder)
    step = 0 if agreement.matches else agreement.worst.step
    errors = verifier.errors_by_module(models, first, step)
    inputs = first.title + f", {EMULATED}" * first.is_emulated
    return Measurements(agreement.against, inputs, errors, _peaks(recorder))


def _beside_floats(compressed: Compressed, models: Sequence[Model]) -> Measurements:
    workload, recorder = compressed.workload, PeakRecorder(models)
    errors = op_errors(
        lambda observer: workload.outputs(compressed.floats, brief=True, observer=observer),
        lambda observer: workload.outputs(models, brief=True, observer=recorder.beside(observer)),
    )
    against = "the package before compression"
    return Measurements(against, workload.measured_on, errors, _peaks(recorder))


def _peaks(recorder: PeakRecorder) -> dict:
    return {op: Peak(peak, recorder.limits[op]) for op, peak in recorder.peaks.items()}
