"""Converts models that write text."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pippin.capture.quantized import quantization_of
from pippin.conversion.adapters import adapted_sources, name_as_in_base
from pippin.conversion.draft import Draft
from pippin.conversion.options import INTERFACE_OPTIONS, Options
from pippin.conversion.sizes import combinations
from pippin.conversion.vision_language import durations, image_sizes, leave_out_images
from pippin.errors import Mismatch, PippinError, Refused
from pippin.generation import from_models
from pippin.generation.speech import SpeechGenerator
from pippin.layouts.adapters import add_adapters
from pippin.layouts.build import build, require_possible
from pippin.lowering import Caution
from pippin.package.program import Model
from pippin.recipes import causal, seq2seq
from pippin.recipes.audio_language import recipe as audio_language
from pippin.recipes.audio_language.source import AudioSource, is_audio_language
from pippin.recipes.bundle import Bundle
from pippin.recipes.causal import for_text, with_own_weights
from pippin.recipes.encoder_inputs import encoder_inputs
from pippin.recipes.source import Source
from pippin.recipes.speech import add_front_end, extractor_of
from pippin.recipes.vision import recipe as vision
from pippin.recipes.vision.source import VisionSource, is_vision_language
from pippin.recipes.whisperkit import alignment_heads
from pippin.verification.seq2seq import Seq2SeqVerifier
from pippin.verification.texts import MOST_KL, TextVerifier, sample_texts
from pippin.verification.transcripts import AlignmentVerifier, SpeechVerifier
from pippin.verification.vision import VisionVerifier


def language_draft(source: Source, options: Options) -> Draft:
    try:
        return _draft(source, options)
    except Refused as refused:
        if source.has_encoder or not isinstance(source, VisionSource):
            raise
        leave_out_images(source.origin, options, refused)
        return _draft(Source.open(source.origin, options.tokenizer), options)


def _draft(source: Source, options: Options) -> Draft:
    has_sizes = source.has_encoder or isinstance(source, VisionSource)
    if not isinstance(source, VisionSource):
        options.forbid(("processor",), "the package takes no images")
    options.forbid(
        ("dynamic_shapes", *INTERFACE_OPTIONS, *([] if has_sizes else ["sizes"])),
        "a language model's layout sets its interface",
    )
    if options.fallback:
        raise PippinError("Leave out fallback: a language model converts only whole.")
    if options.layout == "ane" and options.precision == "float32":
        raise PippinError("The Neural Engine computes only in float16. Use the gpu layout.")
    layout, context = options.layout or "gpu", source.context(options.context)
    require_possible(layout, context, options.target, options.parts)
    adapted = adapted_sources(source, options)
    built = partial(
        build,
        layout=layout,
        target=options.target,
        weight_bits=options.compression.most_bits if options.compression else 16,
        has_company=bool(adapted),
    )
    parts = built(_bundle(source, context, options), parts=options.parts)
    if adapted:
        bundles = ((name, _bundle(each, context, options)) for name, each in adapted.items())
        add_adapters(
            parts, {name: built(name_as_in_base(x), parts=len(parts)) for name, x in bundles}
        )
    tolerance = options.tolerance or MOST_KL
    return Draft(
        parts,
        lambda models: text_verifier(source, models, tolerance, options.samples, adapted),
        Caution.CERTAIN if options.layout == "ane" else Caution.UNPROVEN,
        quantized=quantization_of(source.model),
    )


def _bundle(source: Source, context: int, options: Options) -> Bundle:
    if isinstance(source, AudioSource):
        return audio_language.bundle(source, options.context, durations(options))
    if isinstance(source, VisionSource) and not source.has_encoder:
        return vision.bundle(source, options.context, image_sizes(options))
    if not source.has_encoder:
        return causal.bundle(source, context)
    rows = [] if options.sizes is None else combinations(options.sizes)
    if any(row.keys() != {"source"} for row in rows):
        raise PippinError("An encoder-decoder's only size is source, as in source=128,512.")
    sizes = sorted({row["source"] for row in rows})
    bundle = seq2seq.bundle(source, context, encoder_inputs(source, sizes))
    add_front_end(bundle, source)
    return bundle


def text_verifier(
    source: Source,
    models: Sequence[Model],
    tolerance: float,
    samples: Any = None,
    adapted: Mapping[str, Source] = {},
) -> TextVerifier:
    verifier = _base_verifier(source, models, tolerance, samples)
    references = {name: with_own_weights(each.model, "eager") for name, each in adapted.items()}
    verifier.add_adapters(references)
    return verifier


def _base_verifier(
    source: Source, models: Sequence[Model], tolerance: float, samples: Any
) -> TextVerifier:
    package = from_models(models)
    # Whisper's attention is plain, and over 1,500 frames the fused kernel halves the time.
    is_fused = source.is_whisper and package.layout != "whisperkit"
    reference = with_own_weights(source.model, "sdpa" if is_fused else "eager")
    if bool(package.start_tokens) != source.has_encoder:
        raise Mismatch("Only one of the package and the source is an encoder-decoder.")
    if isinstance(package, SpeechGenerator):
        arguments = reference, extractor_of(source), package, tolerance, samples
        if package.layout == "whisperkit" and (heads := alignment_heads(reference)):
            return AlignmentVerifier(heads, *arguments)
        return SpeechVerifier(*arguments)
    if source.has_encoder:
        return Seq2SeqVerifier(reference, package, tolerance, samples)
    if package.media:
        hears = package.media.about.hearing
        if not (is_audio_language if hears else is_vision_language)(reference):
            what = "audio" if hears else "images"
            raise Mismatch(f"The package takes {what}, and the source does not.")
        return VisionVerifier(reference, package, tolerance, samples)
    return TextVerifier(for_text(reference), package, tolerance, sample_texts(samples, package))
