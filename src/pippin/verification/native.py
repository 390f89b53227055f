"""Runs a verifier's trials on Apple's own runtime, under each of some compute units."""

import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pippin.errors import Mismatch, PippinError
from pippin.package.metadata import ComputeUnits, Loading
from pippin.package.program import Model
from pippin.package.signature import Signatures
from pippin.runtime import mac
from pippin.verification.agreement import Agreement, LanguageAgreement, NativeRun
from pippin.verification.verifier import Trial, Verifier, without_emulation

if TYPE_CHECKING:
    from pippin.verification.timed_engine import TimedEngine


class NativeMismatch(Mismatch):
    """The package fails on Core ML, under the compute units that it recommends."""

    def __init__(self, runs: list[NativeRun], advice: str) -> None:
        super().__init__("\n".join(["The package fails on Core ML.", *map(str, runs), advice]))
        self.runs = runs


def why_not_native(parts: Sequence[Model]) -> str | None:
    if mac.is_mac() and mac.chosen_backend() == "portable":
        return "PIPPIN_BACKEND is portable"
    stored = (Signatures.read(part) for part in parts)
    if any(each.draws_noise for one in stored if one for each in one.functions.values()):
        return "the noise that it draws cannot be fixed"
    return mac.why_not_coreml(parts[0])


def unobserved(
    verifier: Verifier, parts: Sequence[Model], trials: Sequence[Trial] | None, **options: Any
) -> Agreement:
    """All the trials, where the choices that a package makes cannot be matched with PyTorch's."""
    *_, (_, agreement) = verifier.each(
        parts, without_emulation(trials or verifier.trials), **options
    )
    ops = (op for part in parts for each in part.functions.values() for op in each.block.walk())
    if isinstance(agreement, LanguageAgreement) and any(op.type == "topk" for op in ops):
        # Rounding may give a token another expert, so only the mean over a text can be judged.
        agreement.differences = [replace(x, peak_error=0) for x in agreement.differences]
    return agreement


def verify_natively(
    verifier: Verifier,
    parts: Mapping[Path, Model],
    advice: str,
    trials: Sequence[Trial] | None = None,
    other_units: Sequence[ComputeUnits] = (),
) -> Agreement:
    """The agreement under the recommended units, with a `NativeRun` for those and for each other.

    Raises:
        NativeMismatch: If it fails under the recommended units. Others may fail.
    """
    # These import the whole of coremltools, which takes seconds.
    from pippin.runtime.coreml import Compiled
    from pippin.verification.timed_engine import TimedEngine

    models, compiled = list(parts.values()), list(map(Compiled, parts))
    runs: list[NativeRun] = []
    agreements = []
    for units in dict.fromkeys([Loading.units(models[0]), *other_units]):
        run = NativeRun(units, is_recommended=not runs)
        runs.append(run)
        engines = {id(x): TimedEngine(c, x, units) for c, x in zip(compiled, models, strict=True)}
        if not _load(list(engines.values()), run):
            continue
        found = unobserved(verifier, models, trials, engine_for=lambda x, of=engines: of[id(x)])
        agreements.append(found)
        run.matches = found.matches
        run.detail = found.headline() if found.matches else str(found.worst)
        for engine in engines.values():
            for function, seconds in engine.seconds.items():
                before = run.call_seconds.get(function, 0)
                run.call_seconds[function] = before + statistics.median(seconds)
            # A plan takes as long as a load, and needs macOS 14.4.
            with suppress(PippinError):
                for processor, count in engine.placement().items() if other_units else ():
                    run.ops[processor] = run.ops.get(processor, 0) + count
    if not runs[0].matches:
        raise NativeMismatch(runs, advice)
    return replace(agreements[0], native=runs)


def _load(engines: Sequence["TimedEngine"], run: NativeRun) -> bool:
    try:
        for engine in engines:
            engine.compiled.path  # noqa: B018
            started = time.perf_counter()
            for function in engine.package.functions:
                engine.native(function)
            run.load_seconds += time.perf_counter() - started
    except PippinError as error:
        run.detail = " ".join(str(error).split())
    else:
        run.loads = True
    return run.loads


def also_natively(
    agreement: Agreement,
    verifier: Verifier,
    parts: Mapping[Path, Model],
    trials: Sequence[Trial] | None = None,
    other_units: Sequence[ComputeUnits] = (),
) -> None:
    """On a Mac, adds to the portable runtime's agreement how Core ML does on the same trials."""
    if reason := why_not_native(list(parts.values())):
        agreement.skipped[:0] = [f"Core ML, since {reason}"] * mac.is_mac()
    else:
        advice = (
            'It matches on the portable runtime. Try precision="float32", or set'
            " PIPPIN_BACKEND=portable to leave Core ML out."
        )
        agreement.native = verify_natively(verifier, parts, advice, trials, other_units).native
