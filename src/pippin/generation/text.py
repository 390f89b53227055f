"""Between text and tokens, by the tokenizer and chat template that a package carries."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any

from tokenizers import Tokenizer

from pippin.errors import PippinError
from pippin.generation.template import render
from pippin.package.language_model import CHAT_TEMPLATE_FILE, TOKENIZER_FILE

Messages = Sequence[Mapping[str, Any]]
TOOL_TEMPLATE_FILE = "tokenizer/additional_chat_templates/tool_use.jinja"
# These lose nothing with a template that does not read them.
_HINTS = {"enable_thinking", "add_generation_prompt"}
TEMPLATE_ARGUMENTS = {"tools", "documents", "continue_final_message", *_HINTS}
"""Those that make a prompt a chat."""
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# Marks where the last message ends. The space shows whether the template trims it.
_END = "PIPPIN_END_OF_MESSAGE "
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
        _require_unicode(text)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def require_chat_template(self) -> None:
        if not self.has_chat_template:
            raise PippinError(
                "This package has no chat template, so it can only continue text. Generate without"
                " chat, or convert an instruction-tuned model."
            )

    def render_chat(self, messages: Messages, variables: Mapping[str, Any] = {}) -> str:
        """`variables` are the keywords of transformers' `apply_chat_template`."""
        self.require_chat_template()
        plain = list(map(_plain_message, messages))
        given = dict(variables)
        file = CHAT_TEMPLATE_FILE
        if "tools" in given:
            given["tools"] = _tool_schemas(given["tools"])
            file = TOOL_TEMPLATE_FILE if TOOL_TEMPLATE_FILE in self._attachments else file
        if continues := given.pop("continue_final_message", False):
            if not isinstance(plain[-1].get("content"), str):
                raise PippinError("continue_final_message needs a last message that is text.")
            plain[-1]["content"] += _END
        text = render(
            self._attachments[file].decode(errors="replace"),
            self.special_tokens
            | {"messages": plain, "add_generation_prompt": not continues}
            | given,
            needed=[name for name, v in given.items() if name not in _HINTS and v != []],
        )
        return _before_end(text) if continues else text

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] = {}) -> list[int]:
        return self.encode(self.render_chat(messages, variables), add_special_tokens=False)

    def completes(self, tokens: Sequence[int], stops: Sequence[str]) -> bool:
        """Whether the last token completes one of these strings."""
        tail = list(tokens[-max(len(stop.encode()) for stop in stops) - 2 :])
        before, after = self.tokenizer.decode_batch([tail[:-1], tail], skip_special_tokens=False)
        return any(after.count(stop) > before.count(stop) for stop in stops)

    def decode(
        self, tokens: Iterable[int], after: Sequence[int] = (), skip_special: bool = True
    ) -> Iterator[str]:
        """Text as its tokens arrive, in whole characters. Spacing depends on what it is `after`."""
        pieces = self._pieces(tokens, after, skip_special)
        cleans_up = tokenizer_settings(self._attachments).get("clean_up_tokenization_spaces")
        return cleaned_up(pieces) if cleans_up else pieces

    def _pieces(
        self, tokens: Iterable[int], after: Sequence[int], skip_special: bool
    ) -> Iterator[str]:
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


def _plain_message(message: Any) -> dict[str, Any]:
    keys = message.keys() if isinstance(message, Mapping) else set()
    if "role" not in keys or not keys & {"content", "tool_calls"}:
        raise PippinError(f'A message needs a "role" and "content", unlike {message!r:.80}.')
    plain = {key: value for key, value in message.items() if value is not None}
    # Templates know a model's reasoning under several names.
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in plain:
            return {"thinking": plain[name], **plain, "reasoning_content": plain[name]}
    return plain


def _tool_schemas(tools: Any) -> list[Any]:
    if not isinstance(tools, list | tuple) or not all(
        isinstance(tool, Mapping) or callable(tool) for tool in tools
    ):
        raise PippinError("tools must be a list of JSON schemas or of documented functions.")
    return [tool if isinstance(tool, Mapping) else _function_schema(tool) for tool in tools]


def _function_schema(function: Any) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as schemas

    try:
        return schemas.get_json_schema(function)
    except (schemas.DocstringParsingException, schemas.TypeHintParsingException) as error:
        raise PippinError(
            f"A tool needs type hints and a Google-style docstring. {error}"
        ) from None


def _before_end(text: str) -> str:
    before, found, after = text.rpartition(_END.strip())
    if not found:
        raise PippinError("The chat template leaves out the last message, so it cannot go on.")
    return before if after.startswith(" ") else before.rstrip()


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PippinError("The prompt is not valid UTF-8 text.") from None


def require_text(prompt: str, context: int) -> None:
    if not isinstance(prompt, str):
        raise PippinError(f"A message must be text, not {type(prompt).__name__}.")
    if not prompt:
        raise PippinError("The prompt is empty. Give some text.")
    _require_unicode(prompt)
    if len(prompt) > context * _LONGEST_TOKEN:
        raise PippinError(
            f"The prompt has {len(prompt):,} characters, far more than {context} tokens can hold."
            " Shorten it, or convert again with a larger context."
        )


def cleaned_up(pieces: Iterable[str]) -> Iterator[str]:
    """Without the spaces that transformers' `clean_up_tokenization_spaces` removes."""

    def clean(text: str) -> str:
        return reduce(lambda text, spaced: text.replace(spaced, spaced.strip()), _SPACED, text)

    held = ""
    for piece in pieces:
        held += piece
        if " " not in held[-max(map(len, _SPACED)) :]:
            yield clean(held)
            held = ""
    if held:
        yield clean(held)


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
