"""Opens a vision- or audio-language model with its processor, or else for text alone."""

from typing import Any

from pippin.conversion.options import Options
from pippin.conversion.sizes import combinations
from pippin.errors import PippinError
from pippin.package.hub import Unreachable
from pippin.package.media import MOST_SECONDS
from pippin.recipes.audio_language.source import AudioSource, is_audio_language
from pippin.recipes.source import Source, is_language_model
from pippin.recipes.vision.source import VisionSource
from pippin.sources.notices import notify


def open_vision_language(source: Any, options: Options) -> Source:
    opener = AudioSource if is_audio_language(source) else VisionSource
    whole = opener.model_class(source)
    # swift-transformers sends only tokens.
    if not (options.text_only or options.layout == "swift"):
        if options.tokenizer is False:
            return Source.open(source, False, whole)
        try:
            return opener.with_processor(source, options.processor, options.tokenizer)
        except PippinError as error:
            leave_out_images(source, options, error)
    return Source.open(source, options.tokenizer, None if is_language_model(source) else whole)


def leave_out_images(source: Any, options: Options, error: PippinError) -> None:
    """Says why, if the model is also a causal one and images were not asked for. Or else raises."""
    is_asked = options.text_only is False or options.given("processor", "sizes")
    if is_asked or isinstance(error, Unreachable) or not is_language_model(source):
        raise error
    notify(f"The package cannot take {'audio' if is_audio_language(source) else 'images'}. {error}")


def durations(options: Options) -> list[int]:
    rows = [] if options.sizes is None else combinations(options.sizes)
    if any(row.keys() != {"seconds"} or row["seconds"] > MOST_SECONDS for row in rows):
        raise PippinError(
            f"An audio language model's only size is seconds, up to {MOST_SECONDS}, as in"
            " seconds=8,30."
        )
    return sorted(row["seconds"] for row in rows)


def image_sizes(options: Options) -> list[tuple[int, int]]:
    rows = [] if options.sizes is None else combinations(options.sizes)
    if any(row.keys() != {"width", "height"} or min(row.values()) < 1 for row in rows):
        raise PippinError(
            "A vision-language model's sizes are the width and the height of its images, as in"
            ' [{"width": 640, "height": 480}].'
        )
    return [(row["width"], row["height"]) for row in rows]
