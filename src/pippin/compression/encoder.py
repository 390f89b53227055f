"""Encodes the weights of some float models, running them first if the method needs that."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch

from pippin.compression.activations import ActivationGrids, fit_activations, products
from pippin.compression.calls import CallWorkload
from pippin.compression.encoded import Calibrated, Encoded
from pippin.compression.feedback import feedback_for
from pippin.compression.formats import Format
from pippin.compression.options import Compression
from pippin.compression.plan import Plan
from pippin.compression.recording import Recorder, means
from pippin.compression.seq2seq import Seq2SeqWorkload
from pippin.compression.storage import Scratch
from pippin.compression.texts import TextWorkload, as_language_model
from pippin.compression.uniform import W8A8
from pippin.compression.weights import Weight
from pippin.compression.workload import Workload
from pippin.errors import PippinError
from pippin.package.constant import Constant
from pippin.package.language_model import LanguageModel
from pippin.package.program import Model
from pippin.progress import Steps

_FEWEST_ROWS, _MOST_ROWS = 256, 2048
_ROWS_PER_COLUMN = 4

Formats = Mapping[Weight, Format]


class Encoder:
    def __init__(
        self,
        models: Sequence[Model],
        plan: Plan,
        options: Compression,
        examples: Iterable[Any],
        steps: Steps,
    ) -> None:
        self.models = models
        self.calibrated_on = ""
        self._plan = plan
        self._options = options
        self._examples = examples
        self._steps = steps
        self._scratch = Scratch()

    @cached_property
    def workload(self) -> Workload:
        if (about := LanguageModel.read(self.models[0])) and about.start_tokens:
            return Seq2SeqWorkload(self.models, self._options.calibration)
        if as_language_model(self.models):
            return TextWorkload(self.models, self._options.calibration)
        return CallWorkload(self.models, self._options.calibration, self._examples)

    def rounded(self, formats: Formats) -> dict[Constant, Encoded]:
        return {each.constant: Encoded(each, formats[each], self._scratch) for each in formats}

    def encoded(self, formats: Formats, steps: Steps | None = None) -> dict[Constant, Encoded]:
        """By the method that was asked for."""
        if self._options.method == "round" or not formats:
            return self.rounded(formats)
        recorder = self._recorder
        # Query, key and value follow each other, and share their inputs.
        feedback = lru_cache(maxsize=1)(feedback_for)
        return {
            weight.constant: Calibrated(
                weight,
                formats[weight],
                self._scratch,
                feedback(recorder.samples(weight), weight.columns, weight.is_looked_up),
            )
            for weight in (steps or Steps()).each("Compressing weights", formats, len(formats))
        }

    def importance(self, weight: Weight) -> torch.Tensor:
        """What an error costs in each column."""
        samples = () if self._options.method == "round" else self._recorder.samples(weight)
        return means(samples, 2) if samples else torch.ones(weight.columns)

    def activation_grids(self, formats: Formats) -> ActivationGrids:
        weights = [each for each in formats if isinstance(formats[each], W8A8) and products(each)]
        if not weights:
            return {}
        if not (self.workload.calibrated_on and self.workload.headroom):
            raise PippinError(
                "w8a8 needs the range of each activation. Give inputs to calibrate on."
            )
        return fit_activations(weights, self._recorder, self.workload.headroom)

    @cached_property
    def _recorder(self) -> Recorder:
        plan = self._plan
        weights = [*plan.formats, *plan.free]
        recorder = Recorder(self.models, weights)
        if self.workload.calibrated_on:
            width = statistics.median_low(weight.columns for weight in weights)
            rows = min(_ROWS_PER_COLUMN * width, _MOST_ROWS)
            # Eight-bit weights need only the strongest correlations, which show early.
            is_fine = (
                each.bits == 8 and not isinstance(each, W8A8) for each in plan.formats.values()
            )
            if all(is_fine) and not plan.free:
                rows //= 4
            self.workload.calibrate(recorder, max(rows, _FEWEST_ROWS), self._steps)
            self.calibrated_on = self.workload.calibrated_on
        return recorder
