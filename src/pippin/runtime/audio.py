"""Sound as a model takes it: one channel of float32 samples at a given rate."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.package.layout import PathLike, expand

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream

Sound = PathLike | npt.ArrayLike
"""An audio or video file, or samples that are at the model's rate already."""

_log = logging.getLogger(__name__)
# A playlist could otherwise have FFmpeg open other files and addresses.
_ONLY_THIS_FILE = {"protocol_whitelist": "none"}
_MOST_CHANNELS = 8


def read_audio(sound: Sound, rate: int = 16_000) -> np.ndarray:
    """All the samples, of shape (length,), with 1 as full scale."""
    return Recording(sound, rate).read(0)


def lengths_taken(features: Iterable[Feature]) -> list[range]:
    """How many samples these inputs take, on their last axis, from the fewest."""
    found = []
    for feature in features:
        listed = [(shape[-1], shape[-1]) for shape in feature.enumerated or [feature.shape]]
        for low, high in feature.ranges[-1:] if feature.ranges else listed:
            found.append(range(low, high + 1))
    return sorted(found, key=lambda lengths: lengths.stop)


def padded(samples: np.ndarray, lengths: Iterable[range]) -> np.ndarray:
    """With shape (1, length), and as little silence after it as makes one of `lengths`."""
    least = next(each.start for each in lengths if len(samples) < each.stop)
    return np.pad(samples, (0, max(least - len(samples), 0)))[None]


class Recording:
    """Reads forwards through a sound, and holds only the part that was last asked for."""

    def __init__(self, sound: Sound, rate: int) -> None:
        self.rate = rate
        self.length = 0
        """In samples. Until a file has been read to its end, it is what the header says, or 0."""
        self._start, self._held = 0, np.empty(0, np.float32)
        self._blocks: Iterator[np.ndarray] = iter(())
        if isinstance(sound, str | os.PathLike):
            self._blocks = self._decode(expand(sound))
        else:
            self._held = _as_samples(sound)
            self.length = len(self._held)

    def read(self, start: int, count: int | None = None) -> np.ndarray:
        """`count` samples, or those that are left. `start` is never less than it was before."""
        blocks, end = [self._held], self._start + len(self._held)
        while count is None or end < start + count:
            if (block := next(self._blocks, None)) is None:
                self.length = end
                break
            blocks.append(block)
            end += len(block)
        joined = np.concatenate(blocks) if len(blocks) > 1 else self._held
        start = min(start, end)
        self._held, self._start = joined[start - self._start :], start
        return self._held[:count]

    def _decode(self, path: Path) -> Iterator[np.ndarray]:
        import av

        try:
            with path.open("rb") as file, av.open(file, "r", options=_ONLY_THIS_FILE) as container:
                stream = container.streams.best("audio")
                if not isinstance(stream, av.AudioStream):
                    raise _unreadable(path, "it has no sound")
                self.length = (container.duration or 0) * self.rate // av.time_base
                for block in _resampled(_frames(stream, path), self.rate):
                    if not np.isfinite(block).all():
                        raise _unreadable(path, "it holds samples that are not numbers")
                    yield block
        except (OSError, av.FFmpegError) as error:
            raise _unreadable(path, error.strerror or str(error)) from None


def _frames(stream: "AudioStream", path: Path) -> Iterator["AudioFrame"]:
    """Like a player, it goes on past a packet that it cannot decode, such as a stray tag."""
    import av

    decoded = damaged = 0
    for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            damaged += 1
        else:
            decoded += len(frames)
            yield from frames
    if not decoded:
        raise _unreadable(path, "it has no sound")
    if damaged:
        _log.warning(f"{path} is damaged: {damaged} of its packets were left out.")


def _resampled(frames: Iterable["AudioFrame"], rate: int) -> Iterator[np.ndarray]:
    """The mean of the channels. A stream may change its rate or channels on the way."""
    import av

    for _, alike in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(alike, [None]):
            for each in resampler.resample(frame):
                yield each.to_ndarray().reshape(each.samples, -1).mean(1)


def _as_samples(given: npt.ArrayLike) -> np.ndarray:
    try:
        samples = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise PippinError(f"Give the audio as a file, or as an array of samples: {error}") from None
    is_pcm = samples.dtype == np.int16
    has_channels = samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS
    if not (samples.dtype.kind == "f" or is_pcm) or not (samples.ndim == 1 or has_channels):
        raise PippinError(
            "Give the audio as a file, or as float or int16 samples in one axis, with or without"
            f" one of channels. This is {samples.dtype} of shape {samples.shape}."
        )
    if not samples.size or not np.isfinite(samples).all():
        raise PippinError("The audio is empty, or holds NaN or infinity. Give finite samples.")
    if has_channels:
        samples = samples.mean(int(np.argmin(samples.shape)), np.float32)
    return np.asarray(samples / np.float32(1 << 15) if is_pcm else samples, np.float32)


def _unreadable(path: Path, reason: str) -> PippinError:
    return PippinError(
        f"Cannot read {path}: {reason}. Give an audio or video file, such as .m4a, .mp3 or .wav."
    )
