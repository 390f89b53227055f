"""One reply, as it is generated."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Literal

from pippin.generation.options import Options
from pippin.generation.search import Search, stop_strings
from pippin.generation.session import Session
from pippin.generation.text import until


class Stream(Iterator[str]):
    """Pieces of text as they are generated, and an account of the work so far."""

    def __init__(
        self,
        session: Session,
        prompt: Any,
        options: Options,
        *,
        continues: bool = False,
        release: Callable[[Session], None] | None = None,
    ) -> None:
        """With `continues`, the text is spaced to follow the prompt's.

        `release` is given the session once the reply has been read to its end.
        """
        self._model, self._session, self._release = session.model, session, release
        prompt = session.checked(prompt)
        self._search = Search(session, prompt, options)

        self.text = ""
        self.tokens: list[int] = []
        self.prompt_tokens = len(prompt)
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0
        self.decode_steps = 0
        self.ending: Literal["stop", "length", "context"] = "stop"
        """Why it ended: a stop token or string, the limit on its length, or a full context."""
        self._token_ids = self._generate()
        pieces = self._model.text.decode(
            self._token_ids, prompt if continues else (), options.skip_special_tokens
        )
        self._pieces = until(pieces, stop_strings(options.stop))

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens the cache held already."""
        return self._search.cached_tokens

    @property
    def score(self) -> float | None:
        """After a beam search, what transformers calls `sequences_scores`."""
        return self._search.score

    def __next__(self) -> str:
        if (piece := next(self._pieces, None)) is None:
            self._finish()
            raise StopIteration
        self.text += piece
        return piece

    def close(self) -> None:
        self._pieces, self._release = iter(()), None

    def token_ids(self) -> Iterator[int]:
        """The new tokens, for a caller that wants them instead of the text."""
        yield from self._token_ids
        self._finish()

    def _finish(self) -> None:
        release, self._release = self._release, None
        if release:
            self._token_ids.close()
            release(self._session)

    def _generate(self) -> Generator[int, None, None]:
        start = time.perf_counter()
        for token in self._search:
            if self.tokens:
                self.decode_seconds += time.perf_counter() - start
                self.decode_steps += 1
            else:
                self.prompt_seconds = time.perf_counter() - start
            if token in self._model.stop_tokens:
                return
            self.tokens.append(token)
            yield token
            start = time.perf_counter()
        if len(self.tokens) == self._search.limit:
            self.ending = "length"
        elif self.prompt_tokens + len(self.tokens) == self._model.context:
            self.ending = "context"
