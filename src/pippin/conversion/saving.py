"""The one way from a draft to a saved file: plan, write, verify, and plan again if need be."""

import math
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
from pippin.verification.ranges import Gauge, allows_neural_engine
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
        model.user_metadata.update(options.metadata or {})
        draft.decorate(model)

    caution = fixed.get(options.precision, draft.caution)
    return Planner(draft.parts, caution, decorate, will_compress=bool(options.compression))


def save(draft: Draft, path: Path | None, options: Options, steps: Steps) -> Saved:
    """Writes to a staged path, and verifies the bytes that were written.

    With no path, the models are verified in memory, to be compressed and written later.
    """
    planner, verifier = planner_for(draft, options), None
    verifies = options.verify or draft.needs_verifying
    while True:
        models = planner.models()
        try:
            if path:
                discard(path)
                draft.write(models, path, steps)
        except Mismatch:
            if verifies and planner.may_widen and planner.keep_unfit_weights():
                continue
            raise
        agreement = None
        if verifies:
            saved = draft.read(path) if path else models
            with steps.step("Verifying against PyTorch"):
                if verifier is None:
                    verifier = draft.verifier(saved)
                    if allows_neural_engine(saved) and not planner.plan.is_full:
                        verifier.add_emulation(planner.is_small, options.precision == "float16")
                if not (agreement := _verify_or_replan(saved, verifier, planner, options)):
                    continue
        kept = planner.kept_in_float32() if options.precision == "auto" else []
        return Saved(models, kept, verifier, agreement)


def _verify_or_replan(
    models: list[Model], verifier: Verifier, planner: Planner, options: Options
) -> Agreement | None:
    """None if the planner has had to change its plan. Raises `Mismatch` if it has no cure."""
    if planner.plan.is_full:
        return verifier.verify(models, _IN_FLOAT32)
    measures_room = options.precision == "auto"
    # A large model's cure then needs no further run.
    sees_all = measures_room and not (planner.is_small or planner.plan.shifts)
    gauge, agreement = Gauge.of_growth(models if measures_room else [], sees_all), None
    for trial, agreement in verifier.each(models, gauge=gauge):
        drifts = planner.score(agreement) > 1
        is_harmed = trial.is_emulated and (drifts or verifier.is_harmed_by_emulation(agreement))
        is_in_range = not gauge.is_crowded and math.isfinite(agreement.worst.drift)
        if is_harmed and is_in_range and planner.expand_activations(verifier, trial):
            return None
        is_first = planner.is_small and planner.may_widen and trial is verifier.trials[0]
        is_suspect = measures_room and (drifts or gauge.is_crowded or is_first)
        is_sound = not (drifts or planner.is_small or gauge.has_overflowed)
        if is_sound and is_suspect and planner.make_room_in(models, gauge, verifier, trial):
            return None
        if is_suspect and planner.make_room(verifier, trial):
            return None
        if is_harmed and planner.expand_activations(verifier, trial):
            return None
        if drifts and planner.may_widen:
            planner.stop_drift(verifier, trial)
            return None
        if drifts:
            advice = _ON_NEURAL_ENGINE if measures_room else _IN_FLOAT16
            raise verifier.mismatch(models, trial, agreement, advice)
        gauge.clear()
    return agreement
