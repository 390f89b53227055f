"""An encoder-decoder calibrates on what it writes for some sources, and is measured on others."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from pippin.compression.loss import LanguageLoss, Outputs, language_loss
from pippin.compression.recording import Recorder
from pippin.compression.tasks import TaskScore, same_texts
from pippin.compression.workload import Workload, hold_out
from pippin.errors import PippinError
from pippin.generation import Generator, from_models
from pippin.generation.sampling import Sampler
from pippin.generation.speech import SpeechGenerator
from pippin.package.language_model import LOGITS
from pippin.package.program import Model
from pippin.progress import Steps
from pippin.runtime import Observer
from pippin.verification.prose import HELD_OUT
from pippin.verification.sources import given_sources, sample_sources

_TARGET_TOKENS = 96
_MOST_HELD_OUT = 8
# A window of sound costs the encoder as much as many texts.
_MOST_SOURCES, _MOST_WINDOWS = 48, 12


class _Pair(NamedTuple):
    source: dict[str, Any]
    target: list[int]


class Seq2SeqWorkload(Workload):
    measured_on = "what it writes for Pippin's sample sources"

    def __init__(self, models: Sequence[Model], sources: Any) -> None:
        super().__init__(models)
        # Never run, so that it holds no weights.
        self._about = from_models(models)
        given = [] if sources is None else given_sources(self._about, sources)
        if sources is not None and not given:
            raise PippinError("There is nothing to calibrate on. Give some sources, or none.")
        self._given, self._kept = hold_out(given, 1, _MOST_HELD_OUT)
        if self._kept:
            self.measured_on = f"what it writes for the {len(self._kept)} sources held out"
        self.calibrated_on = "sample sources" if sources is None else "the sources given"

    def calibrate(self, recorder: Recorder, rows: int, steps: Steps) -> None:
        sources = self._given
        if not sources:
            made = self._sources(itertools.count(HELD_OUT + 1))
            most = _MOST_WINDOWS if isinstance(self._about, SpeechGenerator) else _MOST_SOURCES
            count = min(math.ceil(rows / _TARGET_TOKENS), most)
            sources = list(itertools.islice(made, count))
        written = self._pairs(sources, samples=True)
        pairs = list(steps.each("Sampling text to calibrate on", written, len(sources)))
        model = from_models(recorder.models, observer=recorder)
        rungs = itertools.cycle(model.driver.ladder)
        for source, target in steps.each("Recording activations", pairs, len(pairs)):
            model.session(source=source, reach=next(rungs)).feed(target)

    def outputs(
        self, models: Sequence[Model], brief: bool = False, observer: Observer | None = None
    ) -> Outputs:
        model, pairs = from_models(models, observer), self._held_out[: 1 if brief else None]
        return [{LOGITS: torch.from_numpy(model.logits(x.target, source=x.source))} for x in pairs]

    def loss(self, found: Outputs) -> LanguageLoss:
        count = len(found)
        wanted, got = ([call[LOGITS] for call in each[:count]] for each in (self.expected, found))
        return language_loss([each.target for each in self._held_out[:count]], wanted, got)

    def task_score(self, models: Sequence[Model], found: Outputs) -> TaskScore | None:
        if not self._about.text.has_tokenizer:
            return None
        model = from_models(models)
        wanted = [pair.target for pair in self._held_out]
        got = [_written(model, pair.source, Sampler(False, seed=0)) for pair in self._held_out]
        decode = model.text.tokenizer.decode_batch
        return same_texts(decode(wanted), decode(got), isinstance(model, SpeechGenerator))

    @cached_property
    def _held_out(self) -> list[_Pair]:
        return list(self._pairs(self._kept or self._sources([HELD_OUT]), samples=False))

    def _sources(self, seeds: Iterable[int]) -> Iterator[dict[str, Any]]:
        return (source for seed in seeds for _, source in sample_sources(self._about, seed))

    def _pairs(self, sources: Iterable[dict[str, Any]], samples: bool) -> Iterator[_Pair]:
        model, sampler = from_models(self.models), Sampler(samples, seed=0)
        return (_Pair(source, _written(model, source, sampler)) for source in sources)


def _written(model: Generator, source: dict[str, Any], sampler: Sampler) -> list[int]:
    session, pending = model.session(source=source), model.start_tokens
    # Sampling is left to choose timestamps or none, so that calibration sees both.
    if isinstance(model, SpeechGenerator) and not sampler.samples:
        pending = model.opening(session)[len(session.tokens) :]
    while len(session.tokens) + len(pending) < min(_TARGET_TOKENS, model.context):
        pending = [sampler.choose(session.advance(pending))]
        if pending[0] in model.stop_tokens:
            break
    return session.tokens + pending
