"""Decides what images a package takes, and joins their encoders to the decoder."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from pippin.errors import PippinError
from pippin.generation.images import marked, render_chat, with_media
from pippin.generation.media import TowerCall, ahead_of, rotary_positions
from pippin.generation.processor import Inputs, geometry_of, is_per_token, tiles_of
from pippin.generation.text import Text
from pippin.graph.encoder import Encoder
from pippin.graph.passes.norms import fuse_rms_norms
from pippin.package.media import ENCODE_IMAGE, Media, MediaEncoder
from pippin.recipes.bundle import Bundle
from pippin.recipes.causal import refusing
from pippin.recipes.interfaces import Uncacheable
from pippin.recipes.vision.decoder import capture_decoder
from pippin.recipes.vision.encoder import capture_encoder
from pippin.recipes.vision.probe import Probe, outline, probe
from pippin.recipes.vision.source import VisionSource
from pippin.sources.notices import notify

Size = tuple[int, int]

USUAL_SIZES = ((640, 480), (480, 640), (512, 512))
# If the tiles of all these are alike, those of any image are taken to be.
_UNLIKE_SIZES = ((640, 480), (200, 750), (90, 90), (1500, 1100))
_QUESTION, _OPENING = "What is this?", "Look. "
# How much text there may be beside an image, in a prompt that sees itself whole.
_PROMPT_TOKENS = 128


class _Example(NamedTuple):
    """A call of the model for which an encoder is captured."""

    inputs: Inputs
    size: Size | None = None


def bundle(source: VisionSource, context: int | None, sizes: Sequence[Size]) -> Bundle:
    """`context` is the user's choice, and `sizes` theirs of images."""
    with refusing(source.model):
        return _Recipe(source).bundle(context, sizes)


class _Recipe:
    def __init__(self, source: VisionSource) -> None:
        self._source, self._outline = source, outline(source.model)
        if others := [x for x in source.processor.inner.get_attributes() if "_tokenizer" in x]:
            raise Uncacheable(f"its encoder also reads text, from the processor's {others[0]}")
        self._takes_parts = takes_parts(source.text)
        self._placeholder = self._find_placeholder()

    def bundle(self, context: int | None, sizes: Sequence[Size]) -> Bundle:
        source, model = self._source, self._source.model
        usual = [] if sizes else list(map(self._inputs, _UNLIKE_SIZES))
        tile = None if sizes else self._one_tile(usual)
        whole = (_Example(self._inputs(size), size) for size in sizes or USUAL_SIZES)
        examples = [tile] if tile else list(whole)
        probes = [probe(self._outline, each.inputs) for each in examples]
        about = self._describe(examples, probes)
        self._require_apart_from_text()
        if about.bidirectional or probes[0].positions is not None:
            size = examples[0].size or _UNLIKE_SIZES[0]
            try:
                self._require_same_places(about, size, images=2)
            except (PippinError, Uncacheable):
                self._require_same_places(about, size, images=1)
                about.takes_one_image = True

        prompts = usual if tile else [each.inputs for each in examples]
        context = context_for(source, context, [each["input_ids"].numel() for each in prompts])
        decoder = capture_decoder(model, probes[0], context)
        if about.bidirectional:
            longest = max(int((x.ends - torch.arange(len(x.ends))).max()) + 1 for x in probes)
            spare = _PROMPT_TOKENS if about.bidirectional == "prompt" else 0
            decoder.longest_block = min(longest + spare, context)
        made = Bundle.of(source, [decoder])
        for info, example, found in zip(about.encoders, examples, probes, strict=True):
            if info.function not in made.towers:
                made.towers[info.function] = tower(model, example.inputs, found)
        made.sections.append(about)
        if "audio" in source.towers():
            notify("The package takes text and images: it leaves out this model's audio tower.")
        if not tile and not sizes:
            shown = ", ".join("{} x {}".format(*each.size or ()) for each in examples)
            notify(
                "This model reads images of any size, and Core ML needs fixed ones. So each image"
                f" will be resized to the nearest in shape of {shown}. Choose others with sizes."
            )
        return made

    def _find_placeholder(self) -> str:
        inner, image = self._source.processor.inner, Image.new("RGB", _UNLIKE_SIZES[0])
        names = ("boi_token", "image_placeholder_token", "image_token")
        known = [str(token) for name in names if (token := getattr(inner, name, None))]
        failure = ""
        for placeholder in ("", *known):
            text = placeholder + _QUESTION
            try:
                made = self._source.processor(text, [image])
            except PippinError as error:
                failure = f" ({error})"
                continue
            if made["input_ids"].numel() > len(self._source.text.encode(text)) + 2:
                return placeholder
        if self._source.text.has_chat_template:
            return known[-1] if known else ""
        raise Uncacheable(f"its processor gives an image no tokens in a prompt{failure}")

    def _prompt(self, images: int) -> str:
        if not self._source.text.has_chat_template:
            return self._placeholder * images + _QUESTION
        messages = with_media([_message()], [Image.new("RGB", (1, 1))] * images)
        return render_chat(self._source.text, messages, {}, self._takes_parts)[0]

    def _inputs(self, size: Size, images: int = 1, opening: str = "") -> Inputs:
        blank = Image.new("RGB", size, (200, 100, 50))
        return self._source.processor.for_model(
            self._outline, opening + self._prompt(images), [blank] * images
        )

    def _one_tile(self, prompts: list[Inputs]) -> _Example | None:
        """A call with one tile, if every image is some tiles that each give as many embeddings."""
        tiles = [tiles_of(each) or [each] for each in prompts]
        if len({geometry_of(tile) for each in tiles for tile in each}) > 1:
            return None
        at = min(range(len(tiles)), key=lambda at: len(tiles[at]))
        inputs, found = prompts[at], probe(self._outline, prompts[at])
        own = inputs["input_ids"][0, found.slots]
        counts = [int(torch.isin(each["input_ids"], own).sum()) for each in prompts]
        tokens = counts[at] // len(tiles[at])
        if found.positions is not None or counts != [tokens * len(each) for each in tiles]:
            return None
        kept = ~found.slots | (found.slots.cumsum(0) <= tokens)
        text = {name: x[:, kept] for name, x in inputs.items() if is_per_token(name)}
        return _Example(text | tiles[at][0])

    def _describe(self, examples: list[_Example], probes: list[Probe]) -> Media:
        encoders, own, in_blocks = [], set(), set()
        functions: dict[str, str] = {}  # Sizes that the processor makes alike share one.
        bidirectional: Literal["image", "prompt"] | None = None
        for (inputs, size), found in zip(examples, probes, strict=True):
            ids, slots = inputs["input_ids"][0], found.slots.nonzero()[:, 0].tolist()
            own.update(ids[slots].tolist())
            name = ENCODE_IMAGE + ("_{}x{}".format(*size) if size else "")
            encoder = MediaEncoder(
                function=functions.setdefault(geometry_of(inputs), name),
                tokens=len(slots),
                size=size,
                geometry=geometry_of(inputs),
            )
            if found.positions is not None:
                _place(encoder, found.positions, slots)
            if any(found.looks_ahead):
                bidirectional = "prompt" if found.ends.min() == len(ids) - 1 else "image"
                ahead = found.ends > torch.arange(len(ids))
                in_blocks.update([*ids[ahead].tolist(), *ids[found.ends[ahead]].tolist()])
            encoders.append(encoder)
        return Media(
            encoders=encoders,
            media_tokens=sorted(own),
            placeholder=self._placeholder,
            example=self._prompt(1),
            takes_parts=self._takes_parts,
            bidirectional=bidirectional,
            block_tokens=tuple(sorted(in_blocks)) if bidirectional == "image" else (),
        )

    def _require_apart_from_text(self) -> None:
        plain, longer = (self._inputs(_UNLIKE_SIZES[0], opening=text) for text in ("", _OPENING))
        for name in plain:
            if geometry_of({name: plain[name]}) != geometry_of({name: longer[name]}):
                raise Uncacheable(f"it takes `{name}`, which depends on both text and image")

    def _require_same_places(self, about: Media, size: Size, images: int) -> None:
        """Holds the description to the model, on another prompt."""
        found = probe(self._outline, inputs := self._inputs(size, images, opening=_OPENING))
        encoder, ids = about.encoders[0], inputs["input_ids"][0].tolist()
        tiles = int(found.slots.sum()) // images // encoder.tokens
        tokens = marked(ids, [[(encoder, TowerCall("", {}))] * tiles] * images, about)
        if found.ends.tolist() != [at + ahead_of(token) for at, token in enumerate(tokens)]:
            raise Uncacheable("an image's tokens see later ones beyond their own run of tokens")
        if found.positions is not None:
            positions, _ = rotary_positions(tokens, 0, len(found.positions))
            if positions.T.tolist() != found.positions.tolist():
                raise Uncacheable(
                    "the positions of an image's tokens do not just move along with the text before"
                )


def tower(model: Any, inputs: Inputs, found: Probe) -> Encoder:
    fuse_rms_norms((encoder := Encoder(capture_encoder(model, inputs, found), {})).graph)
    return encoder


def takes_parts(text: Text) -> bool:
    """Whether a chat template fails to show a message whose content is a plain string."""
    with suppress(PippinError):
        return _QUESTION not in text.render_chat([_message()])
    return text.has_chat_template


def context_for(source: VisionSource, wanted: int | None, prompts: list[int]) -> int:
    """By default, there is room for two images or recordings, and some text."""
    context = source.context(wanted, at_least=1 << (2 * max(prompts) + 255).bit_length())
    if context <= min(prompts):
        raise PippinError(
            f"A prompt with one {source.item} takes {min(prompts)} tokens, and the context is"
            f" {context}. Pass a larger context, or smaller sizes."
        )
    return context


def _place(encoder: MediaEncoder, positions: Tensor, slots: list[int]) -> None:
    """Stores the positions of the image's tokens, and of any around them that are not as text's."""
    lag = positions - torch.arange(positions.shape[1])
    start = min([slots[0], *lag.any(0).nonzero()[:, 0].tolist()])
    stop = max([slots[-1], *(lag != lag[0, -1]).any(0).nonzero()[:, 0].tolist()]) + 1
    encoder.positions = (positions[:, start:stop].T - start).tolist()
    encoder.markers, encoder.advance = slots[0] - start, int(positions[0, stop]) - start


def _message() -> dict[str, Any]:
    return {"role": "user", "content": _QUESTION}
