"""One text in a model's cache: tokens go in, and logits come out."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from pippin.errors import PippinError
from pippin.generation.audio import AudioPrompts, recordings
from pippin.generation.drivers import Driver, Encoded
from pippin.generation.images import ImagePrompts, kinds_in, open_images, takes_no
from pippin.generation.media import MediaToken
from pippin.generation.state import TextState
from pippin.generation.text import Messages, Text, require_text
from pippin.package.generation import GenerationSettings
from pippin.package.language_model import SOURCE_IDS, LanguageModel
from pippin.package.media import Media
from pippin.runtime import Observer, features


class TextModel:
    """A loaded language model as far as its logits. `Generator` adds the choosing of tokens."""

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
        self.start_tokens = about.start_tokens
        """What an encoder-decoder's text begins with. Empty for any other model."""
        self.source_vocabulary = about.source_vocabulary
        package = driver.parts[0].package
        media = Media.read(package)
        kind = AudioPrompts if media and media.hearing else ImagePrompts
        self.media = kind(media, package.attachments, text) if media else None
        """Set if its prompts may have images, or else recordings."""

    def open_media(self, images: Any = None, audio: Any = None) -> list[Any]:
        """Pillow images or arrays of samples, whichever the model takes."""
        if opened := open_images(images):
            self._prompts_with("image")
        return [self._prompts_with("audio").open(each) for each in recordings(audio)] or opened

    def _prompts_with(self, kind: str) -> ImagePrompts:
        if not self.media or self.media.kind != kind:
            raise takes_no(kind)
        return self.media

    def encode(self, text: str, images: Any = None, audio: Any = None) -> list[int]:
        """The tokens of a text with a placeholder for each image or recording, which they carry."""
        return self.encode_with(text, self.open_media(images, audio))

    def encode_with(self, text: str, opened: list[Any]) -> list[int]:
        """Like `encode`, given what `open_media` gave."""
        return self.media.encode(text, opened) if self.media and opened else self.text.encode(text)

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] = {}) -> list[int]:
        for kind in kinds_in(messages):
            self._prompts_with(kind)
        return (self.media or self.text).encode_chat(messages, variables)

    def logits(self, token_ids: npt.ArrayLike, *, source: Any = None) -> np.ndarray:
        """Float32 logits of shape (len, vocabulary), from a fresh state."""
        return self.session(source=source).feed(token_ids)

    def session(
        self, observer: Observer | None = None, *, source: Any = None, reach: int = 0
    ) -> "Session":
        """An empty cache. `observer` is told the results of every op that runs on it.

        An encoder-decoder needs a `source`, which is encoded here, once: text, token ids, or a
        dict of the encoder's inputs. With a ladder of contexts, the session uses no rung of fewer
        than `reach` positions.
        """
        observer, encoded, tokens = observer or self.observer, Encoded(), None
        if self.start_tokens or source is not None:
            inputs = self.source_inputs(source)
            encoded = self.driver.encode(inputs, observer)
            tokens = inputs[SOURCE_IDS][0].tolist() if SOURCE_IDS in inputs else None
        return Session(self, observer, min(reach, self.context), encoded, tokens)

    def source_inputs(self, source: Any) -> dict[str, Any]:
        """A source as the encoder's inputs, not yet padded."""
        if not self.start_tokens:
            raise PippinError("Only an encoder-decoder takes a source. Leave it out.")
        if isinstance(source, str) and self.source_vocabulary:
            require_text(source, self.driver.contracts[0].encoders[-1].source)
            source = self.text.encode(source)
        if not isinstance(source, Mapping):
            if source is None or not self.source_vocabulary:
                raise PippinError(
                    "This encoder-decoder needs a source. Its encoder takes"
                    f" {features.describe(self.driver.source_features()[-1])}."
                )
            source = {SOURCE_IDS: source}
        inputs = dict(source)
        if self.source_vocabulary and SOURCE_IDS in inputs:
            ids = checked_ids(inputs[SOURCE_IDS], self.source_vocabulary)
            inputs[SOURCE_IDS] = torch.tensor([ids])
        return inputs


class Session:
    """A cache, and the tokens that it holds."""

    def __init__(
        self,
        model: TextModel,
        observer: Observer | None,
        reach: int,
        encoded: Encoded,
        source_tokens: list[int] | None,
    ) -> None:
        self.model = model
        self.tokens: list[int] = []
        self.observer = observer
        self.source_tokens = source_tokens
        """What an encoder-decoder's encoder read, if that was text."""
        self._reach, self._encoded = reach, encoded
        self._state = TextState(model.driver, reach, encoded)

    def branch(self) -> "Session":
        """Another session over the same source, with no tokens."""
        return Session(self.model, self.observer, self._reach, self._encoded, self.source_tokens)

    def copy_from(self, other: "Session") -> None:
        """Takes the text and the cache of a session over the same source."""
        self.tokens = list(other.tokens)
        self._state.copy_from(other._state)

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
            raise context_full(len(self.tokens) + len(tokens), self.model.context)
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
        return checked_ids(token_ids, self.model.vocabulary)


def checked_ids(token_ids: Any, vocabulary: int) -> list[int]:
    if isinstance(token_ids, list | tuple) and any(isinstance(x, MediaToken) for x in token_ids):
        # A model may have no logits for these.
        checked_ids([0 if isinstance(x, MediaToken) else x for x in token_ids], vocabulary)
        return [x if isinstance(x, MediaToken) else int(x) for x in token_ids]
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
        if not 0 <= extreme < vocabulary:
            raise PippinError(
                f"The token id {extreme} is outside this model's vocabulary, 0 to {vocabulary - 1}."
            )
    return ids.ravel().tolist()


def context_full(needed: int, context: int) -> PippinError:
    return PippinError(
        f"The context is full: this needs {needed} tokens, and the package holds {context}."
        " Shorten the text, or convert again with a larger context."
    )
