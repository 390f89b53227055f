"""Verifies an encoder-decoder's package: its logits for texts, given sources of each size."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pippin.generation import Generator
from pippin.package.language_model import SOURCE_IDS
from pippin.verification.sources import given_sources, sample_sources
from pippin.verification.texts import Text, TextVerifier

# The decoder's tokens, for all sources but the last.
_TOKENS = 24


class Seq2SeqVerifier(TextVerifier):
    _can_chunk = False

    def __init__(self, model: Any, package: Generator, tolerance: float, samples: Any) -> None:
        """`samples` are sources."""
        self._driver = package.driver
        given = [] if samples is None else given_sources(package, samples)
        self._sources = [
            *sample_sources(package),
            *(("the samples", each) for each in given),
        ]
        super().__init__(model, package, tolerance)

    def _first_trials(self, package: Generator, samples: Sequence[list[int]]) -> list[Text]:
        trials = []
        for number, (title, source) in enumerate(self._sources):
            reaches = package.driver.ladder[1:] if title != "the samples" else []
            length = min(self._usual_length, self._context) if number == 0 else _TOKENS
            tokens = [*self._opening(package), *self._of_length(length).tokens][:length]
            for reach in (0, *reaches):
                trial = self._trial(title, tokens[: self._context])
                trial.source, trial.reach = source, reach
                trials.append(trial)
        return trials

    def _opening(self, package: Generator) -> list[int]:
        return package.start_tokens

    def _model_inputs(self, trial: Text, ids: Tensor) -> dict[str, Any]:
        target = {"decoder_input_ids": ids, "decoder_attention_mask": ids.new_ones(ids.shape)}
        return {**self._source_for_model(trial.source or {}), **target}

    def _source_for_model(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        """A text is compared as it is. Padding shows in sound, as in a batch of transformers."""
        if "source_ids" not in self._driver.contracts[0].inputs.values():
            return self._driver.padded(source)[1]
        return {"attention_mask": source[SOURCE_IDS].new_ones(source[SOURCE_IDS].shape)} | source
