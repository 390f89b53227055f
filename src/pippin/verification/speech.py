"""Speech to verify and calibrate on.

passage.opus is two halves of 30 s, in which espeak-ng reads the first two paragraphs of
passage.txt, in the voices en-us and en-gb+f3.
"""

from collections.abc import Iterator
from importlib.resources import as_file, files
from typing import Any

import numpy as np

from pippin.errors import PippinError
from pippin.runtime.audio import read_audio
from pippin.runtime.samples import listed

_SECONDS = 30
# Speed, level and noise. A faster reading is higher too, like another voice.
_TAKES = ((1.0, 1.0, 0.0), (1.15, 0.03, 3e-4), (0.9, 0.3, 1e-2))


def spoken_passage(rate: int) -> np.ndarray:
    """A minute of clear speech."""
    with as_file(files(__package__).joinpath("passage.opus")) as file:
        return read_audio(file, rate)


def speech_clips(rate: int, length: int, given: Any = None) -> Iterator[np.ndarray]:
    """Clips of at most `length` samples, from the files or arrays that the user has given.

    With none, they are of the passage: clear, quiet and noisy by turns.
    """
    if given is not None:
        for sound in listed(given):
            try:
                samples = read_audio(sound, rate)
            except PippinError as error:
                raise PippinError(f"A speech model is tried on recordings. {error}") from None
            yield from np.array_split(samples, -(-len(samples) // length))
        return
    random = np.random.default_rng(0)
    takes = [(spoken_passage(round(rate / speed)), level, noise) for speed, level, noise in _TAKES]
    for start in range(0, 2 * _SECONDS * rate, length):
        for number, (samples, level, noise) in enumerate(takes):
            clip = np.roll(samples, -start - number * len(samples) // 2)[:length]
            yield clip * level + noise * random.standard_normal(len(clip), np.float32)
