"""A conversation that keeps its cache, and forgets its oldest turns when the context is full."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from typing import Any

from pippin.generation.images import with_media
from pippin.generation.options import Length, Options, split_options
from pippin.generation.session import TextModel
from pippin.generation.stream import Stream
from pippin.generation.text import Messages, require_text

Message = str | Mapping[str, Any] | Messages
"""A user's text, or one or more messages, such as the results of tools."""
_Turn = tuple[list[dict[str, Any]], Stream]


class Chat:
    """A conversation. Each turn feeds only the tokens that the cache does not hold yet."""

    def __init__(self, model: TextModel, system: str | None = None, **options: Any) -> None:
        model.text.require_chat_template()
        self._session = model.session()
        self._options = options
        self._latest: Stream | None = None
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[_Turn] = []
        self.forgotten: list[dict[str, Any]] = []
        """The oldest messages, which were dropped to make room."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Those that the model still sees."""
        return [*self._opening, *_messages_of(self._turns)]

    def send(self, message: Message, max_new_tokens: Length = "auto", **options: Any) -> str:
        """The reply. Takes the options of `Generator.stream`."""
        return "".join(self.stream(message, max_new_tokens, **options))

    def stream(self, message: Message, max_new_tokens: Length = "auto", **options: Any) -> Stream:
        """The reply, piece by piece. The conversation remembers as much of it as was read."""
        model = self._session.model
        if max_new_tokens != "auto":
            options["max_new_tokens"] = max_new_tokens
        media = model.open_media(options.pop("images", None), options.pop("audio", None))
        options, variables = split_options(self._options | options)
        # A checkpoint's max_length would count the whole conversation.
        chosen = Options.of(model.settings.model_copy(update={"max_length": None}), None, **options)
        said = with_media(_as_messages(message, model.context), media)
        first, prompt = self._fit(said, variables, chosen.max_new_tokens)
        reply = Stream(self._session, prompt, chosen)
        if self._latest:
            self._latest.close()  # Its cache is about to change.
        self._latest = reply
        self.forgotten += _messages_of(self._turns[:first])
        self._turns = [*self._turns[first:], (said, reply)]
        return reply

    def clear(self) -> None:
        self._turns.clear()
        self.forgotten.clear()

    def _fit(
        self, said: list[dict[str, Any]], variables: dict[str, Any], longest_reply: int | None
    ) -> tuple[int, list[int]]:
        """The first turn to keep, so that the reply has room, and the prompt from there."""
        model = self._session.model

        @cache
        def prompt(first: int) -> list[int]:
            messages = [*self._opening, *_messages_of(self._turns[first:]), *said]
            return model.encode_chat(messages, variables)

        quarter = model.context // 4
        most = model.context - min(longest_reply or quarter, 2 * quarter)
        if len(prompt(0)) <= most or not self._turns:
            return 0, prompt(0)
        # A tool's result stays with the question that led to it.
        sent = [*(messages for messages, _ in self._turns), said]
        starts = [at for at, messages in enumerate(sent) if not at or messages[0]["role"] == "user"]

        def first_within(size: int) -> int:
            found = bisect_left(starts, True, key=lambda first: len(prompt(first)) <= size)
            return starts[min(found, len(starts) - 1)]

        # What is kept must be computed again, so it also makes room for the next few turns.
        first = first_within(most - quarter)
        if first == starts[-1] and len(starts) > 1 and len(prompt(starts[-2])) <= most:
            first = starts[-2]
        return first, prompt(first)


def _messages_of(turns: list[_Turn]) -> list[dict[str, Any]]:
    return [
        message
        for said, reply in turns
        for message in (*said, {"role": "assistant", "content": reply.text})
    ]


def _as_messages(message: Any, context: int) -> list[dict[str, Any]]:
    several = message if isinstance(message, list | tuple) else [message]
    if several and all(isinstance(each, Mapping) for each in several):
        return [dict(each) for each in several]
    require_text(message, context)
    return [{"role": "user", "content": message}]
