"""Text from a language model's package. Knows nothing of the model that it was made from."""

from pippin.generation.chat import Chat
from pippin.generation.generator import Generator
from pippin.generation.loading import from_models, load_generator, load_lm
from pippin.generation.session import Session
from pippin.generation.stream import Stream

__all__ = ["Chat", "Generator", "Session", "Stream", "from_models", "load_generator", "load_lm"]
