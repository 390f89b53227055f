"""Sound for tests: tones, files in any format, and speech from espeak-ng."""

import shutil
import subprocess

import av
import numpy as np
import pytest

RATE = 16_000


def tone(seconds, rate=RATE, pitch=440, level=0.5):
    steps = np.arange(round(seconds * rate))
    return (level * np.sin(2 * np.pi * pitch * steps / rate)).astype(np.float32)


def write_sound(path, samples, rate=RATE, codec="pcm_s16le", layout="mono", **tags):
    """`samples` has shape (length,) or (length, channels)."""
    with av.open(str(path), "w") as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.reshape(samples, (1, -1)), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def speak(text, path, voice="en-us"):
    """A .wav file at 22,050 Hz."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng, which makes the speech, is not installed")
    subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, text], check=True)
    return path
