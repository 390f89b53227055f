"""Gives each duration of sound an encoder, and joins those to the decoder."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pippin.errors import PippinError
from pippin.generation import voxtral
from pippin.generation.images import render_chat, with_media
from pippin.generation.processor import Inputs, geometry_of, pixels_of
from pippin.package.media import ENCODE_AUDIO, Hearing, Media, MediaEncoder
from pippin.quiet import quietly
from pippin.recipes.audio_language.source import AudioSource
from pippin.recipes.bundle import Bundle
from pippin.recipes.causal import refusing
from pippin.recipes.interfaces import Uncacheable
from pippin.recipes.vision.decoder import capture_decoder
from pippin.recipes.vision.probe import outline, probe
from pippin.recipes.vision.recipe import context_for, takes_parts, tower
from pippin.sources.notices import notify

USUAL_SECONDS = (8, 30)
_QUESTION = "What is said here?"


def bundle(source: AudioSource, context: int | None, seconds: Sequence[int]) -> Bundle:
    """`context` and `seconds` are the user's choices. The durations are in order."""
    model, processor = source.model, source.processor
    placeholder = str(processor.inner.audio_token)
    example, is_inline = _example(source, placeholder)
    hearing = Hearing(
        sample_rate=processor.extractor.sampling_rate,
        seconds=list(seconds or USUAL_SECONDS),
        request=None if is_inline else _request(source),
        is_inline=is_inline,
    )
    with refusing(model):
        blank = outline(model)
        calls = [(each, _inputs(source, blank, example, each)) for each in hearing.seconds]
        distinct = {geometry_of(inputs): (each, inputs) for each, inputs in calls}
        probes = [probe(blank, inputs) for _, inputs in distinct.values()]
        if any(probes[0].looks_ahead) or probes[0].positions is not None:
            raise Uncacheable("a recording's tokens have masks or positions unlike those of text")
        context = context_for(source, context, [x["input_ids"].numel() for _, x in calls[-1:]])
        made = Bundle.of(source, [capture_decoder(model, probes[0], context)])
        encoders, own = [], set()
        for (geometry, (duration, inputs)), found in zip(distinct.items(), probes, strict=True):
            name, ids = f"{ENCODE_AUDIO}_{duration}s", inputs["input_ids"][0, found.slots]
            encoders.append(MediaEncoder(function=name, tokens=len(ids), geometry=geometry))
            own.update(ids.tolist())
            made.towers[name] = tower(model, inputs, found)
    made.sections.append(
        Media(
            encoders=encoders,
            media_tokens=sorted(own),
            placeholder=placeholder,
            example=example,
            takes_parts=not is_inline and takes_parts(source.text),
            hearing=hearing,
        )
    )
    if "sample" in calls[0][1]:
        notify("The package hears as this model does with sample=False: it adds no random noise.")
    if not seconds:
        shown = " or ".join(str(each) for each, _ in distinct.values())
        notify(
            "Core ML needs fixed shapes, so each recording will be padded with silence to"
            f" {shown} seconds. Choose other durations with sizes, as in seconds=4,15,60."
        )
    return made


def _inputs(source: AudioSource, model: Any, prompt: str, seconds: int) -> Inputs:
    """For noise of that duration, all of which the processor must pass on."""
    rate = source.processor.extractor.sampling_rate
    noise = np.random.default_rng(0).standard_normal(seconds * rate, np.float32) / 10
    inputs = source.processor.for_model(model, prompt, [noise])
    cut = pixels_of(source.processor(prompt, [np.pad(noise[: -rate // 2], (0, rate // 2))]))
    if all(x.equal(inputs[name]) for name, x in cut.items()):
        raise PippinError(
            f"{type(source.processor.inner).__name__} drops the end of a recording of {seconds}"
            " seconds. Give a smaller size for seconds."
        )
    return inputs


def _example(source: AudioSource, placeholder: str) -> tuple[str, bool]:
    """A prompt with one recording, and whether the chat template must be given its placeholder."""
    if not source.text.has_chat_template:
        return placeholder + _QUESTION, False
    messages = with_media([{"role": "user", "content": _QUESTION}], [np.zeros(1)])
    with suppress(PippinError):
        if placeholder in (prompt := render_chat(source.text, messages, {}, False)[0]):
            return prompt, False
    return render_chat(source.text, messages, {}, False, inline=placeholder)[0], True


def _request(source: AudioSource) -> str | None:
    """The prompt of the processor's `apply_transcription_request`."""
    inner = copy.copy(source.processor.inner)
    if voxtral.is_its(inner):
        return voxtral.REQUEST
    if not (hasattr(inner, "apply_transcription_request") and source.text.has_chat_template):
        return None
    inner.chat_template, apply = source.tokenizer.chat_template, inner.apply_chat_template
    # Not all of them can be asked for the text alone.
    inner.apply_chat_template = lambda chats, **given: apply(chats, **given | {"tokenize": False})
    with quietly():
        return str(inner.apply_transcription_request(np.zeros(1, np.float32))[0])
