"""From a prompt and its images to tokens, by the processor that a package carries."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pippin.errors import PippinError
from pippin.generation.media import MediaToken, TowerCall
from pippin.generation.processor import (
    Inputs,
    Processor,
    geometry_of,
    pixels_of,
    starts_with_bos,
    tiles_of,
)
from pippin.generation.text import Messages, Text
from pippin.package.media import PROCESSOR_FILE, Media, MediaEncoder
from pippin.package.metadata import damaged
from pippin.runtime.files import read_image
from pippin.runtime.images import as_shown

# Where transformers' messages hold an image or a recording, and what each type of part holds.
_KEYS = ("image", "audio", "path", "url", "audio_url")
_KINDS = {"image": "image", "image_url": "image", "audio": "audio"}


class ImagePrompts:
    kind, item = "image", "image"
    """The type of a message's part, and what an error calls one."""

    def __init__(self, about: Media, attachments: Mapping[str, bytes], text: Text) -> None:
        self.about, self._attachments, self._text = about, attachments, text

    @cached_property
    def processor(self) -> Processor:
        try:
            settings = json.loads(self._attachments[PROCESSOR_FILE])
        except (LookupError, ValueError):
            raise damaged(f"{PROCESSOR_FILE} is missing, or is not JSON") from None
        return Processor.carried(settings, self._text)

    def open(self, given: Any) -> Any:
        return open_image(given)

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> tuple[str, list[Any]]:
        return render_chat(self._text, messages, variables, self.about.takes_parts, self.open)

    def encode_chat(self, messages: Messages, variables: Mapping[str, Any] = {}) -> list[int]:
        text, images = self.render(messages, variables)
        if not images:
            opens = starts_with_bos(text, self._text.special_tokens.get("bos_token"))
            return self._text.encode(text, add_special_tokens=not opens)
        return self.encode(text, images)

    def encode(self, text: str, images: Sequence[Image.Image]) -> list[int]:
        """The text has a placeholder for each image."""
        if images[1:] and self.about.takes_one_image:
            raise PippinError(f"This package takes one image in a text, not {len(images)}.")
        images = [*map(self.fitted, images)]
        inputs = self.processor(text, images)
        alone = [inputs] if len(images) == 1 else map(self._alone, images)
        calls = [self._calls(each) for each in alone]
        return marked(inputs["input_ids"][0].tolist(), calls, self.about)

    def fitted(self, image: Image.Image) -> Image.Image:
        """Resized to the nearest in shape, and then in area, of the sizes that it takes."""

        def distance(size: tuple[int, int]) -> tuple[float, float]:
            across, down = (math.log(a / b) for a, b in zip(size, image.size, strict=True))
            return round(abs(across - down), 2), abs(across + down)

        sizes = [each.size for each in self.about.encoders if each.size]
        return image.resize(min(sizes, key=distance), Image.Resampling.BICUBIC) if sizes else image

    def _alone(self, image: Image.Image) -> Inputs:
        return self.processor(self.about.example, [image])

    def _calls(self, inputs: Inputs) -> list[tuple[MediaEncoder, TowerCall]]:
        encoders = {each.geometry: each for each in self.about.encoders}
        pieces = (not self.about.encoders[0].size and tiles_of(inputs)) or [inputs]
        found = [encoders.get(geometry_of(piece)) for piece in pieces]
        if None in found:
            raise PippinError(
                f"The processor cuts this {self.item} otherwise than it did when the package was"
                " made. Crop it, or convert again with this version of transformers."
            )
        pairs = zip(filter(None, found), map(pixels_of, pieces), strict=True)
        return [(encoder, TowerCall(encoder.function, pixels)) for encoder, pixels in pairs]


def marked(
    ids: list[int], images: Sequence[Sequence[tuple[MediaEncoder, TowerCall]]], about: Media
) -> list[int]:
    """The ids, with a `MediaToken` wherever an image changes what a token means."""
    tokens, own = list(ids), frozenset(about.media_tokens)
    slots = [at for at, token in enumerate(ids) if token in own]
    if len(slots) != (made := sum(each.tokens for calls in images for each, _ in calls)):
        what = "recording" if about.hearing else "image"
        raise PippinError(
            f"The prompt has places for {len(slots)} embeddings, and its {len(images)} {what}s give"
            f" {made}. Give one {what} for each placeholder, and no more than the model takes."
        )

    def mark(at: int, *key: Any) -> MediaToken:
        token = tokens[at]
        token = tokens[at] = token if isinstance(token, MediaToken) else MediaToken(token)
        token.key = token.key, *key
        return token

    for encoder, call in itertools.chain(*images):
        taken, slots = slots[: encoder.tokens], slots[encoder.tokens :]
        digest = hashlib.sha256(call.function.encode())
        for pixels in call.inputs.values():
            digest.update(pixels.contiguous().numpy())
        for row, at in enumerate(taken):
            mark(at, digest.digest(), row).row = call, row
        start = max(taken[0] - encoder.markers, 0)
        for at, offsets in zip(range(start, len(ids)), encoder.positions, strict=False):
            token = mark(at, encoder.function)
            is_last = at == start + len(encoder.positions) - 1
            token.offsets, token.advance = offsets, encoder.advance if is_last else 0
    for block in _blocks(ids, about):
        # What a token of a block leaves in the cache depends on all of the block.
        whole = repr([(ids[at], getattr(tokens[at], "key", None)) for at in block])
        digest = hashlib.sha256(whole.encode())
        for at in block:
            mark(at, digest.digest()).ahead = block[-1] - at
    return tokens


def _blocks(ids: list[int], about: Media) -> list[list[int]]:
    """The runs of tokens that see each other in both directions."""
    inside = frozenset(ids if about.bidirectional == "prompt" else about.block_tokens)
    runs = itertools.groupby(range(len(ids)), lambda at: ids[at] in inside)
    return [list(run) for is_block, run in runs if is_block]


def render_chat(
    text: Text,
    messages: Messages,
    variables: Mapping[str, Any],
    takes_parts: bool,
    opened: Callable[[Any], Any] = lambda given: given,
    inline: str = "",
) -> tuple[str, list[Any]]:
    """The prompt, with a placeholder for each image or recording of the messages, and those.

    `inline` is the placeholder, for a template that takes only strings.
    """
    images: list[Any] = []

    def without_image(part: Any) -> Any:
        if not (kind := _kind_of(part)):
            return part
        images.append(opened(next((part[key] for key in _KEYS if key in part), None)))
        return {"type": kind}

    def joined(parts: list[Any]) -> str:
        texts = [str(x.get("text", "") if isinstance(x, Mapping) else x) for x in parts]
        mark = "" if inline in "".join(texts) else inline
        return "".join(mark if _kind_of(x) else own for x, own in zip(parts, texts, strict=True))

    def plain(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple):
            parts = list(map(without_image, content))
            return {**message, "content": joined(parts) if inline else parts}
        if isinstance(content, str) and takes_parts:
            return {**message, "content": [{"type": "text", "text": content}]}
        return message

    return text.render_chat(list(map(plain, messages)), variables), images


def _kind_of(part: Any) -> str | None:
    return _KINDS.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def kinds_in(messages: Any) -> set[str]:
    """Which of "image" and "audio" they hold."""
    contents = (each.get("content") for each in messages if isinstance(each, Mapping))
    parts = (part for each in contents if isinstance(each, list | tuple) for part in each)
    return set(filter(None, map(_kind_of, parts)))


def with_media(messages: Any, opened: Sequence[Any]) -> Any:
    """The messages, with these images or arrays of samples put before the text of the last."""
    if not opened:
        return messages
    content = messages[-1].get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    kind = "image" if isinstance(opened[0], Image.Image) else "audio"
    shown = [{"type": kind, kind: each} for each in opened]
    return [*messages[:-1], {**messages[-1], "content": [*shown, *parts]}]


def open_images(images: Any) -> list[Image.Image]:
    several = images if isinstance(images, list | tuple) else [] if images is None else [images]
    return list(map(open_image, several))


def open_image(given: Any) -> Image.Image:
    """In RGB, from a file, a Pillow image or an array of bytes."""
    if isinstance(given, str) and given.startswith(("http://", "https://", "data:")):
        raise PippinError(f"Pippin fetches no image, such as {given:.60}. Give a file.")
    if isinstance(given, str | os.PathLike):
        given = read_image(Path(given).expanduser())
    elif isinstance(given, np.ndarray) and given.dtype == np.uint8 and _is_picture(given.shape):
        given = Image.fromarray(given)
    if not isinstance(given, Image.Image) or 0 in given.size:
        raise PippinError(
            "An image must be a file, a Pillow image or an array of uint8 of shape (height, width,"
            f" 3), and not empty, unlike {given!r:.60}."
        )
    return as_shown(given, "RGB")


def _is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and shape[2:] in ((), (3,), (4,))


def takes_no(kind: str) -> PippinError:
    what, model = ("images", "a vision-") if kind == "image" else ("audio", "an audio ")
    return PippinError(
        f"This package takes no {what}. Convert {model}language model, with its processor."
    )
