"""One reply, as it is generated."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from pippin.errors import PippinError
from pippin.generation.options import Options
from pippin.generation.sampling import Sampler
from pippin.generation.session import Session, context_full
from pippin.generation.text import until


class Stream(Iterator[str]):
    """Pieces of text as they are generated, and an account of the work so far."""

    def __init__(
        self, session: Session, prompt: Any, options: Options, *, continues: bool = False
    ) -> None:
        self._session = session
        self._prompt = session.checked(prompt)
        self._sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
        self._limit = options.max_new_tokens
        stops, self._last_words = _stop_strings(options.stop), _stop_strings(options.stop_strings)
        context = session.model.context
        if len(self._prompt) >= context:
            raise context_full(len(self._prompt) + 1, context)
        longest = min(context, len(self._prompt) + (self._limit or context))
        self._process = options.logits_processor(self._prompt, longest, session.model.stop_tokens)

        self.text = ""
        self.tokens: list[int] = []
        self.prompt_tokens = len(self._prompt)
        self.cached_tokens = 0
        """How many of the prompt's tokens the cache held already."""
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0
        self.decode_steps = 0
        self.ending: Literal["stop", "length", "context"] = "stop"
        """Why it ended: a stop token or string, `max_new_tokens`, or a full context."""
        after = self._prompt if continues else ()
        self._pieces = until(session.model.text.decode(self.token_ids(), after), stops)

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece

    def close(self) -> None:
        self._pieces = iter(())

    def token_ids(self) -> Iterator[int]:
        """The new tokens, for a caller that wants them instead of the text."""
        session, model = self._session, self._session.model
        self.cached_tokens = session.keep_prefix(self._prompt[:-1])
        pending = self._prompt[self.cached_tokens :]
        while len(self.tokens) != self._limit:
            if self.prompt_tokens + len(self.tokens) == model.context:
                self.ending = "context"
                return
            start = time.perf_counter()
            logits = session.advance(pending)
            token = self._sampler.choose(self._process(logits, session.tokens))
            if self.tokens:
                self.decode_seconds += time.perf_counter() - start
                self.decode_steps += 1
            else:
                self.prompt_seconds = time.perf_counter() - start
            if token in model.stop_tokens:
                return
            self.tokens.append(token)
            yield token
            pending = [token]
            if self._last_words and model.text.completes(
                session.tokens + pending, self._last_words
            ):
                return
        self.ending = "length"


def _stop_strings(given: str | list[str]) -> list[str]:
    stops = [given] if isinstance(given, str) else given
    if "" in stops:
        raise PippinError("A stop string cannot be empty.")
    return stops
