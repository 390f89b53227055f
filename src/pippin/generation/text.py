"""Between text and tokens, by the tokenizer and chat template that a package carries."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial

from tokenizers import Tokenizer

from pippin.errors import PippinError
from pippin.generation.template import render
from pippin.package.language_model import CHAT_TEMPLATE_FILE, TOKENIZER_FILE

Messages = Sequence[Mapping[str, str]]
TOKENIZER_CONFIG_FILE = "tokenizer/tokenizer_config.json"
"""For settings that tokenizer.json has no place for, and those that swift-transformers needs."""
# Characters. Tokenizing a text far beyond the context would only take time and memory.
_LONGEST_TOKEN = 256


def tokenizer_settings(attachments: Mapping[str, bytes]) -> dict[str, object]:
    try:
        return dict(json.loads(attachments.get(TOKENIZER_CONFIG_FILE, "{}")))
    except (ValueError, TypeError) as error:
        raise _damaged(error) from None


def load_tokenizer(attachments: Mapping[str, bytes]) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_buffer(attachments[TOKENIZER_FILE])
    except ValueError as error:
        raise _damaged(error) from None
    splits = tokenizer_settings(attachments).get("split_special_tokens")
    tokenizer.encode_special_tokens = bool(splits)
    return tokenizer


def _damaged(error: Exception) -> PippinError:
    return PippinError(f"The tokenizer is damaged ({error}). Convert again.")


class Text:
    def __init__(self, attachments: Mapping[str, bytes], special_tokens: dict[str, str]) -> None:
        self._attachments = attachments
        self.special_tokens = special_tokens
        self.has_tokenizer = TOKENIZER_FILE in attachments
        self.has_chat_template = CHAT_TEMPLATE_FILE in attachments

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.has_tokenizer:
            raise PippinError(
                "This package has no tokenizer, so it takes only token ids. Convert a Hub id or a"
                " folder that has one, or pass tokenizer= to convert."
            )
        tokenizer = load_tokenizer(self._attachments)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise PippinError("The prompt is not valid UTF-8 text.") from None
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def require_chat_template(self) -> None:
        if not self.has_chat_template:
            raise PippinError(
                "This package has no chat template, so it can only continue text. Generate without"
                " chat, or convert an instruction-tuned model."
            )

    def render_chat(self, messages: Messages) -> str:
        self.require_chat_template()
        for message in messages:
            keys = message.keys() if isinstance(message, Mapping) else set()
            if "role" not in keys or not keys & {"content", "tool_calls"}:
                raise PippinError(
                    f'A message needs a "role" and "content", unlike {message!r:.80}.'
                )
        plain = [{key: v for key, v in each.items() if v is not None} for each in messages]
        return render(
            self._attachments[CHAT_TEMPLATE_FILE].decode(errors="replace"),
            {**self.special_tokens, "messages": plain, "add_generation_prompt": True},
        )

    def encode_chat(self, messages: Messages) -> list[int]:
        return self.encode(self.render_chat(messages), add_special_tokens=False)

    def completes(self, tokens: Sequence[int], stops: Sequence[str]) -> bool:
        """Whether the last token completes one of these strings."""
        tail = list(tokens[-max(len(stop.encode()) for stop in stops) - 2 :])
        before, after = self.tokenizer.decode_batch([tail[:-1], tail], skip_special_tokens=False)
        return any(after.count(stop) > before.count(stop) for stop in stops)

    def decode(
        self, tokens: Iterable[int], after: Sequence[int] = (), skip_special: bool = True
    ) -> Iterator[str]:
        """Text as its tokens arrive, in whole characters. Spacing depends on what it is `after`."""
        decode = partial(self.tokenizer.decode, skip_special_tokens=skip_special)
        shown, piece = list(after[-8:]), ""
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            piece = decode(shown + waiting)[len(decode(shown)) :]
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                shown, waiting, piece = waiting, [], ""
        if piece:
            yield piece


def require_text(prompt: str, context: int) -> None:
    if not isinstance(prompt, str):
        raise PippinError(f"A message must be text, not {type(prompt).__name__}.")
    if not prompt:
        raise PippinError("The prompt is empty. Give some text.")
    if len(prompt) > context * _LONGEST_TOKEN:
        raise PippinError(
            f"The prompt has {len(prompt):,} characters, far more than {context} tokens can hold."
            " Shorten it, or convert again with a larger context."
        )


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first stop string. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        starts = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
