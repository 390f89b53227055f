"""What a speech model's package says of itself."""

from typing import Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from pippin.package.metadata import Section

AUDIO = "audio"
"""The input that takes samples."""
LENGTH = "length"
"""Where the samples are padded, the input that says how many there were."""
MASK = "mask"
"""The output that then tells frames from padding."""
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


class WhisperCpp(Section):
    """The package is only Whisper's encoder, as whisper.cpp calls it."""

    key = "whisper_cpp"


class Timestamps(pydantic.BaseModel):
    off: NonNegativeInt
    """The token that asks for none. Those after it are the times, from 0."""
    step: PositiveInt
    """How many samples lie between two times."""
    latest_start: NonNegativeInt | None = None
    """In steps, for the first time in a window."""
    by_default: bool = False


class Whisper(Section):
    """The tokens that steer Whisper. A model for English alone has no languages or tasks."""

    key = "whisper"

    prompt: list[NonNegativeInt | None] = Field(min_length=1)
    """What a text starts with by default. None stands for the language that is detected."""
    languages: dict[str, NonNegativeInt]
    """By code, such as "en"."""
    tasks: dict[str, NonNegativeInt]
    previous: NonNegativeInt | None = None
    """The token that marks earlier text."""
    timestamps: Timestamps | None = None

    @pydantic.model_validator(mode="after")
    def _require_languages(self) -> Self:
        if None in self.prompt and (self.prompt[0] is None or not self.languages):
            raise ValueError("its prompt has a language that cannot be detected")
        return self
