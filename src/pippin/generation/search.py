"""Decoding loops: one token after another, or beam search. Both choose as transformers does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.generation.logits_processors import Processors
from pippin.generation.options import Options
from pippin.generation.prefixes import shared_length
from pippin.generation.sampling import Sampler, finite
from pippin.generation.session import Session, context_full

# transformers' score for a beam that is only there to fill the batch.
_DEAD = -1e9


class Hypothesis(NamedTuple):
    score: float
    tokens: list[int]


class Search:
    """The tokens that follow a prompt. Each comes once it is certain, a stop token too."""

    def __init__(self, session: Session, prompt: list[int], options: Options) -> None:
        model = session.model
        if len(prompt) >= model.context:
            raise context_full(len(prompt) + 1, model.context)
        self._session, self._prompt, self._options = session, prompt, options
        self.limit = options.limit(len(prompt))
        room = model.context - len(prompt)
        self.longest = len(prompt) + (room if self.limit is None else min(room, self.limit))
        self._process = Processors(
            options, prompt, self.longest, model.stop_tokens, session.source_tokens
        )
        self._sampler = Sampler(options.samples, options.seed)
        self._last_words = stop_strings(options.stop_strings)
        self.cached_tokens = 0
        self.score: float | None = None
        """After a beam search, the winner's log-probability with its length penalty."""

    def __iter__(self) -> Iterator[int]:
        if self.longest > len(self._prompt):
            self.cached_tokens = self._session.keep_prefix(self._prompt[:-1])
            yield from self._one_by_one() if self._options.num_beams == 1 else self._by_beams()

    def _one_by_one(self) -> Iterator[int]:
        text = list(self._prompt)
        while True:
            scores = self._process([text], _next_logits(self._session, text)[None])
            text.append(self._sampler.choose(scores[0].numpy(force=True)))
            yield text[-1]
            if self._have_ended([text], scores)[0]:
                return

    def _by_beams(self) -> Iterator[int]:
        width, start = self._options.num_beams, len(self._prompt)
        caches = _Caches(self._session)
        texts, totals = [self._prompt] * width, torch.tensor([0] + [_DEAD] * (width - 1))
        # Enough that `width` go on even if each beam ends in every way.
        kept = width * max(2, 1 + len(self._session.model.stop_tokens))
        finished: list[Hypothesis] = []
        settled = start
        for count in range(1, self.longest - start + 1):
            scores = self._process(texts, caches.next_logits(texts).log_softmax(-1))
            sums = (scores + totals[:, None]).flatten()
            places = self._sampler.choose_several(sums, kept)
            pairs = (divmod(place, scores.shape[-1]) for place in places.tolist())
            longer = [[*texts[beam], token] for beam, token in pairs]
            ended = torch.tensor(self._have_ended(longer, None))

            finals = (sums[places] / count**self._options.length_penalty).tolist()
            finished += [
                Hypothesis(finals[at], longer[at])
                for at in range(min(width, len(longer)))
                if ended[at] and finals[at] > _DEAD
            ]
            finished = sorted(finished, key=lambda each: -each.score)[:width]
            totals, running = (sums[places] + ended * _DEAD).topk(width)
            texts = [longer[at] for at in running]
            if ended.all() or not self._may_improve(finished, totals[0], count):
                break
            agreed = shared_length([*texts, *(each.tokens for each in finished)])
            yield from texts[0][settled:agreed]
            settled = agreed
        if not finished:
            raise PippinError("The generation options forbid every text. Loosen them.")
        self.score = finished[0].score
        yield from finished[0].tokens[settled:]

    def _may_improve(self, finished: list[Hypothesis], best: Tensor, count: int) -> bool:
        """Whether a running beam, whose best has this total, may still displace a finished one."""
        early, penalty = self._options.early_stopping, self._options.length_penalty
        is_full = len(finished) == self._options.num_beams
        if early == "never" and penalty > 0:
            count = self.longest - len(self._prompt)
        if is_full and early is True:
            return False
        return float(best / count**penalty) > (finished[-1].score if is_full else _DEAD)

    def _have_ended(self, texts: list[list[int]], scores: Tensor | None) -> list[bool]:
        model = self._session.model
        ended = [
            len(text) == self.longest
            or text[-1] in model.stop_tokens
            or bool(self._last_words and model.text.completes(text, self._last_words))
            for text in texts
        ]
        for criterion in self._options.stopping_criteria:
            verdicts = torch.as_tensor(criterion(torch.tensor(texts), scores), dtype=torch.bool)
            ended = (torch.tensor(ended) | verdicts).tolist()
        return ended


class _Caches:
    """A session for each beam. Where one forks, the session of a beam that ended copies it."""

    def __init__(self, first: Session) -> None:
        self._sessions = [first]

    def next_logits(self, texts: list[list[int]]) -> Tensor:
        """Each text is the prompt, or one token longer than some text of the last call."""
        parents = {tuple(each.tokens): each for each in self._sessions}
        distinct = list(dict.fromkeys(map(tuple, texts)))
        inherited = [parents.get(text[:-1], self._sessions[0]) for text in distinct]
        spare = [each for each in self._sessions if each not in inherited]
        held: dict[Session, tuple[int, ...]] = {}
        for text, parent in zip(distinct, inherited, strict=True):
            session = parent
            if parent in held:
                session = spare.pop() if spare else parent.branch()
                session.copy_from(parent)
            held[session] = text
        self._sessions = [*spare, *held]
        logits = {text: _next_logits(session, text) for session, text in held.items()}
        return torch.stack([logits[tuple(text)] for text in texts])


def _next_logits(session: Session, text: Sequence[int]) -> Tensor:
    """For a session that holds the start of the text."""
    return torch.from_numpy(finite(session.advance(text[len(session.tokens) :])))


def stop_strings(given: str | list[str]) -> list[str]:
    stops = [given] if isinstance(given, str) else given
    if "" in stops:
        raise PippinError("A stop string cannot be empty.")
    return stops
