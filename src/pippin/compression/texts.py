"""A language model calibrates on a text of many kinds, and is measured on another passage."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.resources import files
from itertools import cycle
from typing import Any

import numpy as np
import torch

from pippin.compression.loss import LanguageLoss, Outputs, language_loss
from pippin.compression.recording import Recorder
from pippin.compression.workload import MOST_ROWS, Workload, hold_out
from pippin.errors import PippinError
from pippin.generation import Generator, from_models
from pippin.generation.sampling import Sampler
from pippin.package.language_model import CAUSAL_MASK, INPUT_IDS, LOGITS, LanguageModel
from pippin.package.program import Model, tensor_type
from pippin.progress import Steps
from pippin.runtime import Observer
from pippin.runtime.samples import listed
from pippin.verification.prose import passage
from pippin.verification.texts import read_text

_SAMPLE_TOKENS = 128
_WINDOW_TOKENS = 192
_HELD_OUT_SAMPLES = 2
_HELD_OUT_WINDOWS = 3, 4
# Vocabularies begin with their commonest tokens, after the special ones and single bytes.
_OPENING_TOKENS = 3000
# GPT-2's smallest kin take about 1.3 on our text. A model that takes far more is for another
# language, or for none, and is better calibrated on what it writes itself.
_MOST_BITS_PER_CHARACTER = 1.8
_MOST_CHARACTERS_PER_TOKEN = 8
_WINDOWS_PER_CHAT = 4
_REQUEST = {"role": "user", "content": "Could you write me a few short passages of any kind?"}
_CALIBRATION_SEED, _HELD_OUT_SEED = 0, 1


def calibration_text() -> str:
    """Short passages of many kinds. None is in the passage that measures the loss."""
    return files(__package__).joinpath("calibration.txt").read_text("utf-8")


def as_language_model(models: Sequence[Model]) -> Sequence[Model] | None:
    """The models in a form that generates: ours, or a stateful one after Apple's recipe."""
    first = models[0]
    if LanguageModel.read(first):
        return models
    if len(models) > 1 or list(first.functions) != ["main"] or first.stages:
        return None
    main = first.functions["main"]
    inputs = {feature.name: feature.ranges for feature in main.interface.inputs}
    if inputs.keys() != {INPUT_IDS, CAUSAL_MASK} or len(main.block.outputs) != 1:
        return None
    lengths, shape = inputs[INPUT_IDS], tensor_type(main.block.outputs[0]).shape
    if not (main.interface.states and lengths and len(shape) == 3 and shape[-1]):
        return None
    context = _WINDOW_TOKENS if lengths[-1][1] < 0 else min(lengths[-1][1], _WINDOW_TOKENS)
    described = replace(first, user_metadata={})
    LanguageModel(
        layout="gpu", context=context, vocabulary=shape[-1], stop_tokens=[], special_tokens={}
    ).store(described)
    return [described]


class TextWorkload(Workload):
    def __init__(self, models: Sequence[Model], texts: str | Iterable[Any] | None) -> None:
        super().__init__(models)
        # Never run, so that it holds no weights.
        self._about = _generator(models)
        if self._about.context < 2:
            raise PippinError("A context of one token leaves nothing to measure. Use a larger one.")
        given = [] if texts is None else self._given_windows(texts)
        self._given, self._kept = hold_out(given, *_HELD_OUT_WINDOWS)
        self.calibrated_on = "Pippin's sample text" if texts is None else "the text given"
        self.measured_on = "a fixed passage" if self._passage else "other text that it sampled"
        if self._kept:
            self.measured_on = "the end of the text given, which was held out"

    def calibrate(self, recorder: Recorder, rows: int, steps: Steps) -> None:
        model = _generator(recorder.models, observer=recorder)
        # Reading is so much quicker than writing that it can take more rows.
        texts = self._given or self._ours(model, 2 * rows)
        if not texts:
            self.calibrated_on = "text that the model sampled"
            count = math.ceil(rows / min(_SAMPLE_TOKENS, self._about.context))
            samples = self._samples(count, _CALIBRATION_SEED)
            texts = list(steps.each("Sampling text to calibrate on", samples, count))
        # Each rung of a ladder needs ranges for its own activations.
        rungs = cycle(model.driver.ladder)
        for text in steps.each("Recording activations", texts, len(texts)):
            model.session(reach=next(rungs)).feed(text)

    def outputs(
        self, models: Sequence[Model], brief: bool = False, observer: Observer | None = None
    ) -> Outputs:
        texts = self._held_out[: 1 if brief else None]
        model = _generator(models, observer=observer)
        return [{LOGITS: torch.from_numpy(model.logits(text))} for text in texts]

    def loss(self, found: Outputs) -> LanguageLoss:
        count = len(found)
        wanted, got = ([call[LOGITS] for call in each[:count]] for each in (self.expected, found))
        return language_loss(self._held_out[:count], wanted, got)

    @cached_property
    def _held_out(self) -> list[list[int]]:
        return self._kept or self._passage or list(self._samples(_HELD_OUT_SAMPLES, _HELD_OUT_SEED))

    @cached_property
    def _passage(self) -> list[list[int]]:
        return self._readable(passage())

    def _readable(self, text: str) -> list[list[int]]:
        """Its windows, or none if the model has no tokens for it."""
        windows = self._windows(text) if self._about.text.has_tokenizer else []
        return windows if all(max(each) < self._about.vocabulary for each in windows) else []

    def _ours(self, model: Generator, tokens: int) -> list[list[int]]:
        """About so many tokens of Pippin's text, less the first window, which `model` reads here.

        Empty if that shows the text to be foreign to it.
        """
        text = calibration_text()
        windows = self._readable(text)
        total = sum(map(len, windows))
        if total * _MOST_CHARACTERS_PER_TOKEN < len(text):
            return []
        chosen = np.linspace(0, len(windows) - 1, math.ceil(len(windows) * min(tokens / total, 1)))
        first, *others = (windows[round(place)] for place in chosen)
        logits = torch.from_numpy(model.logits(first))
        nats = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(first[1:]))
        characters_per_token = len(model.text.tokenizer.decode(first)) / len(first)
        if not nats / math.log(2) < _MOST_BITS_PER_CHARACTER * characters_per_token:
            return []
        # Some become answers in a chat, as a template's tokens are unlike any others.
        with suppress(PippinError):
            request = model.session().checked(model.text.encode_chat([_REQUEST]))
            for window in others[::_WINDOWS_PER_CHAT]:
                window[:] = (request + window[len(self._opening) :])[: model.context]
        return others

    @cached_property
    def _opening(self) -> list[int]:
        """The special tokens that begin every text. Some models are lost without them."""
        text = self._about.text
        if not text.has_tokenizer:
            return []
        encoding = text.tokenizer.encode("a")
        marks = [*encoding.special_tokens_mask, 0]
        return encoding.ids[: marks.index(0)][: self._about.context - 1]

    def _given_windows(self, texts: str | Iterable[Any]) -> list[list[int]]:
        windows = [window for text in listed(texts) for window in self._windows(text)]
        if not windows:
            raise PippinError("The calibration text is empty. Give some, or leave the option out.")
        return windows[:: math.ceil(sum(map(len, windows)) / MOST_ROWS)]

    def _windows(self, text: Any) -> list[list[int]]:
        text = read_text(text)
        if isinstance(text, str):
            opening, tokens = self._opening, self._about.text.encode(text, add_special_tokens=False)
        else:
            opening, tokens = [], self._about.session().checked(text)
        step = min(_WINDOW_TOKENS, self._about.context) - len(opening)
        windows = (opening + tokens[start : start + step] for start in range(0, len(tokens), step))
        return [window for window in windows if len(window) > 1]

    def _samples(self, count: int, seed: int) -> Iterator[list[int]]:
        model, sampler = _generator(self.models), Sampler(samples=True, seed=seed)
        openers = np.random.default_rng(seed).integers(
            min(_OPENING_TOKENS, model.vocabulary), size=count
        )
        for opener in openers.tolist():
            session, pending = model.session(), [*self._opening, opener]
            while len(session.tokens) + len(pending) < min(_SAMPLE_TOKENS, model.context):
                pending = [sampler.choose(session.advance(pending))]
            yield session.tokens + pending


def _generator(models: Sequence[Model], **options: Any) -> Generator:
    return from_models(as_language_model(models) or models, **options)
