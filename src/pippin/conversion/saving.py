"""The one way from a draft to a saved file: plan, write, verify, and plan again if need be."""

from pathlib import Path
from typing import NamedTuple

from pippin.conversion.draft import Draft
from pippin.conversion.options import Options
from pippin.errors import Mismatch
from pippin.lowering import Caution
from pippin.package.atomic import discard
from pippin.package.program import Model
from pippin.progress import Steps
from pippin.verification.agreement import Agreement
from pippin.verification.planner import Planner
from pippin.verification.ranges import Gauge
from pippin.verification.verifier import Verifier

_IN_FLOAT32 = (
    "It differs in float32 too. Look there for code that torch.export cannot see, such as"
    " randomness or Python state; if there is none, this is a fault in Pippin."
)
_IN_FLOAT16 = 'With precision="auto", what float16 cannot hold stays in float32.'
_ON_NEURAL_ENGINE = "The ane layout computes only in float16. Use the gpu layout."


class Saved(NamedTuple):
    models: list[Model]
    kept_in_float32: list[str]
    verifier: Verifier | None = None
    agreement: Agreement | None = None


def planner_for(draft: Draft, options: Options) -> Planner:
    fixed = {"float16": Caution.CERTAIN, "float32": Caution.EVERYTHING}

    def decorate(model: Model) -> None:
        model.author, model.license = options.author, options.license
        model.description, model.version = options.description, options.version
        draft.decorate(model)

    caution = fixed.get(options.precision, draft.caution)
    return Planner(draft.parts, caution, decorate, will_compress=bool(options.compression))


def save(draft: Draft, path: Path | None, options: Options, steps: Steps) -> Saved:
    """Writes to a staged path, and verifies the bytes that were written.

    With no path, the models are verified in memory, to be compressed and written later.
    """
    planner, verifier = planner_for(draft, options), None
    verifies = options.verify or draft.needs_verifying
    adapts = verifies and options.precision == "auto" and draft.caution > Caution.CERTAIN
    while True:
        models = planner.models()
        try:
            if path:
                discard(path)
                draft.write(models, path, steps)
        except Mismatch:
            if adapts and planner.keep_unfit_weights():
                continue
            raise
        agreement = None
        if verifies:
            saved = draft.read(path) if path else models
            with steps.step("Verifying against PyTorch"):
                verifier = verifier or draft.verifier(saved)
                if adapts and not planner.plan.is_full:
                    if not (agreement := _verify_or_replan(saved, verifier, planner)):
                        continue
                else:
                    advice = _IN_FLOAT16 if options.precision == "float16" else _ON_NEURAL_ENGINE
                    agreement = verifier.verify(
                        saved, _IN_FLOAT32 if planner.plan.is_full else advice
                    )
        kept = planner.kept_in_float32() if options.precision == "auto" else []
        return Saved(models, kept, verifier, agreement)


def _verify_or_replan(
    models: list[Model], verifier: Verifier, planner: Planner
) -> Agreement | None:
    """None if the planner has had to change its plan."""
    gauge, agreement = Gauge.of_growth(models), None
    for trial, agreement in verifier.each(models, gauge=gauge):
        drifts = planner.score(agreement) > 1
        is_suspect = (
            drifts or gauge.is_crowded or (planner.is_small and trial is verifier.trials[0])
        )
        if is_suspect and planner.make_room(verifier, trial):
            return None
        if drifts:
            planner.stop_drift(verifier, trial)
            return None
        gauge.peaks.clear()
    return agreement
