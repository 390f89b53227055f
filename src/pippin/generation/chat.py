"""A conversation that keeps its cache."""

from typing import Any

from pippin.generation.options import Length, Options
from pippin.generation.session import TextModel
from pippin.generation.stream import Stream
from pippin.generation.text import require_text


class Chat:
    """A conversation. Each turn feeds only the tokens that the cache does not hold yet."""

    def __init__(self, model: TextModel, system: str | None = None) -> None:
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

    def send(self, message: str, max_new_tokens: Length = "auto", **options: Any) -> str:
        """The reply. Takes the options of `Generator.stream`."""
        return "".join(self.stream(message, max_new_tokens, **options))

    def stream(self, message: str, max_new_tokens: Length = "auto", **options: Any) -> Stream:
        """The reply, piece by piece. The conversation remembers as much of it as was read."""
        model = self._session.model
        chosen = Options.of(model.settings, None, max_new_tokens=max_new_tokens, **options)
        require_text(message, model.context)
        messages = [*self.messages, {"role": "user", "content": message}]
        reply = Stream(self._session, model.text.encode_chat(messages), chosen)
        if self._latest:
            self._latest.close()  # Its cache is about to change.
        self._latest = reply
        self._turns.append((message, reply))
        return reply

    def clear(self) -> None:
        self._turns.clear()
