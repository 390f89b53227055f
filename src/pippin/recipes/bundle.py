"""What a recipe gives."""

from dataclasses import dataclass

from pippin.graph.decoder import Decoder
from pippin.package.generation import GenerationSettings
from pippin.package.language_model import Vocabulary


@dataclass
class Bundle:
    components: dict[str, Decoder]
    """By name. Each one's stateful ops say what state it has, and of which kind."""
    attachments: dict[str, bytes]
    """The files that travel in the package."""
    vocabulary: Vocabulary
    """The part of the contract that does not depend on the layout."""
    settings: GenerationSettings
    metadata: dict[str, str]
