"""Converts causal language models."""

from typing import Any

from pippin import language
from pippin.capture.quantized import quantized_weights
from pippin.conversion.job import Job
from pippin.conversion.options import Options
from pippin.generation import from_models
from pippin.package.program import Model


class LanguageJob(Job):
    def __init__(self, source: language.Source, options: Options) -> None:
        options.forbid(
            ("dynamic_shapes", "sizes", "images", "labels"),
            "a language model's layout sets its interface",
        )
        self._source = source
        self._options = options
        self._is_half = options.precision != "float32"
        self._models = self._build()

    def models(self) -> list[Model]:
        return self._models

    def verify(self, models: list[Model]) -> language.Agreement:
        return language.verify(self._source, from_models(models))

    def mend(self) -> bool:
        if self._options.precision != "auto" or self._options.layout == "ane":
            return False
        self._is_half = False
        self._models = self._build()
        return True

    def quantized_weights(self) -> dict[str, Any]:
        return quantized_weights(self._source.model)

    def kept_in_float32(self) -> list[str]:
        return ["everything"] if self._options.precision == "auto" and not self._is_half else []

    def _build(self) -> list[Model]:
        options = self._options
        return language.build(
            self._source,
            options.layout or "gpu",
            options.context,
            half=self._is_half,
            target=options.target,
            parts=options.parts,
            weight_bits=options.compression.most_bits if options.compression else 16,
        )
