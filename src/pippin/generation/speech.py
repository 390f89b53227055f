"""An encoder-decoder that takes sound, of any length."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from pippin.errors import PippinError
from pippin.generation.generator import Generator
from pippin.generation.options import Length, Options
from pippin.generation.session import Session
from pippin.generation.stream import Stream
from pippin.generation.transcript import Span, Transcript, between_pauses, filled
from pippin.generation.whisper import WhisperLoop, prompt_for, with_language
from pippin.package.metadata import damaged
from pippin.package.speech import AUDIO, FEATURES, LENGTH, MASK, Audio, Whisper
from pippin.package.whisperkit import MEL
from pippin.runtime import LoadedModel
from pippin.runtime.audio import Recording, Sound, read_audio


class SpeechGenerator(Generator):
    """Its front end and encoder take a window of sound, and its decoder writes the text."""

    @cached_property
    def sample_rate(self) -> int:
        if (audio := Audio.read(self.driver.parts[0].package)) is None:
            raise damaged("it has no sample rate")
        return audio.sample_rate

    @cached_property
    def window(self) -> int:
        """The most samples that the encoder hears at once."""
        return self._front_end.interface.inputs[0].shape[-1]

    @cached_property
    def whisper(self) -> Whisper | None:
        return Whisper.read(self.driver.parts[0].package)

    @cached_property
    def _front_end(self) -> LoadedModel:
        parts = self.driver.parts
        return parts[MEL] if self.layout == "whisperkit" else parts[0].entry(FEATURES)

    def generate(self, prompt: Any = None, max_new_tokens: Length = "auto", **options: Any) -> str:
        """The text of `transcribe`, given `audio=`."""
        return "".join(self.stream(prompt, max_new_tokens, **options)).strip()

    def stream(  # type: ignore[override]
        self,
        prompt: Any = None,
        max_new_tokens: Length = "auto",
        *,
        audio: Sound | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """The text, a segment at a time. Takes the options of `transcribe`.

        Without `audio`, the prompt may be a dict of the encoder's own inputs.
        """
        if audio is None and isinstance(prompt, Mapping):
            session = self.session(source=prompt)
            chosen = Options.of(self.settings, None, max_new_tokens=max_new_tokens, **options)
            return Stream(session, self.opening(session), chosen)
        if audio is None:
            raise PippinError("This model takes sound. Pass audio=, or use `pippin transcribe`.")
        recording = Recording(audio, self.sample_rate)
        spans = self._spans(
            recording, Transcript(), prompt, max_new_tokens=max_new_tokens, **options
        )
        return (span.text for span in spans if span.text)

    def transcribe(
        self, audio: Sound, *, prompt: str | None = None, progress: bool = False, **options: Any
    ) -> Transcript:
        """`audio` is a file, or samples at `sample_rate`.

        For Whisper, `language` is by default detected, `task="translate"` writes English, and
        `prompt` is text that might have come before, such as names. With `timestamps=True`, as for
        any recording longer than a window, there is a segment for each phrase. Other options are
        those of `Generator.stream`, and hold for each window.
        """
        recording, transcript = Recording(audio, self.sample_rate), Transcript()
        spans = self._spans(recording, transcript, prompt, **options)
        return filled(transcript, spans, recording, progress)

    def opening(self, session: Session) -> list[int]:
        """The tokens that a transcript starts with. Whisper's language is detected."""
        about = self.whisper
        return with_language(about.prompt, about, session) if about else self.start_tokens

    def source_inputs(self, source: Any) -> dict[str, Any]:
        """A source may also be one window of sound, alone or under the name "audio"."""
        if isinstance(source, Mapping) and AUDIO in source:
            source = source[AUDIO]
        if source is None or isinstance(source, Mapping):
            return super().source_inputs(source)
        samples = read_audio(source, self.sample_rate)
        if len(samples) > self.window:
            raise PippinError(
                f"The encoder hears at most {self.window:,} samples. Use `transcribe` for more."
            )
        shape = self._front_end.interface.inputs[0].shape
        given = {AUDIO: np.pad(samples, (0, self.window - len(samples))).reshape(shape)}
        if self.whisper:
            return self._front_end.run(given)
        outputs = self._front_end.run(given | {LENGTH: np.array([len(samples)], np.int32)})
        frames = max(int(outputs.pop(MASK).sum()), 1)
        return {name: features[:, :frames] for name, features in outputs.items()}

    def _spans(
        self,
        recording: Recording,
        transcript: Transcript,
        prompt: str | None,
        *,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = False,
        **given: Any,
    ) -> Iterator[Span]:
        """Checks the options now, and decodes later."""
        options = Options.of(self.settings, None, **given)
        if not (about := self.whisper):
            if prompt or language or task:
                raise PippinError("Only Whisper takes a prompt, a language or a task. Give none.")
            return between_pauses(
                recording,
                self.window,
                lambda samples: Stream(self.session(source=samples), self.start_tokens, options),
            )
        if "max_length" not in given and options.max_new_tokens is None:
            # Unlike other models', Whisper's limit does not count the prompt.
            options.max_new_tokens = options.max_length
        (feature,) = self._front_end.interface.outputs
        loop = WhisperLoop(self, about, feature, self.window, options)
        prompt_tokens = prompt_for(about, language, task)
        return loop.spans(recording, transcript, loop.earlier(prompt), prompt_tokens, timestamps)
