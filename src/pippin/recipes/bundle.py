"""What a recipe gives."""

from dataclasses import dataclass, field

from pippin.capture.program import Capture
from pippin.graph.decoder import Component, Decoder, shape_of
from pippin.graph.encoder import Encoder
from pippin.package.language_model import Vocabulary
from pippin.package.metadata import Section
from pippin.recipes.source import Source

# Where swift-transformers looks for the Hub id of the tokenizer.
_HUB_ID_KEY = "co.huggingface.exporters.name"


@dataclass
class Bundle:
    decoders: list[Decoder]
    """One, or one for each size of source. Their stateful ops say what state they have."""
    attachments: dict[str, bytes]
    """The files that travel in the package."""
    vocabulary: Vocabulary
    """The part of the contract that does not depend on the layout."""
    sections: list[Section]
    """More of Pippin's metadata, such as the generation settings."""
    metadata: dict[str, str]
    encoders: list[Encoder] = field(default_factory=list)
    """From the smallest source to the largest."""
    towers: dict[str, Encoder] = field(default_factory=dict)
    """By name, functions that give embeddings to stand for tokens, such as an image's."""
    front_ends: dict[str, Capture] = field(default_factory=dict)
    """By name, functions that make an encoder's inputs, wholly in float32."""

    @property
    def components(self) -> list[Component]:
        return [*self.decoders, *self.encoders, *self.towers.values()]

    @staticmethod
    def of(source: Source, decoders: list[Decoder]) -> "Bundle":
        vocabulary = Vocabulary(
            vocabulary=shape_of(decoders[0].outputs[0])[-1],
            stop_tokens=source.stop_tokens,
            special_tokens=source.special_tokens,
        )
        metadata = {_HUB_ID_KEY: source.hub_id} if source.hub_id else {}
        sections: list[Section] = [source.generation_settings]
        return Bundle(decoders, source.attachments(), vocabulary, sections, metadata)
