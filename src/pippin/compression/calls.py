"""Any other model is run on the user's inputs, or on random ones like its examples."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from pippin import runtime
from pippin.compression.loss import Outputs, SignalLoss, signal_loss
from pippin.compression.recording import Recorder
from pippin.compression.workload import MOST_ROWS, Workload
from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.package.pipelines import before_suppression
from pippin.package.program import Model
from pippin.progress import Steps
from pippin.runtime import Observer, features
from pippin.runtime.model import entry_of
from pippin.runtime.samples import listed, read_call

_FEWEST_CALLS, _MOST_CALLS = 2, 64
_STEADY_VALUES = 4096
_HELD_OUT_SHARE = 5
_BRIEF_CALLS = 8
_CALIBRATION_SEED, _HELD_OUT_SEED = 0, 1


class Call(NamedTuple):
    entry: str
    inputs: dict[str, torch.Tensor]


class CallWorkload(Workload):
    """Calls run in order on one state, so that a stateful model sees a stream."""

    def __init__(
        self, models: Sequence[Model], given: Iterable[Any] | None, examples: Iterable[Any]
    ) -> None:
        super().__init__(models)
        if len(models) > 1:
            raise PippinError("These packages are not one language model. Compress each by itself.")
        if isinstance(given, str):
            raise PippinError("This is not a language model, so calibrate it on inputs, not text.")
        loaded = runtime.from_model(models[0])
        self._examples = [_call(loaded, example) for example in examples]
        self._given: list[Call] = []
        self._kept: list[Call] = []
        self.calibrated_on = ""
        self.measured_on = "the examples and random inputs like them"
        if given is not None:
            self._split([_call(loaded, item) for item in listed(given)])
        elif not self._examples:
            entries = dict.fromkeys(map(entry_of, models[0].functions))
            self._examples = [_made_up(loaded.entry(entry), entry) for entry in entries]
            self.measured_on, self.headroom = "made-up inputs", None
            # Noise can stand in for a picture or a sound, but ones cannot for tokens.
            values = (value for call in self._examples for value in call.inputs.values())
            if all(each.is_floating_point() for each in values):
                self.calibrated_on = "made-up inputs"
        else:
            self.headroom = 2.0
            if any(_varies(value) for call in self._examples for value in call.inputs.values()):
                self.calibrated_on = "random inputs like the examples"

    def calibrate(self, recorder: Recorder, rows: int, steps: Steps) -> None:
        calls = self._given or list(islice(self._draws(_CALIBRATION_SEED), _MOST_CALLS))
        recorder.rows_per_call = max(1, MOST_ROWS // len(calls)) if self._given else rows // 4
        results = _run(recorder.models, calls, recorder)
        for done, _ in enumerate(steps.each("Recording activations", results, len(calls)), 1):
            if not self._given and done >= len(self._examples) and recorder.typical_count >= rows:
                break

    def outputs(
        self, models: Sequence[Model], brief: bool = False, observer: Observer | None = None
    ) -> Outputs:
        return list(_run(models, self._held_out[: _BRIEF_CALLS if brief else None], observer))

    def loss(self, found: Outputs) -> SignalLoss:
        return signal_loss(self.expected[: len(found)], found)

    def _split(self, calls: list[Call]) -> None:
        if not calls:
            raise PippinError(
                "There are no calibration inputs. Give some, or leave the option out."
            )
        held = min(len(calls) // _HELD_OUT_SHARE or len(calls) > 1, _MOST_CALLS)
        self._given, self._kept = calls[: len(calls) - held], calls[len(calls) - held :]
        if held:
            entries = {call.entry for call in self._kept}
            self._kept += [call for call in self._examples if call.entry not in entries]
        self._examples = self._examples or calls
        self.calibrated_on = f"{len(self._given)} of the inputs given"
        self.measured_on = f"the {held:d} held out" if held else "random inputs like it"

    @cached_property
    def _held_out(self) -> list[Call]:
        if self._kept:
            return self._kept
        (first,) = _run(self.models, self._examples[:1])
        smallest = min((output.numel() for output in first.values()), default=1)
        count = min(max(math.ceil(_STEADY_VALUES / (smallest or 1)), _FEWEST_CALLS), _MOST_CALLS)
        unseen = [] if self._given else self._examples
        return [*unseen, *islice(self._draws(_HELD_OUT_SEED), max(0, count - len(unseen)))]

    def _draws(self, seed: int) -> Iterator[Call]:
        random = torch.Generator().manual_seed(seed)
        for entry, inputs in cycle(self._examples):
            yield Call(entry, {name: _like(value, random) for name, value in inputs.items()})


def _run(
    models: Sequence[Model], calls: Iterable[Call], observer: Observer | None = None
) -> Iterator[dict[str, torch.Tensor]]:
    loaded = runtime.from_model(before_suppression(models[0]))
    state = loaded.make_state()
    for entry, inputs in calls:
        try:
            results = loaded.entry(entry).run(inputs, state, observer)
        except PippinError as error:
            raise PippinError(
                f"{error} Compression runs the model to calibrate and measure it. Give inputs that"
                ' it takes as calibration, or use the method "round" without verification.'
            ) from None
        tensors = {
            name: torch.tensor(list(value.values())) if isinstance(value, Mapping) else value
            for name, value in results.items()
            if isinstance(value, Mapping | torch.Tensor)
        }
        # A label or an index has no useful distance, so it counts only if there is nothing else.
        yield {name: each for name, each in tensors.items() if each.is_floating_point()} or tensors


def _call(loaded: runtime.LoadedModel, item: Any) -> Call:
    try:
        given = (item.inputs, [item.entry]) if isinstance(item, Call) else (item,)
        entry, inputs = read_call(loaded, *given)
        return Call(entry, features.to_tensors(inputs, loaded.entry(entry).interface.inputs))
    except PippinError as error:
        raise PippinError(f"A calibration input does not fit the model. {error}") from None


def _made_up(model: runtime.LoadedModel, entry: str) -> Call:
    random = torch.Generator().manual_seed(_HELD_OUT_SEED)

    def value(feature: Feature) -> torch.Tensor:
        if feature.kind == "image":
            return torch.randint(256, feature.shape, generator=random)
        if feature.dtype.is_float and "mask" not in feature.name.lower():
            return torch.randn(feature.shape, generator=random)
        # One is a fair token, position, length or mask.
        return torch.ones(feature.shape)

    takes = [
        each for each in model.interface.inputs if each.kind != "scalar" or each.default is None
    ]
    return Call(entry, features.to_tensors({each.name: value(each) for each in takes}, takes))


def _varies(value: torch.Tensor) -> bool:
    """Not so for a mask or a length, which random values would make meaningless."""
    return len(value.unique()) > 2


def _like(value: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    if not _varies(value):
        return value
    if value.is_floating_point():
        return value.flatten()[torch.randint(value.numel(), value.shape, generator=random)]
    low, high = (int(extreme) for extreme in value.aminmax())
    return torch.randint(low, high + 1, value.shape, generator=random).to(value.dtype)
