"""Verifies a module's package: PyTorch's answers to runs of calls, and a package's beside them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from pippin.capture.state.unchanged import Snapshot, unchanged
from pippin.errors import Mismatch, PippinError, summary
from pippin.lowering.passes.plan import SMALLEST_HALF
from pippin.package.pipelines import final_suppression
from pippin.package.program import Model
from pippin.runtime import LoadedModel, Observer
from pippin.verification.agreement import PEAK_ALLOWANCE, SMALL_MODEL, Agreement, Difference, Kind
from pippin.verification.calls import Call, Outputs
from pippin.verification.detections import detection_difference, unsuppressed
from pippin.verification.divergence import first_divergence, module_errors
from pippin.verification.labels import label_differences
from pippin.verification.metrics import COLLAPSED_ERROR, SMALLEST_SCALE, Comparison
from pippin.verification.pieces import joined_pieces
from pippin.verification.quick_layers import quick_layers
from pippin.verification.runs import Run
from pippin.verification.samples import QUIETER
from pippin.verification.ties import (
    Jitter,
    Nudged,
    Requantized,
    RoundedLayers,
    is_unstable,
    within_noise,
    without_sensitive,
    without_ties,
)
from pippin.verification.verifier import Verifier

Answers = dict[int, Outputs]
"""By the place of the call in its run."""

# An output no larger than this holds many values that the Neural Engine flushes to zero.
_NEAR_SUBNORMAL = 16 * SMALLEST_HALF


class CallVerifier(Verifier[Run]):
    """The modules are left as they were."""

    collapse = COLLAPSED_ERROR

    def __init__(
        self,
        runs: Sequence[Run],
        load: Callable[..., LoadedModel],
        tolerance: float,
        skipped: Sequence[str] = (),
        against: str = "PyTorch",
        is_strict: bool = False,
    ) -> None:
        """With `is_strict`, not even a large model's most sensitive elements are left out."""
        super().__init__(load, tolerance)
        self._against, self._skipped = against, list(skipped)
        self._modules = list({call.module: None for run in runs for call in run.calls})
        weights = {weight for module in self._modules for weight in module.parameters()}
        self._is_large = sum(weight.numel() for weight in weights) > SMALL_MODEL
        self._is_strict = is_strict
        self._pieces = functools.lru_cache(8)(joined_pieces)
        self._perturbed: dict[tuple[object, type], list[Answers | None]] = {}
        snapshot = Snapshot(*self._modules)
        for run in runs:
            try:
                with quick_layers():
                    self._answer(run)
            finally:
                snapshot.restore()
        self.trials = [run for run in runs if run.expected]

    def require_answers(self, package: Model) -> None:
        """Raises `Mismatch` for an output that was empty or NaN on every call."""
        interfaces = (each.interface for each in package.functions.values())
        always_empty = {each.name for one in interfaces for each in one.outputs if 0 in each.shape}
        is_seen: dict[tuple[str, str], bool] = {}
        for run in self.trials:
            for at, outputs in run.expected.items():
                for name in outputs.keys() - always_empty:
                    key = run.calls[at].entry, name
                    is_blank = bool(outputs[name].isnan().all())
                    is_seen[key] = is_seen.get(key) or not (is_blank or _is_left_out(run, outputs))
                    if is_blank and outputs[name].numel() and run.kind is Kind.GIVEN:
                        where = f"{name} on {run.calls[at].label}"
                        self._skipped.append(f"{where}, where {self._against} gives only NaN")
        if blank := [name for (_, name), seen in is_seen.items() if not seen]:
            raise Mismatch(
                f"Nothing could be compared: {self._against} gives an empty or NaN {blank[0]} on"
                " every input tried. Give inputs on which it has values, as the example or as"
                " samples."
            )

    def _agreement(self) -> Agreement:
        return Agreement(self.tolerance, self._against, skipped=list(self._skipped))

    def _run(self, trial: Run, package: LoadedModel, observer: Observer | None) -> Answers:
        state, answers = package.make_state(), {}
        if package.backend != "coreml":
            trial.stops_at = None
        for at, call in enumerate(trial.calls[: trial.stops_at]):
            is_compared = at in trial.expected
            try:
                # A partitioned package may leave its draws to PyTorch.
                with call.noise():
                    outputs = package.entry(call.entry).run(
                        call.inputs() | unsuppressed(package.package),
                        state,
                        observer if is_compared else None,
                    )
            except PippinError:
                # PyTorch may drop a write past the end of a full cache, where a package stops.
                if trial.is_long and at > 1 and package.backend != "coreml":
                    trial.stops_at = at
                    break
                raise
            if is_compared:
                answers[at] = outputs
        return answers

    def _measure(
        self, trial: Run, package: LoadedModel, answers: Answers, agreement: Agreement
    ) -> None:
        is_compressed = package.package.is_compressed
        for at, outputs in answers.items():
            call, expected = trial.calls[at], trial.expected[at]
            label = call.label + (f", call {at + 1} of a run" if len(trial.calls) > 1 else "")
            if _is_left_out(trial, expected):
                continue
            agreement.calls += 1
            if stage := final_suppression(package.package):
                nudged = (x[at] for x in self._answers_when_perturbed(trial, Nudged) if at in x)
                found = detection_difference(stage, outputs, expected, self._limit(trial), nudged)
                agreement.differences.append(replace(found, call=label, kind=trial.kind))
                continue
            function = package.package.functions[
                package.entry(call.entry).function_for(call.inputs())
            ]
            is_natural = trial.kind.is_natural
            if is_natural:
                labels = label_differences(function, outputs, expected)
                agreement.differences += (replace(x, call=label, kind=trial.kind) for x in labels)
            for name, wanted in expected.items():
                comparison = Comparison(
                    name,
                    wanted,
                    self._pieces(function).get(name),
                    others=list(self._like(call, name)) if is_natural else (),
                    is_fine=is_natural and not is_compressed,
                    smallest_scale=SMALLEST_SCALE / (1 if is_natural else QUIETER),
                )
                found = comparison.difference(outputs[name])
                found = replace(found, kind=trial.kind, is_emulated=trial.is_emulated)
                if (found.excess if self._is_large else found.drift) > self.tolerance:
                    found = self._excused(found, comparison, outputs[name], trial, at)
                is_faint = _is_faint(wanted, _NEAR_SUBNORMAL if trial.may_flush else SMALLEST_HALF)
                kind = Kind.MEANINGLESS if not is_natural and is_faint else trial.kind
                agreement.differences.append(replace(found, call=label, kind=kind, step=at))

    def _limit(self, run: Run) -> float:
        """The drift that matters. A small model's precision is planned with no allowance."""
        return self.tolerance * (run.kind.allowance if self._is_large else 1)

    def _excused(
        self, found: Difference, comparison: Comparison, actual: Tensor, run: Run, at: int
    ) -> Difference:
        """Leaves out what PyTorch itself would change if its arithmetic rounded otherwise."""

        def perturbed(mode: type, most: int | None = None) -> list[Tensor]:
            answers = itertools.islice(self._answers_when_perturbed(run, mode), most)
            return [each[at][found.output] for each in answers if at in each]

        if actual.is_floating_point() and math.isfinite(found.drift):
            if (rest := within_noise(found, comparison, perturbed(Requantized))).noise:
                return rest
            least = PEAK_ALLOWANCE * self._limit(run)
            # More runs only excuse more, so the first often settles it.
            for most in (1, None):
                rounded = perturbed(RoundedLayers, most)
                rest = without_sensitive(found, comparison, actual, rounded, least)
                if rest.drift <= self._limit(run):
                    return rest
        is_made_up = run.calls[at].kind is not Kind.GIVEN
        if is_made_up and is_unstable(comparison, actual, perturbed(Jitter), self.tolerance):
            return Difference(found.output, 0, 0)
        nudged = perturbed(Nudged)
        return without_ties(found, comparison, actual, nudged, self.tolerance, run.kind.is_natural)

    def _explain(self, trial: Run, package: LoadedModel, worst: Difference) -> str:
        module = first_divergence(self._module_errors(trial, package, worst.step), self.tolerance)
        return "" if module is None else f"They first part in {module or 'the top-level module'}."

    def _module_errors(self, trial: Run, package: LoadedModel, step: int) -> dict[str, float]:
        *earlier, call = trial.calls[: step + 1]
        state = package.make_state()

        def run(which: Call, observer: Observer | None = None) -> None:
            package.entry(which.entry).run(which.inputs(), state, observer)

        with unchanged(*self._modules):
            for before in earlier:
                before.answer()
                run(before)
            return module_errors(call.module, call.answer, functools.partial(run, call))

    def _like(self, call: Call, name: str) -> Iterator[Tensor]:
        for run in self.trials:
            for at, outputs in run.expected.items() if run.kind.is_natural else ():
                if run.calls[at].entry == call.entry:
                    yield outputs[name]

    def _answer(self, run: Run) -> None:
        """Fills in PyTorch's answers, and drops the calls that it rejects."""
        accepted: list[Call] = []
        for first in run.calls:
            before = Snapshot(first.module) if len(run.calls) > 1 and not run.is_long else None
            for call in filter(None, (first, first.fallback)):
                try:
                    outputs = call.answer()
                except Mismatch:
                    raise
                except Exception as error:  # The user's code may reject inputs in any way.
                    reason = summary(error)
                    if call.kind is Kind.GIVEN:
                        message = f"PyTorch itself fails on {call.label} ({reason})."
                        raise PippinError(message) from error
                    if before:
                        before.restore()
                else:
                    # Of a long run, the last call and those at powers of two are kept.
                    if run.is_long and len(accepted).bit_count() > 1:
                        del run.expected[len(accepted) - 1]
                    run.expected[len(accepted)] = outputs
                    accepted.append(call)
                    break
            else:
                if run.is_long:
                    run.title = f"a run of {len(accepted)} calls"
                    break
                note = f"{first.label}, which PyTorch rejects ({reason})"
                self._skipped += [note] * (first.kind.is_natural and note not in self._skipped)
        run.calls = accepted

    def _answers_when_perturbed(self, run: Run, mode: Any) -> Iterator[Answers]:
        """Each is computed when first asked for. None of them, if the mode changes nothing."""
        if mode is RoundedLayers and (self._is_strict or not self._is_large):
            return
        known = self._perturbed.setdefault((run.inputs_key, mode), [])
        for at, each in enumerate(mode.series(self.tolerance)):
            if at == len(known):
                answers: Answers = {}
                # A nudged index may be out of range. That run then excuses nothing.
                with suppress(Exception):
                    answers = self._answer_again(run, each)
                known.append(answers if each.has_acted else None)
            if (found := known[at]) is None:
                return
            yield found

    def _answer_again(self, run: Run, mode: AbstractContextManager) -> Answers:
        with unchanged(*self._modules), mode:
            answers = ((at, call.answer()) for at, call in enumerate(run.calls))
            return {at: outputs for at, outputs in answers if at in run.expected}


def _is_faint(values: Tensor, least: float) -> bool:
    """Whether float16 cannot tell them well from zero."""
    return bool(values.is_floating_point() and values.any() and values.abs().max() < least)


def _is_left_out(run: Run, expected: Outputs) -> bool:
    """Past a NaN or a pole, PyTorch's answer to an extreme input shows nothing."""
    floats = (x for x in expected.values() if x.is_floating_point() and not run.kind.is_natural)
    return any((x.isnan() | x.isposinf()).any() for x in floats)
