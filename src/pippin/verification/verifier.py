"""Runs a package through trials. Each kind of model supplies the trials and the metric."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

from pippin.errors import Mismatch, PippinError
from pippin.lowering.passes.plan import LARGEST_HALF
from pippin.package.program import Model
from pippin.runtime import Observer
from pippin.runtime.debugging import NonFiniteTracker
from pippin.runtime.neural_engine import largest_result
from pippin.runtime.tensors import Int32Overflow
from pippin.verification.agreement import Agreement, Difference, Kind
from pippin.verification.ranges import Gauge


@dataclass(eq=False)
class Trial:
    """Calls that are made in order, from a fresh state."""

    title: str
    """What the report calls it. Trials may share one."""
    kind: Kind
    cost: int
    """About how many values it computes."""
    is_emulated: bool = field(default=False, kw_only=True)
    """Whether the package runs with the Neural Engine's reported numerics."""
    may_flush: bool = field(default=False, kw_only=True)
    """Whether the answer to an extreme input may lose its subnormal values."""
    inputs_key: object = field(default_factory=object, kw_only=True)
    """The same for a trial and its emulated copy."""


T = TypeVar("T", bound=Trial)


def without_emulation(trials: Sequence[T]) -> list[T]:
    """Each trial once, whether or not it has an emulated copy."""
    plain = (replace(each, is_emulated=False, may_flush=False) for each in trials)
    return list({each.inputs_key: each for each in plain}.values())


class Verifier(ABC, Generic[T]):
    trials: list[T]
    collapse: ClassVar[float]
    """The tolerance past which the outputs are those of another model."""
    noticeable: ClassVar[float] = 2
    """The multiple of the tolerance from which emulation has shown harm."""

    def __init__(self, load: Callable[..., Any], tolerance: float) -> None:
        """`load` makes models runnable. It takes the options of `from_model`."""
        self._load = load
        self.tolerance = tolerance
        self.failure: tuple[Sequence[Model], T, Agreement] | None = None
        """What the last `mismatch` was about."""

    @abstractmethod
    def _agreement(self) -> Agreement:
        """One with no trial in it yet."""

    @abstractmethod
    def _run(self, trial: T, package: Any, observer: Observer | None) -> Any:
        """The package's answers."""

    @abstractmethod
    def _measure(self, trial: T, package: Any, answers: Any, agreement: Agreement) -> None:
        """Adds how the answers differ from the source's."""

    @abstractmethod
    def _explain(self, trial: T, package: Any, worst: Difference) -> str:
        """A sentence on where the two part, if that can be found."""

    @abstractmethod
    def _module_errors(self, trial: T, package: Any, step: int) -> dict[str, float]:
        """Empty if the source is not at hand."""

    def add_emulation(self, repeats_all: bool, may_flush: bool) -> None:
        """Has each trial run under emulation. Made-up ones run only so, unless `repeats_all`."""
        plain = [each for each in self.trials if repeats_all or each.kind is Kind.GIVEN]
        plain = plain or self.trials[:1]
        emulated = [replace(each, is_emulated=True, may_flush=may_flush) for each in self.trials]
        # The first shows soonest whether the package must be written again.
        self.trials = [*plain[:1], *emulated[:1], *plain[1:], *emulated[1:]]

    def is_harmed_by_emulation(self, agreement: Agreement) -> bool:
        """Whether real inputs come out several times worse under it, and noticeably so."""
        given = [found for found in agreement.differences if found.kind is Kind.GIVEN]
        plain, emulated = (
            max((found.drift for found in given if found.is_emulated == which), default=0)
            for which in (False, True)
        )
        return emulated > max(2 * plain, self.tolerance * self.noticeable)

    def _package(self, models: Sequence[Model], is_emulated: bool, **options: Any) -> Any:
        """With `options`, which name another engine, nothing is emulated."""
        return self._load(models, **options or ({"emulate": "ane"} if is_emulated else {}))

    def each(
        self,
        models: Sequence[Model],
        trials: Sequence[T] | None = None,
        gauge: Gauge | None = None,
        **options: Any,
    ) -> Iterator[tuple[T, Agreement]]:
        """Each trial once it has run, with the agreement so far. `gauge` sees every value."""
        load = functools.lru_cache(2)(functools.partial(self._package, models, **options))
        agreement = self._agreement()
        for trial in self.trials if trials is None else trials:
            package, first = load(trial.is_emulated), len(agreement.differences)
            observer = gauge.observer(trial.kind, trial.is_emulated) if gauge else None
            try:
                answers = self._run(trial, package, observer)
            except PippinError as error:
                detail = f"fails to run ({str(error).rstrip('.')})"
                failure = Difference("it", math.inf, math.inf, detail, trial.title, trial.kind)
                overflows = isinstance(error, Int32Overflow)
                agreement.differences.append(replace(failure, overflows_int32=overflows))
            else:
                self._measure(trial, package, answers, agreement)
            found = agreement.differences[first:]
            agreement.differences[first:] = [
                replace(x, is_emulated=trial.is_emulated) for x in found
            ]
            if found and trial.title not in agreement.inputs:
                agreement.inputs.append(trial.title)
            yield trial, agreement

    def verify(
        self, models: Sequence[Model], advice: str, trials: Sequence[T] | None = None
    ) -> Agreement:
        """Raises `Mismatch`, ending with `advice`, at the first trial that fails."""
        agreement = self._agreement()
        for trial, agreement in self.each(models, trials):
            if not agreement.matches:
                raise self.mismatch(models, trial, agreement, advice)
        return agreement

    def survey(self, models: Sequence[Model], trials: Sequence[T], gauge: Gauge) -> None:
        """Only shows `gauge` the values."""
        self.observe(models, trials, lambda trial: gauge.observer(trial.kind))

    def observe(
        self, models: Sequence[Model], trials: Sequence[T], observer_for: Callable[[T], Observer]
    ) -> None:
        """Runs each trial once, with nothing emulated or compared."""
        package = self._load(models)
        for trial in without_emulation(trials):
            with suppress(PippinError):  # Comparing reports it.
                self._run(trial, package, observer_for(trial))

    def errors_by_module(self, models: Sequence[Model], trial: T, step: int) -> dict[str, float]:
        """As `module_errors`, for one call of a trial."""
        return self._module_errors(trial, self._package(models, trial.is_emulated), step)

    def mismatch(
        self, models: Sequence[Model], trial: T, agreement: Agreement, advice: str
    ) -> Mismatch:
        """The error for a trial that failed. The ops must have their origins."""
        self.failure = models, trial, agreement
        package, worst = self._package(models, trial.is_emulated), agreement.worst
        try:
            cause = self._overflow(models, trial, package) if math.isinf(worst.error) else ""
            cause = cause or self._explain(trial, package, worst)
        except PippinError:
            cause = ""
        if worst.overflows_int32:
            advice = (
                "Core ML's integers have 32 bits, and a device would not report this. Compute the"
                " value as a float, or clamp what it is made from."
            )
        limit = f"the limit is {self.tolerance * worst.allowance:g}"
        head = f"The package does not match {agreement.against}: {worst}"
        head += f"; {limit}." if math.isfinite(worst.drift) else "."
        return Mismatch(" ".join(filter(None, (head, cause, advice))))

    def _overflow(self, models: Sequence[Model], trial: T, package: Any) -> str:
        tracker = NonFiniteTracker(models)
        self._run(trial, package, tracker)
        if (found := tracker.cause()) is None or not found.is_half:
            return ""
        limit = (trial.is_emulated and largest_result(found.operation)) or LARGEST_HALF
        return (
            f"They first part in {found.operation.origin.module or 'the top-level module'}, where"
            f" `{found.operation.type}` gives inf or NaN: float16 there ends at {limit:.0f}."
        )
