"""Inputs like those that an app will send, for an entry point that reads text, sound or images."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter

from pippin.compression.texts import calibration_text
from pippin.generation.text import load_tokenizer
from pippin.package.interface import Feature
from pippin.package.language_model import TOKENIZER_FILE
from pippin.package.program import tensor_type
from pippin.package.speech import Audio
from pippin.runtime import LoadedModel
from pippin.runtime.audio import lengths_taken, padded
from pippin.verification.prose import passage
from pippin.verification.speech import given_clips, spoken_passage
from pippin.verification.texts import read_text

Inputs = dict[str, Any]

# The tokenizer's field for each of transformers' arguments.
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_SENTENCES_PER_TEXT = (1, 1, 2, 1, 5)
_CLIP_SECONDS, _LEVELS = 6, (1.0, 0.05, 0.3)
_LEAVES, _HELD_OUT_PICTURES = 1500, 4
_ARRAY_FILES = (".npy", ".npz")


class Realistic(ABC):
    calibrated_on: str
    measured_on: str
    is_real = True
    """Whether the task itself means something on the inputs that are held out."""

    @abstractmethod
    def calibration(self) -> Iterator[Inputs]: ...

    @abstractmethod
    def held_out(self) -> list[Inputs]: ...

    def read(self, item: Any) -> list[Inputs] | None:
        """The calls in something that the user gave, if it is raw text or sound."""
        return None


def realistic_inputs(model: LoadedModel) -> Realistic | None:
    """None unless the package says what each input of this entry point is."""
    needed = [each for each in model.interface.inputs if not each.may_be_omitted]
    names = {each.name for each in needed}
    fields = {each.name: _FIELDS[name] for name in _FIELDS for each in model.variants_of(name)}
    if TOKENIZER_FILE in model.package.attachments and "ids" in fields.values():
        return _Texts(model, fields) if names <= fields.keys() else None
    if (audio := Audio.read(model.package)) and names == {audio.input}:
        return _Speech(model, audio)
    if needed and all(each.kind == "image" for each in needed):
        return _Pictures(needed)
    return None


class _Texts(Realistic):
    calibrated_on, measured_on = "Pippin's sample text", "the sentences of a fixed passage"

    def __init__(self, model: LoadedModel, fields: dict[str, str]) -> None:
        self._fields = fields
        self._features = model.variants_of("input_ids")
        self._lengths = lengths_taken(self._features)
        self._tokenizer = load_tokenizer(model.package.attachments)
        padding = self._tokenizer.padding or {}
        self._padding = {name: padding[name] for name in ("direction", "pad_id") if name in padding}
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._lengths[-1].stop - 1)
        first, *_ = model.package.functions[model.functions[0]].block.outputs
        # One score, as a reranker gives, or the start of an answer.
        self._takes_pairs = tensor_type(first).shape[-1:] == (1,) or "start" in first.name

    def calibration(self) -> Iterator[Inputs]:
        # In an order that soon reaches every kind of text.
        texts = list(_joined(_sentences(calibration_text())))
        return (self._encoded(texts[at]) for at in np.random.default_rng(0).permutation(len(texts)))

    def held_out(self) -> list[Inputs]:
        return list(map(self._encoded, _sentences(passage())))

    def read(self, item: Any) -> list[Inputs] | None:
        """A text, a pair of them, or a file with one on each line."""
        if isinstance(item, Path) and item.suffix not in _ARRAY_FILES:
            return [self._encoded(line) for line in read_text(item).splitlines() if line.strip()]
        texts = item if isinstance(item, tuple) else (item,)
        return [self._encoded(*texts)] if all(isinstance(x, str) for x in texts) else None

    def _encoded(self, text: str, second: str | None = None) -> Inputs:
        if self._takes_pairs and second is None:
            words = text.split()
            text, second = " ".join(words[len(words) // 2 :][:6]) + "?", text
        encoding = self._tokenizer.encode(text, second)
        length = next(max(x.start, len(encoding)) for x in self._lengths if len(encoding) < x.stop)
        encoding.pad(length, **self._padding)
        batch = min(x.ranges[0][0] if x.ranges else x.shape[0] for x in self._features)
        return {name: [getattr(encoding, field)] * batch for name, field in self._fields.items()}


def _sentences(text: str) -> list[str]:
    return [each for each in re.split(r"(?<=[a-z][.?!]) +(?=[A-Z])|\n\n+", text) if each.strip()]


def _joined(sentences: list[str]) -> Iterator[str]:
    rest = iter(sentences)
    for count in itertools.cycle(_SENTENCES_PER_TEXT):
        if not (text := " ".join(itertools.islice(rest, count))):
            return
        yield text


class _Speech(Realistic):
    calibrated_on, measured_on = "Pippin's sample speech", "synthetic speech in another voice"

    def __init__(self, model: LoadedModel, audio: Audio) -> None:
        self._name, self._rate = audio.input, audio.sample_rate
        self._lengths = lengths_taken(model.variants_of(audio.input))
        self._longest = self._lengths[-1].stop - 1

    def calibration(self) -> Iterator[Inputs]:
        levels = itertools.cycle(_LEVELS)
        return (self._padded(clip * next(levels)) for clip in self._clips(0))

    def held_out(self) -> list[Inputs]:
        return list(map(self._padded, self._clips(1)))

    def read(self, item: Any) -> list[Inputs] | None:
        if isinstance(item, dict | tuple) or getattr(item, "ndim", 1) > 1:
            return None
        if isinstance(item, Path) and item.suffix in _ARRAY_FILES:
            return None
        return list(map(self._padded, given_clips([item], self._rate, self._longest)))

    def _clips(self, half: int) -> list[np.ndarray]:
        samples = np.array_split(spoken_passage(self._rate), 2)[half]
        length = min(max(_CLIP_SECONDS * self._rate, self._lengths[0].start), self._longest)
        return np.array_split(samples, math.ceil(len(samples) / length))

    def _padded(self, clip: np.ndarray) -> Inputs:
        return {self._name: padded(clip, self._lengths)}


class _Pictures(Realistic):
    calibrated_on, is_real = "made-up pictures", False
    measured_on = "made-up pictures (give photographs as calibration or samples for a true figure)"

    def __init__(self, features: list[Feature]) -> None:
        self._features = features

    def calibration(self) -> Iterator[Inputs]:
        return map(self._pictures, itertools.count(_HELD_OUT_PICTURES))

    def held_out(self) -> list[Inputs]:
        return list(map(self._pictures, range(_HELD_OUT_PICTURES)))

    def _pictures(self, seed: int) -> Inputs:
        def pixels(feature: Feature) -> torch.Tensor:
            *_, channels, height, width = feature.shape
            picture = np.array(dead_leaves(width, height, seed), np.float32)
            return torch.from_numpy(picture[..., :channels]).permute(2, 0, 1).expand(feature.shape)

        return {each.name: pixels(each) for each in self._features}


def dead_leaves(width: int, height: int, seed: int) -> Image.Image:
    """Shapes of all sizes that hide each other, which gives the edges and spectrum of a photo."""
    random = np.random.default_rng(seed)
    colors = random.uniform(20, 235, (12, 1)) + random.normal(0, 28, (12, 3))
    picture = Image.new("RGB", (width, height), tuple(colors[0].clip(0, 255).astype(int)))
    draw, side = ImageDraw.Draw(picture), max(width, height)
    centres = random.uniform(0, 1, (8, 2)) * (width, height)
    for radius in sorted(side / 100 / random.uniform(2e-4, 1, _LEAVES) ** 0.5, reverse=True):
        # Small shapes gather in places, and leave others plain.
        cluster = random.integers(len(centres))
        centre = centres[cluster] + random.normal(0, side / 12 + 2 * radius, 2)
        color = colors[(cluster + random.integers(4)) % len(colors)] + random.normal(0, 20)
        angles = np.sort(random.uniform(0, 2 * np.pi, random.choice([3, 4, 6, 24])))
        corners = np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(0.3, 1.5, 2)
        outline = (centre + radius * corners).ravel().tolist()
        draw.polygon(outline, tuple(color.clip(0, 255).astype(int)))
    blurred = np.asarray(picture.filter(ImageFilter.GaussianBlur(random.uniform(0.4, 1))))
    grain = random.normal(0, random.uniform(1, 5), (height, width, 1))
    return Image.fromarray((blurred + grain).clip(0, 255).round().astype(np.uint8))
