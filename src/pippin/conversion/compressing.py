"""Saves compressed packages, from a conversion or from a package that exists."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pippin.checker import check_model
from pippin.compression import Compressed, Compression, CompressionReport
from pippin.compression.decoding import decoded
from pippin.compression.options import DENSE, byte_count
from pippin.conversion.draft import Draft, read_with_origins, write_parts
from pippin.conversion.options import Options
from pippin.conversion.report import Report, size_on_disk
from pippin.conversion.reporting import Evidence, reporting
from pippin.conversion.saving import Saved, save
from pippin.errors import PippinError
from pippin.isolation import isolated
from pippin.package import hub, whisperkit
from pippin.package.atomic import output_path, staged
from pippin.package.language_model import LanguageModel
from pippin.package.layout import PathLike, locate
from pippin.package.program import Model
from pippin.progress import Steps
from pippin.runtime.noise import fixed_noise
from pippin.verification.agreement import Kind
from pippin.verification.verifier import Verifier

Request = str | Compression | Mapping[str, str] | None


@isolated()
@fixed_noise()
def compress(
    source: PathLike,
    path: PathLike,
    compress: Request = None,
    *,
    max_size: int | str | None = None,
    calibration: Any = None,
    verify: bool = True,
    report: PathLike | None = None,
    progress: bool = False,
) -> Report:
    """Writes a compressed copy of any package, or of a folder of parts, to `path`.

    Args:
        compress: A format or a `Compression`. By default int8, unless `max_size` is given.
        max_size: The most that the package may take, such as "80MB".
        calibration: Texts for a language model; for another, the inputs of some calls.
        verify: Whether to measure the loss, and to run the saved package.
        report: An HTML file in which to chart each layer. A collapse writes it too.
        progress: Whether to show each step on standard error.

    Raises:
        Mismatch: If the model collapses.
    """
    started, steps = time.perf_counter(), Steps(progress)
    if compress is None and max_size is None:
        compress = "int8"
    options = Compression.of(compress, max_size=max_size, calibration=calibration)
    if options is None:
        raise PippinError("Name a format to compress to, such as int8.")
    source = hub.local(source)
    floats = read_with_origins(source)
    kind = whisperkit.FOLDER if whisperkit.is_whisperkit(floats[0]) else None
    destination = whisperkit.folder_path(path) if kind else output_path(path)
    if options.max_size is None or size_on_disk(locate(source)) > byte_count(options.max_size):
        floats = decoded(floats)
    with (
        staged(destination, [source], kind) as folder,
        reporting(report, destination, [source], steps) as evidence,
    ):
        evidence.read = lambda: read_with_origins(folder)
        compressed = Compressed(floats, options, steps=steps)
        if options.max_size is None:
            _require_change(source, compressed.report)
        models, compression = _write(compressed, folder, verify, steps, evidence)
        size = size_on_disk(folder)
    findings = [finding for model in models for finding in check_model(model)]
    return Report.of(models, destination, size, started, compression=compression, findings=findings)


def save_compressed(
    floats: list[Model],
    options: Compression,
    folder: Path,
    verify: bool,
    steps: Steps,
    evidence: Evidence,
    draft: Draft | None = None,
) -> tuple[list[Model], CompressionReport]:
    examples, quantized = (draft.examples(), draft.quantized) if draft else ([], None)
    compressed = Compressed(floats, options, examples, quantized, steps)
    return _write(compressed, folder, verify, steps, evidence)


def _require_change(source: PathLike, report: CompressionReport) -> None:
    """Nothing has been run yet, as there was no weight to calibrate."""
    if all(weight.reason for weight in report.weights):
        reasons = Counter(weight.reason for weight in report.weights)
        why = ", ".join(f"{reason}: {count}" for reason, count in reasons.most_common())
        raise PippinError(
            f"There is nothing to do: {source} has no weight to compress like this"
            f" ({why or 'none is large enough'})." + " Ask for fewer bits." * report.was_compressed
        )


def _write(
    compressed: Compressed, folder: Path, verify: bool, steps: Steps, evidence: Evidence
) -> tuple[list[Model], CompressionReport]:
    evidence.compressed = compressed
    if verify:
        compressed.measure()
    write_parts(compressed.models, folder, steps)
    if verify:
        compressed.verify(read_with_origins(folder))
    return compressed.models, compressed.report


def save_quantized(
    draft: Draft, path: Path, options: Options, steps: Steps
) -> tuple[Saved, CompressionReport]:
    """Stores a quantized source's own codes. They lose nothing, so the usual limit holds."""
    options = replace(options, compression=(request := Compression(DENSE)))
    compressed: Compressed

    def write(floats: Sequence[Model], folder: Path, steps: Steps) -> None:
        nonlocal compressed
        compressed = Compressed(floats, request, (), draft.quantized, steps)
        draft.write(compressed.models, folder, steps)

    saved = save(replace(draft, write=write), path, options, steps)
    if options.verify and LanguageModel.read(saved.models[0]):
        compressed.measure()
    return saved._replace(models=compressed.models), compressed.report


def verify_compressed(verifier: Verifier, folder: Path, options: Options, steps: Steps) -> None:
    """Holds a compressed package to the user's own limit, or on their samples to no collapse."""
    if options.tolerance is None:
        if options.samples is None:
            return
        verifier.tolerance = verifier.collapse
    given = [trial for trial in verifier.trials if trial.kind is Kind.GIVEN]
    with steps.step("Verifying the compressed package"):
        advice = "It matched before compression. Use more bits, or allow a larger tolerance."
        verifier.verify(read_with_origins(folder), advice, given)
