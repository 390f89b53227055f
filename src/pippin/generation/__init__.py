"""Text from a language model's package. Knows nothing of the model that it was made from."""

from pippin.generation.generator import Chat, Generator, Stream
from pippin.generation.loading import from_models, load_lm

__all__ = ["Chat", "Generator", "Stream", "from_models", "load_lm"]
