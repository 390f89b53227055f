"""The logits processors that the options ask for: transformers' own, in its order."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.generation.options import Options
from pippin.generation.sampling import narrow

Processor = Callable[[Tensor, Tensor], Tensor]
"""From token ids of shape (beams, length) and scores of shape (beams, vocabulary) to new scores."""


class _Rules:
    """transformers' processors. Imported at first use, so that plain generation need not wait."""

    def __getattr__(self, name: str) -> Any:
        from transformers.generation import logits_process

        return getattr(logits_process, name)


rules = _Rules()


class Processors:
    def __init__(
        self,
        options: Options,
        prompt: list[int],
        longest: int,
        stop_tokens: Collection[int],
        source: list[int] | None = None,
    ) -> None:
        """`longest` counts the prompt. `source` is what an encoder read."""
        stops = sorted(stop_tokens)
        given = {type(each): each for each in options.logits_processor}
        chain = [
            given.get(type(each), each)
            for each in (
                *_penalties(options, source or prompt, stops),
                *_constraints(options, len(prompt), longest, stops),
            )
        ]
        self._given = options.logits_processor
        self._chain: list[Processor] = [*chain, *(x for x in self._given if x not in chain)]
        if options.samples:
            self._chain += _warpers(
                options, 1 if options.num_beams == 1 else max(2, len(stops) + 1)
            )
        if options.renormalize_logits:
            self._chain.append(lambda ids, scores: scores.log_softmax(-1))

    def __call__(self, texts: Sequence[Sequence[int]], scores: Tensor) -> Tensor:
        if not self._chain:
            return scores
        ids = torch.tensor(texts)
        for processor in self._chain:
            try:
                processed = processor(ids, scores)
            except (ValueError, IndexError, OverflowError) as error:
                if processor in self._given:
                    raise
                raise PippinError(
                    f"The generation options do not fit this model: {error}"
                ) from None
            if not isinstance(processed, Tensor) or processed.shape != scores.shape:
                raise PippinError(
                    "A logits processor takes (input_ids, scores), and must return a tensor of the"
                    f" shape of the scores, {tuple(scores.shape)}. {processor!r:.80} does not."
                )
            scores = processed
        if scores.isnan().any():
            raise PippinError("A logits processor made a score NaN. To forbid a token, give -inf.")
        if scores.isneginf().all():
            raise PippinError("The generation options forbid every token. Loosen them.")
        return scores


def _penalties(options: Options, source: list[int], stops: list[int]) -> Iterator[Processor]:
    if options.sequence_bias:
        biases = {tuple(phrase): bias for phrase, bias in options.sequence_bias}
        yield rules.SequenceBiasLogitsProcessor(biases)
    if (penalty := options.encoder_repetition_penalty) != 1:
        yield rules.EncoderRepetitionPenaltyLogitsProcessor(penalty, torch.tensor([source]))
    if options.repetition_penalty != 1:
        yield rules.RepetitionPenaltyLogitsProcessor(options.repetition_penalty)
    if size := options.no_repeat_ngram_size:
        yield rules.NoRepeatNGramLogitsProcessor(size)
    if size := options.encoder_no_repeat_ngram_size:
        yield rules.EncoderNoRepeatNGramLogitsProcessor(size, torch.tensor([source]))
    if words := [word for word in options.bad_words_ids if len(word) > 1 or word[0] not in stops]:
        yield rules.NoBadWordsLogitsProcessor(words)


def _constraints(
    options: Options, start: int, longest: int, stops: list[int]
) -> Iterator[Processor]:
    least_new = options.min_new_tokens
    if stops and (shortest := options.min_length if least_new is None else start + least_new):
        yield rules.MinLengthLogitsProcessor(shortest, stops)
    if allowed := options.prefix_allowed_tokens_fn:
        yield rules.PrefixConstrainedLogitsProcessor(allowed, options.num_beams)
    if options.forced_bos_token_id is not None:
        yield rules.ForcedBOSTokenLogitsProcessor(options.forced_bos_token_id)
    if options.forced_eos_token_id != []:
        yield rules.ForcedEOSTokenLogitsProcessor(longest, options.forced_eos_token_id)
    if (decay := options.exponential_decay_length_penalty) and stops:
        yield rules.ExponentialDecayLengthPenalty(decay, stops, start)
    if options.suppress_tokens:
        yield rules.SuppressTokensLogitsProcessor(options.suppress_tokens)
    if suppressed := options.begin_suppress_tokens:
        first = start + (start == 1 and options.forced_bos_token_id is not None)
        yield rules.SuppressTokensAtBeginLogitsProcessor(suppressed, first)


def _warpers(options: Options, least: int) -> Iterator[Processor]:
    """They leave at least `least` tokens to draw from."""
    # In float64, where a temperature near 0 does not overflow.
    yield lambda ids, scores: scores.double() / options.temperature
    if options.top_h is not None:
        yield rules.TopHLogitsWarper(options.top_h)
    yield partial(narrow, top_k=options.top_k, top_p=options.top_p, least=least)
    if options.min_p is not None:
        yield rules.MinPLogitsWarper(options.min_p, min_tokens_to_keep=least)
    if options.typical_p < 1:
        yield rules.TypicalLogitsWarper(options.typical_p, min_tokens_to_keep=least)
    if 0 < options.epsilon_cutoff < 1:
        yield rules.EpsilonLogitsWarper(options.epsilon_cutoff, min_tokens_to_keep=least)
    if 0 < options.eta_cutoff < 1:
        yield rules.EtaLogitsWarper(options.eta_cutoff, min_tokens_to_keep=least)
