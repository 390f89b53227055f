"""A loaded language model: scoring, generating, and conversations that keep their cache."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy.typing as npt

from pippin.errors import PippinError
from pippin.generation.chat import Chat
from pippin.generation.images import open_images, takes_no, with_media
from pippin.generation.options import USUAL_LENGTH, Length, Options, split_options, unknown_option
from pippin.generation.prefixes import PrefixCache
from pippin.generation.session import Session, TextModel, checked_ids
from pippin.generation.stream import Stream
from pippin.generation.text import TEMPLATE_ARGUMENTS, Messages, require_text

Prompt = str | Messages | npt.ArrayLike


class Generator(TextModel):
    """Each running call and each chat has a state of its own, so threads can share a generator."""

    def generate(self, prompt: Prompt = "", max_new_tokens: Length = "auto", **options: Any) -> str:
        """The new text. Takes the options of `stream`."""
        return "".join(self.stream(prompt, max_new_tokens, **options))

    def stream(
        self,
        prompt: Prompt = "",
        max_new_tokens: Length = "auto",
        *,
        chat: bool = False,
        images: Any = None,
        audio: Any = None,
        session: Session | None = None,
        **options: Any,
    ) -> Stream:
        """The new text, piece by piece.

        The prompt is text, token ids or a list of messages; `chat` makes text a user's message.
        `images` are files, Pillow images or arrays, for a vision-language model to answer about.
        `audio` is a file or samples, for an audio language model. With no prompt, it transcribes.
        To an encoder-decoder the prompt is the source, as `session` takes it.
        `options` are `stop`, `seed`, those of transformers' `generate`, such as `temperature` and
        `logits_processor`, and the chat template's, such as `tools`. `session` is the cache to
        use, in place of an earlier call's.
        """
        options, variables = split_options(options)
        usual = None if self.start_tokens else USUAL_LENGTH
        chosen = Options.of(self.settings, usual, max_new_tokens=max_new_tokens, **options)
        media = self.open_media(None if self.start_tokens else images, audio)
        if self.start_tokens:
            if chat or session:
                raise PippinError(
                    "An encoder-decoder does not chat or share a session. Give it a plain prompt."
                )
            if variables:
                raise unknown_option(min(variables))
            source, start = self._source_and_start(prompt, open_images(images))
            return Stream(self.session(source=source), start, chosen)
        tokens, continues = self._encode(prompt, chat, variables, media)
        if session is not None and getattr(session, "model", None) is not self:
            raise PippinError("session must be one that this model's session() gave.")
        # Rounding depends on how a prompt was cut into calls, and a seed must repeat exactly.
        if session or (chosen.samples and chosen.seed is not None):
            return Stream(session or self.session(), tokens, chosen, continues=continues)
        session = self._prefixes.take(self, checked_ids(tokens, self.vocabulary))
        return Stream(session, tokens, chosen, continues=continues, release=self._prefixes.keep)

    def chat(self, system: str | None = None, **options: Any) -> Chat:
        """`options` are those of `stream`, for every turn."""
        return Chat(self, system, **options)

    def _source_and_start(self, prompt: Prompt, images: list[Any]) -> tuple[Any, list[int]]:
        """What an encoder-decoder encodes, and the tokens that its reply starts with."""
        if images:
            raise takes_no("image")
        return prompt, self.start_tokens

    @cached_property
    def _prefixes(self) -> PrefixCache:
        return PrefixCache()

    def _encode(
        self, prompt: Prompt, chat: bool, variables: dict[str, Any], media: list[Any]
    ) -> tuple[Any, bool]:
        """The prompt's tokens, and whether the reply continues its text."""
        if isinstance(prompt, str):
            hearing = self.media and self.media.about.hearing
            if hearing and hearing.request and len(media) == 1 and not (prompt or variables):
                return self.encode_with(hearing.request, media), False
            require_text(prompt or " " * len(media), self.context)
            placeholder = self.media.about.placeholder if media and self.media else ""
            is_question = bool(media) and not (placeholder and placeholder in prompt)
            chat = chat or (is_question and self.text.has_chat_template)
            if chat or variables.keys() & TEMPLATE_ARGUMENTS:
                prompt = [{"role": "user", "content": prompt}]
            elif is_question:
                prompt = placeholder * len(media) + prompt
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            continues = bool(variables.get("continue_final_message"))
            return self.encode_chat(with_media(prompt, media), variables), continues
        if variables:
            raise unknown_option(min(variables))
        if media and not isinstance(prompt, str):
            raise PippinError(
                "With images or audio, the prompt must be text or messages, not token ids."
            )
        return self.encode_with(prompt, media) if isinstance(prompt, str) else prompt, True
