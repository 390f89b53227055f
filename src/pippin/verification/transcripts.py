"""Verifies a speech model's package from the samples on, beside the source's feature extractor."""

from typing import Any

from torch import Tensor

from pippin.generation.speech import SpeechGenerator
from pippin.package.speech import AUDIO
from pippin.verification.seq2seq import Seq2SeqVerifier


class SpeechVerifier(Seq2SeqVerifier):
    def __init__(
        self, model: Any, extractor: Any, package: SpeechGenerator, tolerance: float, samples: Any
    ) -> None:
        """`samples` are recordings."""
        self._extractor = extractor
        super().__init__(model, package, tolerance, samples)

    def _opening(self, package: Any) -> list[int]:
        if not (about := package.whisper):
            return package.start_tokens
        return [about.languages.get("en", 0) if token is None else token for token in about.prompt]

    def _source_for_model(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        rate, name = self._extractor.sampling_rate, self._extractor.model_input_names[0]
        made = self._extractor(source[AUDIO][0].numpy(), sampling_rate=rate, return_tensors="pt")
        features, mask = made[name], made.get("attention_mask")
        is_padded = mask is not None and mask.shape[1] == features.shape[1]
        return super()._source_for_model(
            {name: features[:, : mask.sum()] if is_padded else features}
        )
