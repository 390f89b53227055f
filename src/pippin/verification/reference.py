"""PyTorch's answers to a run of calls, and a package judged against them."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pippin.capture import nesting
from pippin.capture.state.unchanged import Snapshot, unchanged
from pippin.errors import Mismatch, PippinError
from pippin.isolation import patched_in_this_thread
from pippin.package.signature import Signature
from pippin.runtime import LoadedModel, Observer, calling
from pippin.runtime.plan import Ops
from pippin.sources.mapping import InFloat32
from pippin.verification.agreement import Agreement, Difference, compare
from pippin.verification.divergence import first_divergence
from pippin.verification.ties import nudges, without_ties

Outputs = dict[str, Tensor]


def _without_fast_path() -> AbstractContextManager[None]:
    """Export never takes `nn.TransformerEncoder`'s fast path, which zeroes padded positions."""
    return patched_in_this_thread(torch.backends.mha, "get_fastpath_enabled", lambda: False)


@dataclass(frozen=True)
class Call:
    entry: str
    module: nn.Module
    signature: Signature
    arguments: Callable[[], tuple[tuple[Any, ...], dict[str, Any]]]
    """Makes them anew each time, since a module may write to its arguments."""
    label: str
    fallback: "Call | None" = None
    is_required: bool = False
    """Whether it is an error for PyTorch to reject these arguments."""

    def inputs(self) -> dict[str, Any]:
        return calling.flatten(self.signature, *self.arguments())

    def answer(self) -> Outputs:
        """What PyTorch returns, by feature name."""
        args, kwargs = self.arguments()
        is_narrow = any(
            p.dtype in (torch.float16, torch.bfloat16) for p in self.module.parameters()
        )
        with torch.no_grad(), _without_fast_path(), InFloat32() if is_narrow else nullcontext():
            result = nesting.without_caches(self.module(*args, **kwargs))
        as_argument = Signature(
            parameters=["result"],
            arguments={"result": self.signature.result},
            result=self.signature.result,
        )
        try:
            outputs = calling.flatten(as_argument, [result], {})
        except PippinError as error:
            raise Mismatch(f"The model's result changes form from call to call: {error}") from None
        return {name: tensor.cpu().clone() for name, tensor in outputs.items()}


class Trial(NamedTuple):
    call: Call
    expected: Outputs

    def size(self) -> int:
        values = (*self.call.inputs().values(), *self.expected.values())
        return sum(value.numel() for value in values if isinstance(value, Tensor))


class Reference:
    """The calls share one state, in order. The modules are left as they were."""

    def __init__(
        self, calls: Sequence[Call], skipped: Sequence[str] = (), name: str = "PyTorch"
    ) -> None:
        self._name = name
        self.trials: list[Trial] = []
        self.ops: Ops = {}
        """The source's custom ops, which a partitioned package leaves to its caller."""
        self._skipped = list(skipped)
        self._modules = list({call.module: None for call in calls})
        self._nudged = functools.cache(self._answers_when_nudged)
        with unchanged(*self._modules):
            for call in calls:
                self._try(call)
        for call, expected in self.trials:
            if blank := [name for name, x in expected.items() if x.numel() and x.isnan().all()]:
                self._skipped.append(f"{blank[0]} on {call.label}, where PyTorch gives only NaN")

    def judge(self, package: LoadedModel, tolerance: float, stop_early: bool = False) -> Agreement:
        agreement = Agreement(
            tolerance, len(self.trials), skipped=self._skipped, against=self._name
        )
        state = package.make_state()
        for index, (call, expected) in enumerate(self.trials):
            try:
                outputs = package.entry(call.entry).run(call.inputs(), state)
            except PippinError as error:
                detail = f"fails to run ({str(error).rstrip('.')})"
                agreement.differences.append(
                    Difference("it", math.inf, math.inf, detail, call.label)
                )
                break
            for name, wanted in expected.items():
                found = compare(name, outputs[name], wanted)
                if found.excess > tolerance and (others := self._nudged(tolerance)):
                    nudged = [answers[index][name] for answers in others]
                    found = without_ties(found, outputs[name], wanted, nudged, tolerance)
                agreement.differences.append(replace(found, call=call.label))
            if stop_early and not agreement.matches:
                break
        return agreement

    def of_smallest_failure(self, agreement: Agreement) -> "Reference":
        """With only one call: the smallest of those that did not match."""
        failed = {each.call for each in agreement.differences if each.excess > agreement.tolerance}
        trials = [trial for trial in self.trials if trial.call.label in failed] or self.trials
        smallest = Reference([min(trials, key=Trial.size).call], name=self._name)
        smallest.ops = self.ops
        return smallest

    def observe(self, package: LoadedModel, observer: Observer) -> None:
        """Shows `observer` every op of every call."""
        state = package.make_state()
        for call, _ in self.trials:
            package.entry(call.entry).run(call.inputs(), state, observer)

    def mismatch(self, package: LoadedModel, agreement: Agreement, advice: str) -> Mismatch:
        """The error for a package that does not match. Its ops must have their origins."""
        worst = agreement.worst
        message = f"The package does not match {self._name}: {worst}."
        labels = [call.label for call, _ in self.trials]
        module = self._locate(package, labels.index(worst.call), agreement.tolerance)
        if module is not None:
            message += f" They first part in {module or 'the top-level module'}."
        return Mismatch(f"{message} {advice}")

    def _locate(self, package: LoadedModel, index: int, tolerance: float) -> str | None:
        *earlier, (call, _) = self.trials[: index + 1]
        state = package.make_state()

        def run(which: Call, observer: Observer | None = None) -> None:
            package.entry(which.entry).run(which.inputs(), state, observer)

        with unchanged(*self._modules):
            try:
                for before, _ in earlier:
                    before.answer()
                    run(before)
                return first_divergence(
                    call.module, call.answer, functools.partial(run, call), tolerance
                )
            except PippinError:
                return None

    def _try(self, call: Call) -> None:
        before = Snapshot(call.module)
        try:
            self.trials.append(Trial(call, call.answer()))
        except Mismatch:
            raise
        except Exception as error:  # The user's code may reject made-up inputs in any way.
            before.restore()
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            if call.is_required:
                raise PippinError(f"PyTorch itself fails on {call.label} ({reason}).") from error
            if call.fallback:
                self._try(call.fallback)
            else:
                self._skipped.append(f"{call.label}, which PyTorch rejects ({reason})")

    def _answers_when_nudged(self, tolerance: float) -> list[list[Outputs]]:
        runs = []
        for mode in nudges(tolerance):
            # A nudged index may be out of range. That run then excuses nothing.
            with suppress(Exception), unchanged(*self._modules), mode:
                runs.append([call.answer() for call, _ in self.trials])
            if not mode.has_nudged:
                return []
        return runs
