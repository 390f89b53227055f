"""What was said in a recording, and when."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pippin.progress import Steps
from pippin.runtime.audio import Recording

_SUBTITLE_WIDTH = 42
# With no timestamps to go by, a window ends in the quietest tenth of a second of its last third.
_PAUSE_SECONDS, _SEARCHED = 0.1, 1 / 3


class Span(NamedTuple):
    """Text with the spaces around it, between two samples."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Segment:
    start: float
    """In seconds from the start of the recording."""
    end: float
    text: str


@dataclass
class Transcript:
    text: str = ""
    language: str | None = None
    """A code such as "en", from a model that tells languages apart."""
    duration: float = 0.0
    """Of the recording, in seconds."""
    segments: list[Segment] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text

    def srt(self) -> str:
        """As SubRip subtitles."""
        return "".join(
            f"{number}\n{_clock(each.start)} --> {_clock(each.end)}\n"
            f"{textwrap.fill(each.text, _SUBTITLE_WIDTH)}\n\n"
            for number, each in enumerate(self.segments, 1)
        )


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", ",")


def between_pauses(
    recording: Recording, window: int, text_of: Callable[[np.ndarray], Iterable[str]]
) -> Iterator[Span]:
    """The text of each run of at most `window` samples."""
    start, size = 0, round(_PAUSE_SECONDS * recording.rate)
    while len(samples := recording.read(start, window + 1)):
        if len(samples) > window:
            count = max(int(window * _SEARCHED) // size, 1)
            stretches = np.array_split(samples[window - count * size : -1], count)
            quietest = np.argmin([np.square(each).sum() for each in stretches])
            samples = samples[: window - (count - quietest) * size + size // 2]
        yield Span(start, start + len(samples), " " + "".join(text_of(samples)).strip())
        start += len(samples)


def filled(
    transcript: Transcript, spans: Iterable[Span], recording: Recording, progress: bool
) -> Transcript:
    """Gathers spans as they are decoded. One with no text only shows progress."""
    pieces = []
    with Steps(progress).step("Transcribing") as advance:
        for span in spans:
            pieces.append(span.text)
            advance(span.end, max(span.end, recording.length))
            if text := span.text.strip():
                start, end = (round(at / recording.rate, 3) for at in (span.start, span.end))
                transcript.segments.append(Segment(start, end, text))
    transcript.text = "".join(pieces).strip()
    transcript.duration = recording.length / recording.rate
    return transcript
