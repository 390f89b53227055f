"""The options of one reply: the package's own settings, and over them the caller's."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pydantic
import torch
from pydantic import Field, NonNegativeInt

from pippin.errors import PippinError, explain_invalid
from pippin.package.generation import GenerationSettings

LogitsProcessor = Callable[[np.ndarray, list[int]], np.ndarray]


class Options(GenerationSettings):
    max_new_tokens: NonNegativeInt | None = None
    temperature: float = Field(0, ge=0, allow_inf_nan=False)
    top_k: NonNegativeInt | None = None
    top_p: float = Field(1, gt=0, le=1)
    seed: NonNegativeInt | None = None
    stop: str | list[str] = []

    @classmethod
    def of(cls, settings: GenerationSettings, **given: Any) -> "Options":
        """An option that is None is not given."""
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            raise PippinError(
                f"There is no generation option {unknown[0]}. A temperature above 0 samples. The"
                f" options are {', '.join(sorted(cls.model_fields))}."
            )
        given = {name: value for name, value in given.items() if value is not None}
        try:
            return cls(**dict(settings) | given)
        except pydantic.ValidationError as error:
            raise PippinError(explain_invalid(error)) from None

    def logits_processor(
        self, prompt: list[int], longest: int, stop_tokens: Collection[int]
    ) -> LogitsProcessor:
        """transformers' own processors, in its order. `longest` counts the prompt."""
        if all(getattr(self, name) == value for name, value in GenerationSettings()):
            return lambda logits, tokens: logits
        # Imported here, as a model with no settings need not wait for it.
        from transformers.generation import logits_process as rules

        start, stops, ids = len(prompt), sorted(stop_tokens), torch.LongTensor([prompt])
        shortest = self.min_length if self.min_new_tokens is None else start + self.min_new_tokens
        chain: list[Any] = []
        if self.sequence_bias:
            biases = {tuple(phrase): bias for phrase, bias in self.sequence_bias}
            chain.append(rules.SequenceBiasLogitsProcessor(biases))  # type: ignore[arg-type]
        if (penalty := self.encoder_repetition_penalty) != 1:
            chain.append(rules.EncoderRepetitionPenaltyLogitsProcessor(penalty, ids))
        if self.repetition_penalty != 1:
            chain.append(rules.RepetitionPenaltyLogitsProcessor(self.repetition_penalty))
        if size := self.no_repeat_ngram_size:
            chain.append(rules.NoRepeatNGramLogitsProcessor(size))
        if size := self.encoder_no_repeat_ngram_size:
            chain.append(rules.EncoderNoRepeatNGramLogitsProcessor(size, ids))
        if words := [word for word in self.bad_words_ids if len(word) > 1 or word[0] not in stops]:
            chain.append(rules.NoBadWordsLogitsProcessor(words))
        if shortest and stops:
            chain.append(rules.MinLengthLogitsProcessor(shortest, stops))
        if self.forced_bos_token_id is not None:
            chain.append(rules.ForcedBOSTokenLogitsProcessor(self.forced_bos_token_id))
        if self.forced_eos_token_id != []:
            chain.append(rules.ForcedEOSTokenLogitsProcessor(longest, self.forced_eos_token_id))
        if (decay := self.exponential_decay_length_penalty) and stops:
            chain.append(rules.ExponentialDecayLengthPenalty(decay, stops, start))
        if self.suppress_tokens:
            chain.append(rules.SuppressTokensLogitsProcessor(self.suppress_tokens))
        if suppressed := self.begin_suppress_tokens:
            first = start + (start == 1 and self.forced_bos_token_id is not None)
            chain.append(rules.SuppressTokensAtBeginLogitsProcessor(suppressed, first))

        def process(logits: np.ndarray, tokens: list[int]) -> np.ndarray:
            scores, history = (
                torch.tensor(logits[None], dtype=torch.float32),
                torch.tensor([tokens]),
            )
            try:
                for processor in chain:
                    scores = processor(history, scores)
            except (ValueError, IndexError, OverflowError) as error:
                raise PippinError(
                    f"The generation options do not fit this model: {error}"
                ) from None
            if scores.isneginf().all():
                raise PippinError("The generation options forbid every token. Loosen them.")
            return scores[0].numpy()

        return process
