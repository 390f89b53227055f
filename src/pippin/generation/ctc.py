"""Transcribes with a CTC model, which gives each frame of sound a piece of text or a blank."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from pippin.errors import PippinError
from pippin.generation.transcript import Span, Transcript, filled
from pippin.package.metadata import damaged
from pippin.package.speech import Audio, Ctc
from pippin.runtime import LoadedModel
from pippin.runtime.audio import Recording, Sound, lengths_taken, padded

# At each end of a window, this share is only context for the rest.
_CONTEXT = 1 / 6
# A segment ends at a pause, or at the first word that would not fit a subtitle.
_PAUSE_SECONDS, _MOST_SECONDS, _MOST_CHARACTERS = 0.4, 7, 72


class CtcModel:
    def __init__(self, model: LoadedModel, about: Ctc) -> None:
        if (audio := Audio.read(model.package)) is None:
            raise damaged("it has no sample rate")
        self.sample_rate = audio.sample_rate
        self._model, self._about, self._input = model, about, audio.input
        functions = (model.package.functions[name] for name in model.functions)
        self._lengths = lengths_taken(each.interface.inputs[0] for each in functions)

    def generate(self, prompt: None = None, *, audio: Sound | None = None, **options: Any) -> str:
        """The text of `transcribe`."""
        if prompt is not None or audio is None:
            raise PippinError("This model takes sound, and no prompt. Pass only audio=.")
        return self.transcribe(audio, **options).text

    def transcribe(
        self, audio: Sound, *, timestamps: bool = True, progress: bool = False, **options: Any
    ) -> Transcript:
        """`audio` is a file, or samples at `sample_rate`. There are always timestamps."""
        if given := [name for name, value in options.items() if value is not None]:
            raise PippinError(
                f"Leave out {given[0]}: a CTC model only writes down what it hears, in the"
                " language that it was trained on."
            )
        recording = Recording(audio, self.sample_rate)
        return filled(Transcript(), self._segments(self._pieces(recording)), recording, progress)

    def _classes(self, recording: Recording) -> Iterator[int]:
        """The likeliest of each frame. Windows overlap, as in transformers' pipeline."""
        frame = self._about.frame
        window = self._lengths[-1].stop - 1
        margin = round(window * _CONTEXT / frame)
        step = window // frame - 2 * margin
        for start in itertools.count(0, max(step, 1) * frame):
            samples = recording.read(start, window + 1)
            outputs = self._model.run({self._input: padded(samples[:window], self._lengths)})
            logits = next(iter(outputs.values()))[0, : -(-len(samples) // frame)]
            if logits.shape[-1] != len(self._about.pieces):
                raise damaged("its pieces of text are not one for each class")
            if not logits.isfinite().all():
                raise PippinError(
                    "The model's logits are not finite: this sound overflows float16. Convert"
                    ' again with precision="float32".'
                )
            is_last = len(samples) <= window
            kept = slice(margin if start else 0, None if is_last else margin + step)
            yield from logits[kept].argmax(-1).tolist()
            if is_last:
                return

    def _pieces(self, recording: Recording) -> Iterator[Span]:
        """A run of one class is one piece."""
        end = 0
        for number, run in itertools.groupby(self._classes(recording)):
            start, end = end, end + self._about.frame * sum(1 for _ in run)
            yield Span(start, end, self._about.pieces[number])

    def _segments(self, pieces: Iterable[Span]) -> Iterator[Span]:
        line = None
        for word in _words(pieces):
            if line and (
                word.start - line.end > _PAUSE_SECONDS * self.sample_rate
                or word.end - line.start > _MOST_SECONDS * self.sample_rate
                or len(line.text + word.text) > _MOST_CHARACTERS
            ):
                yield line
                line = None
            line = Span(line.start, word.end, line.text + word.text) if line else word
        if line:
            yield line


def _words(pieces: Iterable[Span]) -> Iterator[Span]:
    """Each has the spaces before it. In a script with no spaces, a word ends by its length."""
    word, spaces = None, ""
    for piece in pieces:
        if not piece.text.strip():
            spaces += piece.text
            continue
        text, spaces = spaces + piece.text, ""
        if word and (text[0].isspace() or len(word.text) >= _MOST_CHARACTERS // 2):
            yield word
            word = None
        word = Span(
            word.start if word else piece.start, piece.end, word.text + text if word else text
        )
    if word:
        yield word
