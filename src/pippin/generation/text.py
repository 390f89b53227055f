"""Between text and tokens, by the tokenizer and chat template that a package carries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from tokenizers import Tokenizer

from pippin.errors import PippinError
from pippin.package.language_model import CHAT_TEMPLATE_FILE, TOKENIZER_FILE

Messages = Sequence[Mapping[str, str]]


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
        try:
            tokenizer = Tokenizer.from_buffer(self._attachments[TOKENIZER_FILE])
        except ValueError as error:
            raise PippinError(f"The tokenizer is damaged ({error}). Convert again.") from None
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

    def encode_chat(self, messages: Messages) -> list[int]:
        # It renders in Jinja's sandbox. Imported here, as plain prompts need not wait for it.
        from transformers.utils.chat_template_utils import render_jinja_template

        self.require_chat_template()
        try:
            rendered, _ = render_jinja_template(  # type: ignore[str-unpack]
                [list(map(dict, messages))],
                chat_template=self._attachments[CHAT_TEMPLATE_FILE].decode(),
                add_generation_prompt=True,
                **self.special_tokens,  # type: ignore[arg-type]
            )
        except Exception as error:  # A template can raise anything that an expression can.
            raise PippinError(f"The chat template refuses these messages: {error}") from None
        return self.encode(rendered[0], add_special_tokens=False)

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Text as its tokens arrive, in whole characters. Spacing depends on what it is `after`."""
        decode = self.tokenizer.decode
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
