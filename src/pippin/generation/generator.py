"""A loaded language model: scoring, generating, and conversations that keep their cache."""

from collections.abc import Mapping
from typing import Any

import numpy.typing as npt

from pippin.errors import PippinError
from pippin.generation.chat import Chat
from pippin.generation.options import Length, Options
from pippin.generation.session import TextModel
from pippin.generation.stream import Stream
from pippin.generation.text import Messages, require_text

Prompt = str | Messages | npt.ArrayLike


class Generator(TextModel):
    """Each call and each chat has a state of its own, so threads can share one generator."""

    def generate(self, prompt: Prompt, max_new_tokens: Length = "auto", **options: Any) -> str:
        """The new text. Takes the options of `stream`."""
        return "".join(self.stream(prompt, max_new_tokens, **options))

    def stream(
        self, prompt: Prompt, max_new_tokens: Length = "auto", *, chat: bool = False, **options: Any
    ) -> Stream:
        """The new text, piece by piece.

        The prompt is text, token ids or a list of messages; `chat` makes text a user's message.
        To an encoder-decoder it is the source, as `session` takes it.
        `options` are `stop`, `temperature`, `top_k`, `top_p`, `seed`, and any of the checkpoint's
        `settings`, such as `repetition_penalty`.
        """
        chosen = Options.of(self.settings, max_new_tokens=max_new_tokens, **options)
        if self.start_tokens:
            if chat:
                raise PippinError("An encoder-decoder does not chat. Give it a plain prompt.")
            return Stream(self.session(source=prompt), self.start_tokens, chosen)
        if isinstance(prompt, str):
            require_text(prompt, self.context)
            if not chat:
                return Stream(self.session(), self.text.encode(prompt), chosen, continues=True)
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return Stream(self.session(), self.text.encode_chat(prompt), chosen)
        return Stream(self.session(), prompt, chosen, continues=True)

    def chat(self, system: str | None = None) -> Chat:
        return Chat(self, system)
