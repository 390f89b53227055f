"""The text that language models are tried on."""

import itertools
import random
from importlib.resources import files

from pippin.generation.text import Text

HELD_OUT = 1
"""The seed of the text or speech that no later seed has any part of."""


def share_of(size: int, seed: int) -> slice:
    """Seed 0 has all of a passage, `HELD_OUT` its last third, and later seeds the rest."""
    cut = size - size // 3
    return slice(None) if not seed else slice(cut, None) if seed == HELD_OUT else slice(cut)


def passage() -> str:
    return files(__package__).joinpath("passage.txt").read_text("utf-8")


def prose_tokens(text: Text, count: int, seed: int = 0) -> list[int]:
    """At least `count`, or none without a tokenizer. Seed 0 starts with the whole passage.

    After the passage come its words in other orders, since a repeat is too easy to predict.
    """
    if not text.has_tokenizer:
        return []
    sentences = passage().split(". ")
    sentences = sentences[share_of(len(sentences), seed)]
    first = seed % len(sentences)
    words, shuffler = (
        ". ".join(sentences[first:] + sentences[:first]).split(" "),
        random.Random(seed),
    )
    rest = (shuffler.sample(words, len(words)) for _ in range(count // len(words)))
    return text.encode(" ".join(itertools.chain(words, *rest)))
