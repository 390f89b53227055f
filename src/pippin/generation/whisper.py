"""Whisper's decoding: its prompt, its timestamps, and its windows over a long recording."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pippin.errors import PippinError, require_choice
from pippin.generation.logits_processors import rules
from pippin.generation.options import Options
from pippin.generation.session import Session, TextModel
from pippin.generation.stream import Stream
from pippin.generation.transcript import Span, Transcript
from pippin.package.interface import Feature
from pippin.package.speech import Timestamps, Whisper
from pippin.runtime.audio import Recording

# So many frames at each end of a window reach beyond it.
_EDGE = 4
# Features have a floor this far below the peak.
_RANGE = 2


def language_code(language: str, about: Whisper) -> str:
    """From a code, a name in English or a token."""
    code = str(language).lower().strip("<|>")
    if code not in about.languages:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE.get(code, code)
    if code not in about.languages:
        known = ", ".join(sorted(about.languages))
        raise PippinError(f"This model has no language {language!r}. It has {known}.")
    return code


def prompt_for(about: Whisper, language: str | None, task: str | None) -> list[int | None]:
    """With None for a language that is yet to be detected."""
    if not about.languages and (language or "en").lower() in ("en", "english"):
        return list(about.prompt)
    if not about.languages:
        raise PippinError("This model knows only English. Leave out language.")
    if language is None and task is None:
        return list(about.prompt)

    def usual(choices: dict[str, int]) -> Any:
        return next((name for name, token in choices.items() if token in about.prompt), None)

    language, task = language or usual(about.languages), task or usual(about.tasks) or "transcribe"
    require_choice("task", task, about.tasks)
    spoken = about.languages[language_code(language, about)] if language else None
    off = [about.timestamps.off] if about.timestamps else []
    return [about.prompt[0], spoken, about.tasks[task], *off]


def with_language(prompt: list[Any], about: Whisper, session: Session) -> list[int]:
    """Fills in the language that is likeliest after the first token."""
    if None not in prompt:
        return prompt
    logits = session.advance(prompt[:1])
    detected = max(about.languages.values(), key=logits.__getitem__)
    return [detected if token is None else token for token in prompt]


class Phrase(NamedTuple):
    start: int
    """In samples from the start of the window."""
    end: int
    tokens: list[int]


def phrases(
    tokens: list[int], timestamps: Timestamps | None, length: int
) -> tuple[list[Phrase], int]:
    """The finished phrases of a window of so many samples, and where the next window starts.

    A phrase lies between two times. One that the window cuts short is left to the next.
    """
    if timestamps is None:
        return [Phrase(0, length, tokens)], length
    zero = timestamps.off + 1
    times = [(token - zero) * timestamps.step if token >= zero else None for token in tokens]

    def words(start: int, stop: int) -> list[int]:
        return [token for token in tokens[start:stop] if token < zero]

    cuts = [at for at in range(1, len(times)) if None not in times[at - 1 : at + 1]]
    if not cuts:
        marks = [time for time in times if time is not None] or [0]
        start = marks[0] if len(marks) > 1 else 0
        return [Phrase(start, marks[-1] or length, words(0, len(tokens)))], length
    is_finished = times[-1] is not None and times[-2] is None
    found = [
        Phrase(times[start] or 0, times[stop - 1] or 0, words(start, stop))
        for start, stop in itertools.pairwise([0, *cuts, *[len(tokens)] * is_finished])
    ]
    return found, length if is_finished else found[-1].end or length


@dataclass
class WhisperLoop:
    """Decodes one recording as transformers' `generate` does."""

    model: TextModel
    about: Whisper
    feature: Feature
    """The front end's output."""
    window: int
    options: Options

    def earlier(self, text: str | None) -> list[int]:
        """The tokens that tell it of text that might have come before."""
        if text is None:
            return []
        if not isinstance(text, str) or self.about.previous is None:
            raise PippinError("A prompt must be text, and the model have a token to mark it with.")
        tokens = self.model.text.encode(" " + text.strip(), add_special_tokens=False)
        # Whisper was trained with at most this much.
        return [self.about.previous, *tokens[2 - self.model.context // 2 :]]

    def spans(
        self,
        recording: Recording,
        transcript: Transcript,
        earlier: list[int],
        prompt: list[Any],
        is_timed: bool,
    ) -> Iterator[Span]:
        """Each window starts where the last finished phrase ended. Sets the language too."""
        times, options, decode = (
            self.about.timestamps,
            self.options,
            self.model.text.tokenizer.decode,
        )
        is_long = len(recording.read(0, self.window + 1)) > self.window
        if times and (is_timed or is_long or times.by_default):
            prompt = [token for token in prompt if token != times.off]
            options.logits_processor.insert(0, self._timestamp_rules(times, len(earlier + prompt)))
        with self._spectrogram(recording, is_long) as features_from:
            start, end = 0, max(recording.length // self._hop, 1) * self._hop
            while start < end:
                features = features_from(start // self._hop)
                session = self.model.session(source={self.feature.name: features})
                if not start:
                    prompt = with_language(prompt, self.about, session)
                    codes = {token: code for code, token in self.about.languages.items()}
                    spoken = (codes[token] for token in prompt if token in codes)
                    transcript.language = next(spoken, None) if codes else "en"
                tokens = list(Stream(session, earlier + prompt, options).token_ids())
                found, step = phrases(tokens, times, min(self.window, end - start))
                for phrase in found:
                    first, last = (min(start + at, end) for at in (phrase.start, phrase.end))
                    yield Span(first, last, decode(phrase.tokens, options.skip_special_tokens))
                start += step

    @property
    def _hop(self) -> int:
        return self.window // self.feature.shape[-1]

    def _timestamp_rules(self, times: Timestamps, prompt_length: int) -> Any:
        end_token = min(self.model.stop_tokens, default=0)
        settings = SimpleNamespace(
            no_timestamps_token_id=times.off,
            eos_token_id=end_token,
            bos_token_id=end_token,
            max_initial_timestamp_index=times.latest_start,
        )
        return rules.WhisperTimeStampLogitsProcessor(settings, prompt_length)

    @contextmanager
    def _spectrogram(
        self, recording: Recording, is_long: bool
    ) -> Iterator[Callable[[int], np.ndarray]]:
        """Gives a function from a frame's number to the window of features that starts there.

        As in transformers, the floor follows the peak of the whole recording, and a window past the
        last frame is filled with zeros. The frames wait on disk, so that memory does not grow.
        """
        (_, bands, *_, frames), peak = self.feature.shape, -np.inf
        with tempfile.TemporaryFile() as file:
            for piece in self._pieces(recording) if is_long else [self._frames(recording.read(0))]:
                peak = piece.max(initial=peak)
                file.write(piece.tobytes())

            def read(first: int) -> np.ndarray:
                file.seek(first * bands * 4)
                rows = np.frombuffer(file.read(frames * bands * 4), np.float32).reshape(-1, bands)
                rows = np.pad(rows.clip(min=peak - _RANGE), ((0, frames - len(rows)), (0, 0)))
                return rows.T.reshape(self.feature.shape)

            yield read

    def _pieces(self, recording: Recording) -> Iterator[np.ndarray]:
        """The frames of a long recording, from windows that overlap at their edges."""
        margin = _EDGE * self._hop
        for start in itertools.count(0, self.window - 2 * margin):
            samples = recording.read(start, self.window)
            frames = self._frames(np.pad(samples, (0, margin), "reflect")[: self.window])
            is_last = len(samples) <= self.window - margin
            yield frames[_EDGE if start else 0 : len(samples) // self._hop if is_last else -_EDGE]
            if is_last:
                return

    def _frames(self, samples: np.ndarray) -> np.ndarray:
        """Of shape (frames, bands)."""
        features = self.model.source_inputs(samples)[self.feature.name]
        return features.flatten(0, -2).T.float().numpy(force=True)
