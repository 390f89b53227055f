"""Speech to verify and calibrate on.

passage.opus is two halves of 30 s, in which espeak-ng reads the first two paragraphs of
passage.txt, in the voices en-us and en-gb+f3.
"""

import functools
from collections.abc import Iterator
from importlib.resources import as_file, files
from typing import Any

import numpy as np

from pippin.errors import PippinError
from pippin.runtime.audio import read_audio
from pippin.runtime.samples import listed
from pippin.verification.prose import share_of

# Speed, level and noise. A faster reading is higher too, like another voice.
_TAKES = {
    "speech": (1.0, 1.0, 0.0),
    "quiet speech": (1.15, 0.03, 1e-4),
    "noisy speech": (0.9, 0.3, 2e-3),
}
# Seconds. Each clip starts this far after the one before.
_STRIDE = 23


@functools.lru_cache(len(_TAKES))
def spoken_passage(rate: int) -> np.ndarray:
    """A minute of clear speech."""
    with as_file(files(__package__).joinpath("passage.opus")) as file:
        return read_audio(file, rate)


def passage_clip(rate: int, length: int, number: int, seed: int = 0) -> tuple[str, np.ndarray]:
    """A title and so many samples. Successive numbers are clear, quiet and noisy by turns."""
    title = list(_TAKES)[number % len(_TAKES)]
    speed, level, noise = _TAKES[title]
    places = np.arange(length) + number * _STRIDE * rate
    spoken = spoken_passage(round(rate / speed))
    clip = spoken[share_of(len(spoken), seed)].take(places, mode="wrap")
    return title, clip * level + noise * np.random.default_rng(number).standard_normal(
        length, np.float32
    )


def given_clips(given: Any, rate: int, longest: int) -> Iterator[np.ndarray]:
    """The user's files or arrays, cut into equal clips of at most `longest` samples."""
    for sound in listed(given):
        try:
            samples = read_audio(sound, rate)
        except PippinError as error:
            raise PippinError(f"A speech model is tried on recordings. {error}") from None
        yield from np.array_split(samples, -(-len(samples) // longest))
