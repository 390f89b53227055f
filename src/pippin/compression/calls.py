"""Any other model is run on the user's inputs, on realistic ones, or on noise like its examples."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import registered_extensions

from pippin import runtime
from pippin.compression.loss import Outputs, SignalLoss, signal_loss
from pippin.compression.realistic import realistic_inputs
from pippin.compression.recording import Recorder
from pippin.compression.tasks import TaskScore, task_score
from pippin.compression.workload import MOST_ROWS, Workload, hold_out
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
_BRIEF_CALLS = 8
_CALIBRATION_SEED, _HELD_OUT_SEED = 0, 1


class Call(NamedTuple):
    entry: str
    inputs: dict[str, Any]


class Sample(NamedTuple):
    """A real call that the user gave to verify on, in any form."""

    item: Any


class CallWorkload(Workload):
    """Calls run in order on one state, so that a stateful model sees a stream."""

    def __init__(
        self, models: Sequence[Model], given: Iterable[Any] | None, examples: Iterable[Any]
    ) -> None:
        """`examples` are a `Call` of each entry point, if any is known, and any `Sample`s."""
        super().__init__(models)
        if len(models) > 1:
            raise PippinError("These packages are not one language model. Compress each by itself.")
        loaded = self._loaded = runtime.from_model(models[0])
        entries = dict.fromkeys(map(entry_of, [*loaded.functions, *models[0].functions]))
        known = ((entry, realistic_inputs(loaded.entry(entry))) for entry in entries)
        self._realistic = {entry: inputs for entry, inputs in known if inputs}
        examples = list(examples)
        self._examples = [_call(loaded, each) for each in examples if isinstance(each, Call)]
        self._given: list[Call] = []
        self._kept = [_call(loaded, each.item) for each in examples if isinstance(each, Sample)]
        """Real calls that calibration does not see."""
        self.calibrated_on = ""
        self.measured_on = "the examples and random inputs like them"
        if given is not None:
            self._split([call for item in listed(given) for call in self._read(item)])
            return
        if not self._examples:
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
        if kinds := self._realistic.values():
            self.calibrated_on = " and ".join(dict.fromkeys(each.calibrated_on for each in kinds))
            self.measured_on = " and ".join(dict.fromkeys(each.measured_on for each in kinds))
            self.headroom = 2.0 if all(each.is_real for each in kinds) else self.headroom
        if self._kept:
            self.measured_on = "the samples"

    def calibrate(self, recorder: Recorder, rows: int, steps: Steps) -> None:
        calls = self._given or list(islice(self._draws(_CALIBRATION_SEED), _MOST_CALLS))
        recorder.rows_per_call = max(1, MOST_ROWS // len(calls)) if self._given else rows // 4
        results = _run(recorder.models, calls, recorder)
        # Real inputs differ more from each other than noise does.
        enough = rows * (2 if self._realistic else 1)
        for done, _ in enumerate(steps.each("Recording activations", results, len(calls)), 1):
            if not self._given and done >= len(self._examples) and recorder.typical_count >= enough:
                break

    def outputs(
        self, models: Sequence[Model], brief: bool = False, observer: Observer | None = None
    ) -> Outputs:
        return list(_run(models, self._held_out[: _BRIEF_CALLS if brief else None], observer))

    def loss(self, found: Outputs) -> SignalLoss:
        """Probabilities magnify the errors of their scores, and so count only without them."""
        name = self._loaded.interface.predicted_probabilities
        calls = self.expected[: len(found)]
        expected = [{key: x for key, x in each.items() if key != name} or each for each in calls]
        return signal_loss(expected, found)

    def task_score(self, models: Sequence[Model], found: Outputs) -> TaskScore | None:
        """Of the first entry point that has real inputs."""
        calls = self._held_out[: len(self._kept) or None]
        ours = () if self._given else (name for name, x in self._realistic.items() if x.is_real)
        entry = calls[0].entry if self._kept else next(iter(ours), None)
        if not (real := [at for at, call in enumerate(calls) if call.entry == entry]):
            return None
        expected, found = ([each[at] for at in real] for each in (self.expected, found))
        return task_score(self.models[0], [calls[at].inputs for at in real], expected, found)

    def _read(self, item: Any) -> list[Call]:
        """Text and sound go to the entry point that takes them raw."""
        is_picture = isinstance(item, Path) and item.suffix.lower() in registered_extensions()
        for entry, inputs in () if is_picture else self._realistic.items():
            if (calls := inputs.read(item)) is not None:
                return [_call(self._loaded, Call(entry, each)) for each in calls]
        if isinstance(item, str):
            raise PippinError(
                "This is not a language model, and it carries no tokenizer, so calibrate it on"
                " inputs, not text. Give a file as a Path."
            )
        return [_call(self._loaded, item)]

    def _split(self, calls: list[Call]) -> None:
        if not calls:
            raise PippinError(
                "There are no calibration inputs. Give some, or leave the option out."
            )
        samples = " and the samples" * bool(self._kept)
        self._given, held = hold_out(calls, 1, _MOST_CALLS)
        self._kept = held + self._kept
        self._examples = self._examples or calls
        self.calibrated_on = f"{len(self._given)} of the inputs given"
        self.measured_on = (
            f"the {len(held)} held out{samples}" if self._kept else "random inputs like it"
        )

    @cached_property
    def _held_out(self) -> list[Call]:
        if self._kept:
            entries = {call.entry for call in self._kept}
            others = {call.entry: call for call in self._examples if call.entry not in entries}
            return [*self._kept, *others.values()]
        if self._realistic and not self._given:
            made = (
                Call(name, x) for name, kind in self._realistic.items() for x in kind.held_out()
            )
            unknown = (call for call in self._examples if call.entry not in self._realistic)
            return [*(_call(self._loaded, call) for call in made), *unknown]
        (first,) = _run(self.models, self._examples[:1])
        smallest = min((output.numel() for output in first.values()), default=1)
        count = min(max(math.ceil(_STEADY_VALUES / (smallest or 1)), _FEWEST_CALLS), _MOST_CALLS)
        unseen = [] if self._given else self._examples
        return [*unseen, *islice(self._draws(_HELD_OUT_SEED), max(0, count - len(unseen)))]

    def _draws(self, seed: int) -> Iterator[Call]:
        """Of each entry point by turns, until one has no more."""
        random = torch.Generator().manual_seed(seed)
        streams = {name: kind.calibration() for name, kind in self._realistic.items()}
        for entry, inputs in cycle(self._examples):
            if self._given or entry not in streams:
                yield Call(entry, {name: _like(value, random) for name, value in inputs.items()})
            elif made := next(streams[entry], None):
                yield _call(self._loaded, Call(entry, made))
            else:
                return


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
