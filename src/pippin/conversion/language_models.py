"""Converts causal language models."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from pippin.capture.quantized import plain, quantized_weights
from pippin.conversion.draft import Draft
from pippin.conversion.options import Options
from pippin.errors import PippinError
from pippin.generation import from_models
from pippin.layouts.build import build
from pippin.lowering import Caution
from pippin.package.program import Model
from pippin.recipes.causal import private_copy
from pippin.recipes.source import Source
from pippin.verification.texts import MOST_KL, TextVerifier, sample_texts


def language_draft(source: Source, options: Options) -> Draft:
    options.forbid(
        ("dynamic_shapes", "sizes", "images", "labels"),
        "a language model's layout sets its interface",
    )
    if options.fallback:
        raise PippinError("Leave out fallback: a causal language model converts only whole.")
    if options.layout == "ane" and options.precision == "float32":
        raise PippinError("The Neural Engine computes only in float16. Use the gpu layout.")
    parts = build(
        source,
        options.layout or "gpu",
        options.context,
        target=options.target,
        parts=options.parts,
        weight_bits=options.compression.most_bits if options.compression else 16,
    )
    return Draft(
        parts,
        lambda models: text_verifier(source, models, options.tolerance or MOST_KL, options.samples),
        Caution.CERTAIN if options.layout == "ane" else Caution.UNPROVEN,
        quantized=quantized_weights(source.model),
    )


def text_verifier(
    source: Source, models: Sequence[Model], tolerance: float, samples: Any = None
) -> TextVerifier:
    weights = {
        weight: nn.Parameter(plain(weight.detach()).cpu(), False)
        for weight in source.model.parameters()
    }
    reference, package = private_copy(source.model, weights, "eager", "eager"), from_models(models)
    return TextVerifier(reference, package, tolerance, sample_texts(samples, package))
