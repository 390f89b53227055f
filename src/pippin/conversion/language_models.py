"""Converts causal language models."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

from pippin import language
from pippin.capture.quantized import quantized_weights
from pippin.conversion.job import Job
from pippin.conversion.options import Options
from pippin.errors import Mismatch, PippinError
from pippin.generation import from_models
from pippin.lowering import Lowered, finish
from pippin.package.program import Function, Model, Origin


class LanguageJob(Job):
    def __init__(self, source: language.Source, options: Options) -> None:
        options.forbid(
            ("dynamic_shapes", "sizes", "images", "labels"),
            "a language model's layout sets its interface",
        )
        if options.layout == "ane" and options.precision == "float32":
            raise PippinError("The Neural Engine computes only in float16. Use the gpu layout.")
        self._source = source
        self._options = options
        self._kept: list[str] = []
        self._models = self._build(half=options.precision != "float32")

    def models(self) -> list[Model]:
        return self._models

    def verify(self, models: list[Model]) -> language.Agreement:
        return language.verify(self._source, from_models(models))

    def mend(self) -> bool:
        if self._options.precision != "auto" or self._options.layout == "ane":
            return False
        exact = self._build(half=False)
        if calls := language.overflowing_calls(self._source, from_models(exact)):
            mixed = self._build(half=True, keep=calls)
            with suppress(Mismatch):
                self.verify(mixed)
                self._models, self._kept = mixed, sorted({call.module for call in calls} - {""})
                return True
        self._models, self._kept = exact, ["everything"]
        return True

    def quantized_weights(self) -> dict[str, Any]:
        return quantized_weights(self._source.model)

    def kept_in_float32(self) -> list[str]:
        return self._kept

    def _build(self, *, half: bool, keep: Container[Origin] = ()) -> list[Model]:
        options = self._options
        parts = language.build(
            self._source,
            options.layout or "gpu",
            options.context,
            target=options.target,
            parts=options.parts,
            weight_bits=options.compression.most_bits if options.compression else 16,
        )

        def finished(lowered: Lowered) -> Function:
            kept = [op for op in lowered.function.block.walk() if op.origin in keep]
            return finish(lowered, half=half, keep=kept)

        return [
            part.assemble({name: finished(lowered) for name, lowered in part.functions.items()})
            for part in parts
        ]
