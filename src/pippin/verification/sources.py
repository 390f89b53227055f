"""Sources for an encoder-decoder, made from what its package says that it takes."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from pippin.generation import Generator
from pippin.generation.pictures import PictureGenerator
from pippin.generation.speech import SpeechGenerator
from pippin.package.interface import Feature
from pippin.package.language_model import InputRole
from pippin.package.speech import AUDIO
from pippin.runtime.samples import listed
from pippin.verification.prose import passage, prose_tokens
from pippin.verification.samples import picture
from pippin.verification.speech import given_clips, passage_clip
from pippin.verification.texts import read_text

# Padding must not matter, so each source leaves some.
_FILLED = 0.8


def sample_sources(package: Generator, seed: int = 0) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """A title and the encoder's inputs, at least once for each size of source."""
    if isinstance(package, SpeechGenerator):
        yield from _speech(package, seed)
        return
    if isinstance(package, PictureGenerator):
        yield from _pictures(package, seed)
        return
    roles = package.driver.contracts[0].inputs
    for features in package.driver.source_features():
        first, *others = (each for each in features if roles[each.name] != "source_mask")
        is_padded = len(others) + 1 < len(features)
        rest = {each.name: _noise(each.shape, seed) for each in others}
        for title, value in MAKERS[roles[first.name]](package, first, is_padded, seed):
            yield title, {first.name: value, **rest}


def given_sources(package: Generator, given: Any) -> list[dict[str, Any]]:
    """The user's texts, files or encoder inputs. A recording gives a source for each window."""
    if isinstance(package, SpeechGenerator):
        clips = given_clips(given, package.sample_rate, package.window)
        return [{AUDIO: torch.tensor(clip)[None]} for clip in clips]
    read = (lambda file: file) if isinstance(package, PictureGenerator) else read_text
    return [package.source_inputs(read(each)) for each in listed(given)]


def _pictures(package: PictureGenerator, seed: int) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Most of these models read text."""
    pixels = picture((1, 3, 480, 640), torch.Generator().manual_seed(seed))[0]
    words = passage().split()
    line = Image.new("RGB", (480, 48), "white")
    text = " ".join(words[5 * seed % len(words) :][:5])
    ImageDraw.Draw(line).text((4, 8), text, "black", font_size=28)
    yield "a picture of text", package.prepared(line)
    scene = Image.fromarray(pixels.permute(1, 2, 0).byte().numpy())
    yield "a made-up picture", package.prepared(scene, text)


def _speech(package: SpeechGenerator, seed: int) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The longest first. Whisper's window is always filled, as most of a long recording's are."""
    sizes = [each.source for each in reversed(package.driver.contracts[0].encoders)]
    filled = package.window * (1 if package.whisper else _FILLED)
    lengths = [int(filled * size / sizes[0]) for size in (sizes[0], *sizes)]
    for number, length in enumerate(lengths, seed * len(lengths)):
        title, clip = passage_clip(package.sample_rate, length, number, seed)
        yield title, {AUDIO: torch.tensor(clip)[None]}
    # Other front ends scale to the sound's own spread, which silence lacks.
    if package.whisper and not seed:
        yield "silence", {AUDIO: torch.zeros(1, package.window)}


def _texts(package: Generator, feature: Feature, _: bool, seed: int) -> Iterator[Any]:
    count = max(int(feature.shape[1] * _FILLED), 1)
    if tokens := prose_tokens(package.text, count, seed):
        # The tokenizer ends a source with a token that the model expects.
        ending = package.text.encode("")[-1:]
        tokens = tokens[: count - len(ending)] + ending
        yield f"a source of {len(tokens)} tokens", torch.tensor([tokens])
    else:
        # The largest activations come at the commonest tokens, which are first, and at the last.
        chooser, known = random.Random(seed), package.source_vocabulary or 1
        tokens = [chooser.randrange(min(known, chooser.choice([32, known]))) for _ in range(count)]
        tokens[-1] = min([*package.stop_tokens, known - 1])
        yield f"a source of {count} random tokens", torch.tensor([tokens])


def _features(_: Generator, feature: Feature, is_padded: bool, seed: int) -> Iterator[Any]:
    noise = _noise(feature.shape, seed)
    yield "noise", noise[:, : int(feature.shape[1] * _FILLED)] if is_padded else noise
    yield "a constant input", torch.ones(feature.shape)


def _noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


MAKERS: dict[InputRole, Callable[[Generator, Feature, bool, int], Iterator[tuple[str, Tensor]]]] = {
    "source_ids": _texts,
    "features": _features,
}
"""By the role of the encoder's first input. Each takes its feature, whether a mask comes with
it, and a seed."""
