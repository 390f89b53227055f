"""Verifies a speech model's package from the samples on, beside the source's feature extractor."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pippin.generation.speech import SpeechGenerator
from pippin.package.program import Operation
from pippin.package.speech import AUDIO
from pippin.package.whisperkit import ALIGNMENT
from pippin.runtime import Observer
from pippin.verification.agreement import Difference
from pippin.verification.seq2seq import Seq2SeqVerifier
from pippin.verification.texts import Text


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


class AlignmentVerifier(SpeechVerifier):
    """For WhisperKit's decoder, it also compares the mean weights of the alignment heads."""

    def __init__(self, heads: list[tuple[int, int]], *arguments: Any) -> None:
        self._heads = heads
        self._rows: list[Tensor] = []
        self._expected: dict[tuple[int, int], Tensor] = {}
        super().__init__(*arguments)

    def _run(self, trial: Text, package: Any, observer: Observer | None, *rest: Any) -> Tensor:
        def observe(operation: Operation, values: tuple[Any, ...]) -> None:
            if operation.outputs and operation.outputs[0].name == ALIGNMENT:
                self._rows.append(values[0].clone())
            if observer:
                observer(operation, values)

        self._rows = []
        return super()._run(trial, package, observe, *rest)

    def _logits(self, trial: Text, routing: Any = None) -> Tensor:
        weights: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self._model.get_decoder().layers:
                hook = layer.encoder_attn.register_forward_hook(lambda *x: weights.append(x[2][1]))
                hooks.enter_context(hook)
            logits = super()._logits(trial, routing)
        chosen = torch.stack([weights[layer][0, head] for layer, head in self._heads])
        self._expected.setdefault(_key(trial), chosen.mean(0))
        return logits

    def _measure(self, trial: Text, package: Any, answers: Tensor, agreement: Any) -> None:
        rows = self._rows
        super()._measure(trial, package, answers, agreement)
        # Core ML itself shows no values on the way.
        if rows:
            moved = (torch.cat(rows) - self._expected[_key(trial)]).abs().sum(1).mean() / 2
            # By Pinsker's inequality, the least KL divergence that moves so much weight.
            error = float(2 * moved.square().nan_to_num(math.inf))
            detail = f"has {moved:.0%} of its weight on other frames"
            found = Difference(ALIGNMENT, error, 0, detail, trial.title, trial.kind)
            agreement.differences.append(found)


def _key(trial: Text) -> tuple[int, int]:
    """The same for a trial and its copies."""
    return id(trial.source), len(trial.tokens)
