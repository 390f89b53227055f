"""A verifier's trials and the source's answers, in a file, to verify with where the source is not.

It is a safetensors file, so loading it runs no code. Its metadata lists the trials as JSON.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pydantic
import safetensors.torch
import torch
from torch import Tensor, nn

from pippin.errors import PippinError
from pippin.generation import from_models
from pippin.package.atomic import FileKind
from pippin.package.language_model import LanguageModel
from pippin.package.program import Model
from pippin.package.signature import Fixed, Signature
from pippin.runtime import features, from_model
from pippin.runtime.plan import Ops
from pippin.verification.agreement import FULL_TOLERANCE, Difference, Kind
from pippin.verification.calls import Call
from pippin.verification.metrics import Comparison
from pippin.verification.reference import Answers, CallVerifier
from pippin.verification.runs import Run
from pippin.verification.texts import Text, TextVerifier
from pippin.verification.ties import MODES
from pippin.verification.verifier import Verifier, without_emulation

_KEY = "pippin_recording"
_NO_SIGNATURE = Signature(parameters=[], arguments={}, result=Fixed(value=None))

Keys = dict[str, str]
"""For each feature, the name of its tensor in the file."""


class _Call(pydantic.BaseModel):
    entry: str
    label: str
    kind: Kind
    inputs: Keys


class _Run(pydantic.BaseModel):
    title: str
    kind: Kind
    is_long: bool
    stops_at: int | None
    calls: list[_Call]
    expected: dict[int, Keys] = pydantic.Field(min_length=1)
    perturbed: dict[str, list[dict[int, Keys]]]
    """The answers when rounding goes otherwise, which tell near-ties from faults."""


class _Text(pydantic.BaseModel):
    title: str
    kind: Kind
    tokens: list[int] = pydantic.Field(min_length=1)
    logits: str
    reach: pydantic.NonNegativeInt = 0
    source: Keys | None = None
    adapter: str | None = None
    prompt: str = ""
    images: list[str] = []


class _Index(pydantic.BaseModel):
    format: Literal[1] = 1
    tolerance: pydantic.PositiveFloat | None
    """The one that the user gave."""
    skipped: list[str]
    is_large: bool = False
    """Whether the source has enough weights for a few outliers to be allowed."""
    runs: list[_Run] = []
    texts: list[_Text] = []


def is_recording(path: Path) -> bool:
    """Whether a file starts as a recording does, even if the rest is damaged."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{_KEY}"'.encode() in file.read(64)


RECORDING = FileKind("a recording", is_recording)


def record(verifier: Verifier, path: Path, tolerance: float | None, skipped: list[str]) -> None:
    """Writes the trials of a verifier that has run them all. Equal tensors are stored once."""
    tensors: dict[str, Tensor] = {}

    def key(value: Any) -> str:
        tensor = features.numbers(value).cpu().clone(memory_format=torch.contiguous_format)
        digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
        tensors[name := digest.hexdigest()[:16]] = tensor
        return name

    def keys(values: Mapping[str, Any]) -> Keys:
        return {name: key(value) for name, value in values.items()}

    def listed(answers: Answers) -> dict[int, Keys]:
        return {at: keys(outputs) for at, outputs in answers.items()}

    index = _Index(tolerance=tolerance, skipped=skipped)
    for trial in without_emulation(verifier.trials):
        about: dict[str, Any] = {"title": trial.title, "kind": trial.kind}
        if isinstance(trial, Text):
            about |= {"tokens": trial.tokens, "reach": trial.reach, "adapter": trial.adapter}
            about["source"] = trial.source and keys(trial.source)
            about |= {"prompt": trial.prompt, "images": list(map(key, trial.images))}
            index.texts.append(_Text(**about, logits=key(trial.expected)))
        elif isinstance(trial, Run) and isinstance(verifier, CallVerifier):
            index.is_large = verifier._is_large
            calls = [
                _Call(entry=x.entry, label=x.label, kind=x.kind, inputs=keys(x.inputs()))
                for x in trial.calls
            ]
            perturbed = {
                mode.__name__: [
                    listed(_where_moved(each, trial.expected))
                    for each in verifier._answers_when_perturbed(trial, mode)
                ]
                for mode in MODES
            }
            about |= {"is_long": trial.is_long, "stops_at": trial.stops_at, "calls": calls}
            index.runs.append(_Run(**about, expected=listed(trial.expected), perturbed=perturbed))
        else:
            raise PippinError("The trials of this kind of model cannot be recorded.")
    path.write_bytes(safetensors.torch.save(tensors, {_KEY: index.model_dump_json()}))


def _where_moved(answers: Answers, expected: Answers) -> Answers:
    """The expected value stands for one that is too near it to excuse anything."""

    def moved(name: str, value: Tensor, wanted: Tensor) -> Tensor:
        is_near = Comparison(name, wanted).difference(value).drift < FULL_TOLERANCE / 10
        return wanted if is_near else value

    return {
        at: {name: moved(name, value, expected[at][name]) for name, value in outputs.items()}
        for at, outputs in answers.items()
    }


class Recording:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safetensors.safe_open(path, "pt") as file:
                self._index = _Index.model_validate_json(file.metadata()[_KEY])
            tensors = safetensors.torch.load_file(path)
            self._runs = [_restored(run, tensors) for run in self._index.runs]
            self._texts = [_restored_text(text, tensors) for text in self._index.texts]
            if bool(self._runs) == bool(self._texts):
                raise ValueError("it has no trials")
        except (safetensors.SafetensorError, ValueError, LookupError) as error:
            raise PippinError(
                f"The recording {path} is damaged, or is from a later Pippin. Save it again."
            ) from error
        self.tolerance = self._index.tolerance

    def verifier(self, parts: Sequence[Model], tolerance: float, ops: Ops | None) -> Verifier:
        if bool(self._texts) != (LanguageModel.read(parts[0]) is not None):
            raise PippinError(
                f"{self._path} was recorded from another kind of model: only one of the two is a"
                " language model. Give the recording that was saved for this package."
            )
        if self._texts:
            return _RecordedTexts(self._texts, tolerance)

        def load(models: Sequence[Model], **options: Any) -> Any:
            return from_model(models[0], ops=ops, **options)

        return _RecordedCalls(self._runs, load, tolerance, self._index)


@dataclass(frozen=True)
class _RecordedCall(Call):
    def inputs(self) -> dict[str, Any]:
        return self.arguments[1]


@dataclass(eq=False)
class _RecordedRun(Run):
    perturbed: dict[str, list[Answers]] = field(default_factory=dict)


def _restored_text(text: _Text, tensors: Mapping[str, Tensor]) -> Text:
    source = {name: tensors[key] for name, key in text.source.items()} if text.source else None
    expected = tensors[text.logits]
    return Text(
        text.title,
        text.kind,
        1,
        text.tokens,
        expected,
        reach=text.reach,
        source=source,
        adapter=text.adapter,
        prompt=text.prompt,
        images=[tensors[key] for key in text.images],
    )


def _restored(run: _Run, tensors: Mapping[str, Tensor]) -> _RecordedRun:
    def values(keys: Keys) -> dict[str, Tensor]:
        return {name: tensors[key] for name, key in keys.items()}

    def answers(listed: dict[int, Keys]) -> Answers:
        if any(keys.keys() != run.expected[at].keys() for at, keys in listed.items()):
            raise ValueError("its answers have different outputs")
        return {at: values(keys) for at, keys in listed.items()}

    if not run.expected.keys() <= set(range(len(run.calls))):
        raise ValueError("it answers a call that it lacks")
    absent = nn.Identity()
    calls: list[Call] = [
        _RecordedCall(
            x.entry, absent, _NO_SIGNATURE, ((), values(x.inputs)), run.title, x.label, x.kind
        )
        for x in run.calls
    ]
    perturbed = {mode: list(map(answers, each)) for mode, each in run.perturbed.items()}
    expected = answers(run.expected)
    return _RecordedRun(
        run.title, run.kind, 1, calls, run.is_long, expected, run.stops_at, perturbed
    )


class _RecordedCalls(CallVerifier):
    def __init__(self, runs: Sequence[Run], load: Any, tolerance: float, index: _Index) -> None:
        super().__init__(runs, load, tolerance, index.skipped)
        self._is_large = index.is_large

    def _answer(self, run: Run) -> None:
        """It has its answers."""

    def _run(self, trial: Run, package: Any, observer: Any) -> Answers:
        answers = super()._run(trial, package, observer)
        for at, outputs in answers.items():
            if missing := sorted(trial.expected[at].keys() - outputs.keys()):
                raise PippinError(f"it has no output {missing[0]}")
        return answers

    def _answers_when_perturbed(self, run: Any, mode: type) -> Iterator[Answers]:
        return iter(run.perturbed.get(mode.__name__, []))

    def _module_errors(self, trial: Run, package: Any, step: int) -> dict[str, float]:
        return {}


class _RecordedTexts(TextVerifier):
    def __init__(self, texts: list[Text], tolerance: float) -> None:
        Verifier.__init__(self, from_models, tolerance)
        # With no model, no longer text can be added.
        self.trials, self._longest = texts, []

    def _logits(self, trial: Text, routing: Any = None) -> Any:
        return trial.expected

    def _explain(self, trial: Text, package: Any, worst: Difference) -> str:
        return ""

    def _module_errors(self, trial: Text, package: Any, step: int) -> dict[str, float]:
        return {}
