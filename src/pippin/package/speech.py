"""What a speech model's package says of itself."""

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from pippin.package.metadata import Section

AUDIO = "audio"
"""The input that takes samples."""
FEATURES = "features"
"""In an encoder-decoder, the function that turns samples into the encoder's input."""


class Audio(Section):
    """The package takes one channel of samples, with 1 as full scale."""

    key = "audio"

    input: str = AUDIO
    sample_rate: int = Field(gt=0, le=1 << 20)


class Ctc(Section):
    """The package gives logits for each frame, of shape (1, frames, pieces)."""

    key = "ctc"

    pieces: list[str]
    """The text of each class. That of the blank is empty."""
    frame: PositiveInt
    """How many samples lie between frames."""


class Timestamps(pydantic.BaseModel):
    off: NonNegativeInt
    """The token that asks for none. Those after it are the times, from 0."""
    step: PositiveInt
    """How many frames of features lie between two times."""
    latest_start: NonNegativeInt | None = None
    """In steps, for the first time in a window."""


class Whisper(Section):
    """The tokens that steer Whisper. A model for English alone has no languages or tasks."""

    key = "whisper"

    start: NonNegativeInt
    languages: dict[str, NonNegativeInt]
    """By code, such as "en"."""
    tasks: dict[str, NonNegativeInt]
    language: str | None = None
    """Set if the checkpoint has chosen one. Otherwise it is detected."""
    task: str | None = None
    timestamps: Timestamps | None = None
