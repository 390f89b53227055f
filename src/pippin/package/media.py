"""What a language model's package says of how images or recordings enter its text."""

from typing import Annotated, Literal

import pydantic

from pippin.package.metadata import Section

ENCODE_IMAGE, ENCODE_AUDIO = "encode_image", "encode_audio"
PROCESSOR_FILE = "processor/processor_config.json"
MOST_SAMPLE_RATE, MOST_SECONDS = 192_000, 3600


class MediaEncoder(pydantic.BaseModel):
    function: str
    tokens: pydantic.PositiveInt
    """How many embeddings it gives."""
    size: tuple[pydantic.PositiveInt, pydantic.PositiveInt] | None = None
    """The width and height of the image that it takes. None if it takes any tile of any image."""
    geometry: str
    """A digest of the shapes, grids and masks that the processor gave, which are built into it."""
    positions: list[list[int]] = []
    """With rotary positions on several axes, those of each token of the image and its markers,
    counted from the position that text would have in the first one's place."""
    markers: pydantic.NonNegativeInt = 0
    """How many of those tokens come before the first embedding."""
    advance: int = 0
    """Counted in the same way, the position of the token that follows."""


class Hearing(pydantic.BaseModel):
    sample_rate: int = pydantic.Field(gt=0, le=MOST_SAMPLE_RATE)
    seconds: list[Annotated[int, pydantic.Field(gt=0, le=MOST_SECONDS)]] = pydantic.Field(
        min_length=1
    )
    """A recording is padded with silence to the shortest of these durations that holds it."""
    request: str | None = None
    """The whole prompt that asks for a transcript, if the processor has one."""
    is_inline: bool = False
    """Whether the chat template takes only strings, in which the placeholder must be written."""


class Media(Section):
    key = "media"

    encoders: list[MediaEncoder] = pydantic.Field(min_length=1)
    media_tokens: list[int]
    """The ids whose embeddings come from an encoder, in a prompt with images or recordings."""
    placeholder: str
    """What stands for an image in plain text. Empty if the processor places images by itself."""
    example: str
    """A whole prompt with one image."""
    takes_one_image: bool = False
    """Whether a text may have no more."""
    takes_parts: bool = False
    """Whether the chat template needs each message's content as a list of parts."""
    bidirectional: Literal["image", "prompt"] | None = None
    """Whose tokens see later ones too: those of each image, or all of a prompt with images."""
    block_tokens: tuple[int, ...] = ()
    """For "image", the ids of which each unbroken run sees itself whole."""
    hearing: Hearing | None = None
    """Set for an audio language model, whose recordings take the place of images."""
