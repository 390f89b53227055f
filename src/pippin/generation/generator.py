"""A loaded language model: scoring, generating, and conversations that keep their cache."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from pippin.errors import PippinError
from pippin.generation.drivers import Driver
from pippin.generation.options import Options
from pippin.generation.sampling import Sampler
from pippin.generation.state import TextState
from pippin.generation.text import Messages, Text, until
from pippin.package.generation import GenerationSettings
from pippin.package.language_model import LanguageModel
from pippin.runtime import Observer

Prompt = str | Messages | npt.ArrayLike
# Characters. Tokenizing a text far beyond the context would only take time and memory.
_LONGEST_TOKEN = 256


class Generator:
    """Each call and each chat has a state of its own, so threads can share one generator."""

    def __init__(
        self,
        driver: Driver,
        about: LanguageModel,
        text: Text,
        settings: GenerationSettings,
        observer: Observer | None = None,
    ) -> None:
        self.settings = settings
        self.observer = observer
        self.driver = driver
        self.text = text
        self.layout = about.layout
        self.context = about.context
        self.vocabulary = about.vocabulary
        self.stop_tokens = frozenset(about.stop_tokens)

    def logits(self, token_ids: npt.ArrayLike) -> np.ndarray:
        """Float32 logits of shape (len, vocabulary), from a fresh state."""
        return self.session().feed(token_ids)

    def generate(self, prompt: Prompt, max_new_tokens: int | None = 64, **options: Any) -> str:
        """The new text. Takes the options of `stream`."""
        return "".join(self.stream(prompt, max_new_tokens, **options))

    def stream(
        self, prompt: Prompt, max_new_tokens: int | None = 64, *, chat: bool = False, **options: Any
    ) -> "Stream":
        """The new text, piece by piece.

        The prompt is text, token ids or a list of messages; `chat` makes text a user's message.
        `options` are `stop`, `temperature`, `top_k`, `top_p`, `seed`, and any of the checkpoint's
        `settings`, such as `repetition_penalty`.
        """
        chosen = Options.of(self.settings, max_new_tokens=max_new_tokens, **options)
        if isinstance(prompt, str):
            _require_text(prompt, self.context)
            if not chat:
                return Stream(self.session(), self.text.encode(prompt), chosen, continues=True)
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return Stream(self.session(), self.text.encode_chat(prompt), chosen)
        return Stream(self.session(), prompt, chosen, continues=True)

    def chat(self, system: str | None = None) -> "Chat":
        return Chat(self, system)

    def session(self, observer: Observer | None = None, *, reach: int = 0) -> "Session":
        """An empty cache. `observer` is told the results of every op that runs on it.

        With a ladder of contexts, it uses no rung of fewer than `reach` positions.
        """
        return Session(self, observer or self.observer, min(reach, self.context))


class Session:
    """A cache, and the tokens that it holds."""

    def __init__(self, model: Generator, observer: Observer | None, reach: int) -> None:
        self.model = model
        self.tokens: list[int] = []
        self.observer = observer
        self._state = TextState(model.driver, reach)

    def feed(self, token_ids: npt.ArrayLike) -> np.ndarray:
        """Appends tokens, and gives float32 logits of shape (len, vocabulary) for them."""
        return np.concatenate(list(self.feed_in_runs(token_ids)), dtype=np.float32)

    def advance(self, token_ids: npt.ArrayLike) -> np.ndarray:
        """Appends tokens, and computes float32 logits of shape (vocabulary,) for the last alone."""
        *_, logits = self.feed_in_runs(token_ids, last_only=True)
        return logits[0].astype(np.float32)

    def feed_in_runs(
        self, token_ids: npt.ArrayLike, *, last_only: bool = False
    ) -> Iterator[np.ndarray]:
        """Like `feed`, in bounded memory: the logits come a run of tokens at a time."""
        tokens = self.checked(token_ids)
        if len(self.tokens) + len(tokens) > self.model.context:
            raise _full(len(self.tokens) + len(tokens), self.model.context)
        while tokens:
            # After a call that failed, the state may hold fewer tokens than the session.
            while (held := self._state.rewind(len(self.tokens))) < len(self.tokens):
                self._state.append(self.tokens[held:], held, None, last_only=True)
            count, logits = self._state.append(tokens, held, self.observer, last_only)
            self.tokens += tokens[:count]
            tokens = tokens[count:]
            yield np.empty((0, self.model.vocabulary), np.float32) if logits is None else logits

    def keep_prefix(self, tokens: npt.ArrayLike) -> int:
        """Keeps what it can of the start that `tokens` shares with its text, and says how much.

        The caller feeds the rest. A recurrent layer or a sliding window cannot go back to every
        token, so that may be less than is shared.
        """
        wanted = self.checked(tokens) if np.size(tokens) else []
        pairs = enumerate(zip(self.tokens, wanted, strict=False))
        shared = next((i for i, (old, new) in pairs if old != new), len(wanted))
        del self.tokens[self._state.rewind(min(shared, len(self.tokens))) :]
        return len(self.tokens)

    def checked(self, token_ids: Any) -> list[int]:
        try:
            ids = np.asarray(token_ids)
        except ValueError:
            raise PippinError("Token ids must be one sequence of integers.") from None
        if not ids.size:
            raise PippinError("The prompt is empty. Give at least one token.")
        if ids.dtype.kind not in "iu" or ids.ndim == 0 or ids.size != ids.shape[-1]:
            raise PippinError(
                f"Token ids must be one sequence of integers, not {ids.dtype} of shape {ids.shape}."
            )
        for extreme in (ids.min(), ids.max()):
            if not 0 <= extreme < self.model.vocabulary:
                raise PippinError(
                    f"The token id {extreme} is outside this model's vocabulary, 0 to"
                    f" {self.model.vocabulary - 1}."
                )
        return ids.ravel().tolist()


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
            raise _full(len(self._prompt) + 1, context)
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


class Chat:
    """A conversation. Each turn feeds only the tokens that the cache does not hold yet."""

    def __init__(self, model: Generator, system: str | None = None) -> None:
        model.text.require_chat_template()
        self._session = model.session()
        self._latest: Stream | None = None
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[tuple[str, Stream]] = []

    @property
    def messages(self) -> list[dict[str, str]]:
        messages = list(self._opening)
        for message, reply in self._turns:
            messages.append({"role": "user", "content": message})
            messages.append({"role": "assistant", "content": reply.text})
        return messages

    def send(self, message: str, max_new_tokens: int | None = None, **options: Any) -> str:
        """The reply. Takes the options of `Generator.stream`."""
        return "".join(self.stream(message, max_new_tokens, **options))

    def stream(self, message: str, max_new_tokens: int | None = None, **options: Any) -> Stream:
        """The reply, piece by piece. The conversation remembers as much of it as was read."""
        model = self._session.model
        chosen = Options.of(model.settings, max_new_tokens=max_new_tokens, **options)
        _require_text(message, model.context)
        messages = [*self.messages, {"role": "user", "content": message}]
        reply = Stream(self._session, model.text.encode_chat(messages), chosen)
        if self._latest:
            self._latest.close()  # Its cache is about to change.
        self._latest = reply
        self._turns.append((message, reply))
        return reply

    def clear(self) -> None:
        self._turns.clear()


def _require_text(prompt: str, context: int) -> None:
    if not isinstance(prompt, str):
        raise PippinError(f"A message must be text, not {type(prompt).__name__}.")
    if not prompt:
        raise PippinError("The prompt is empty. Give some text.")
    if len(prompt) > context * _LONGEST_TOKEN:
        raise PippinError(
            f"The prompt has {len(prompt):,} characters, far more than {context} tokens can hold."
            " Shorten it, or convert again with a larger context."
        )


def _stop_strings(given: str | list[str]) -> list[str]:
    stops = [given] if isinstance(given, str) else given
    if "" in stops:
        raise PippinError("A stop string cannot be empty.")
    return stops


def _full(needed: int, context: int) -> PippinError:
    return PippinError(
        f"The context is full: this needs {needed} tokens, and the package holds {context}."
        " Shorten the text, or convert again with a larger context."
    )
