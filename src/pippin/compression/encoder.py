"""Encodes the weights of some float models, running them first if the method needs that."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from pippin.compression.activations import ActivationGrids, fit_activations, products
from pippin.compression.adapters import AdapterWorkload
from pippin.compression.calls import CallWorkload
from pippin.compression.encoded import Calibrated, Encoded
from pippin.compression.feedback import Feedback
from pippin.compression.formats import Format
from pippin.compression.options import Compression
from pippin.compression.plan import Plan
from pippin.compression.recording import Recorder, powers
from pippin.compression.rotation.bases import Basis
from pippin.compression.rotation.changes import Change
from pippin.compression.rotation.choice import choose, gains_from_rotation
from pippin.compression.rotation.rewrite import changed
from pippin.compression.rotation.spaces import Layers
from pippin.compression.seq2seq import Seq2SeqWorkload
from pippin.compression.storage import Scratch, spooled
from pippin.compression.texts import TextWorkload, as_language_model
from pippin.compression.uniform import W8A8
from pippin.compression.vision import VisionWorkload
from pippin.compression.weights import Weight, find_weights
from pippin.compression.workload import Workload
from pippin.errors import PippinError
from pippin.package.adapters import adapter_names
from pippin.package.constant import Constant
from pippin.package.language_model import LanguageModel
from pippin.package.media import Media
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
        """The float models that the weights are of. `rotate` replaces them."""
        self.calibrated_on = ""
        self.changes: dict[Weight, Change] = {}
        """How each weight that `rotate` replaced came to be."""
        self._originals = models
        self._plan = plan
        self._options = options
        self._examples = examples
        self._steps = steps
        self._scratch = Scratch()

    @cached_property
    def workload(self) -> Workload:
        if adapter_names(self._originals[0]):
            return AdapterWorkload(self._originals, self._workload_for)
        return self._workload_for(self._originals)

    def _workload_for(self, models: Sequence[Model]) -> Workload:
        if (about := LanguageModel.read(models[0])) and about.start_tokens:
            return Seq2SeqWorkload(models, self._options.calibration)
        if Media.read(models[0]):
            return VisionWorkload(models, self._options.calibration)
        if as_language_model(models):
            return TextWorkload(models, self._options.calibration)
        return CallWorkload(models, self._options.calibration, self._examples)

    def rotate(self, weights: Sequence[Weight], likely: Formats) -> list[Weight]:
        """Rewrites the models and the plan where that lowers the loss, and gives the new weights.

        `likely` has formats for the weights that the plan leaves free.
        """
        options, plan, formats = self._options, self._plan, {**self._plan.formats, **likely}
        is_wanted = options.method != "round" and options.rotation != "none"
        if not (is_wanted and any(map(gains_from_rotation, formats.values()))):
            return list(weights)
        layers = Layers(self.models, list(formats))
        if not (layers.weights and self._recorder.typical_count):
            return list(weights)
        changes, spaces = choose(
            layers, formats, self._recorder, options.rotation == "all", self._steps
        )
        if not changes:
            return list(weights)
        # Fitting a size runs the models many times.
        constants = {
            each.weight.constant: spooled(each.constant, self._scratch) if likely else each.constant
            for each in changes
        }
        self.models = changed(self.models, changes, spaces, constants)
        found = {weight.constant: weight for weight in find_weights(self.models)}
        new = {old: found[constants.get(old.constant, old.constant)] for old in weights}
        self.changes = {new[old]: Change(old) for old in weights}
        self.changes |= {new[each.weight]: each for each in changes}
        plan.formats = {new[old]: format for old, format in plan.formats.items()}
        plan.dense = {new[old]: reason for old, reason in plan.dense.items()}
        plan.free = [new[old] for old in plan.free]
        return list(new.values())

    def rounded(self, formats: Formats) -> dict[Constant, Encoded]:
        return {each.constant: Encoded(each, formats[each], self._scratch) for each in formats}

    def encoded(self, formats: Formats, steps: Steps | None = None) -> dict[Constant, Encoded]:
        """By the method that was asked for."""
        if self._options.method == "round" or not formats:
            return self.rounded(formats)
        encoded: dict[Constant, Encoded] = {}
        shared, feedback = None, None
        for weight in (steps or Steps()).each("Compressing weights", formats, len(formats)):
            old, basis = self._origin(weight)
            # Query, key and value follow each other, and share their inputs.
            inputs = self._recorder.samples(old), basis, old.is_looked_up, old.is_vocabulary
            if inputs != shared:
                shared, feedback = inputs, self._feedback(old, basis)
            encoded[weight.constant] = Calibrated(weight, formats[weight], self._scratch, feedback)
        return encoded

    def importance(self, weight: Weight) -> torch.Tensor:
        """What an error costs in each column."""
        old, basis = self._origin(weight)
        if self._options.method == "round" or not self._recorder.samples(old):
            return torch.ones(weight.columns)
        return powers(map(basis.inputs, self._recorder.rows(old)))

    def activation_grids(self, formats: Formats) -> ActivationGrids:
        weights = [each for each in formats if isinstance(formats[each], W8A8) and products(each)]
        if not weights:
            return {}
        if not (self.workload.calibrated_on and self.workload.headroom):
            raise PippinError(
                "w8a8 needs the range of each activation. Give inputs to calibrate on."
            )
        recorder = self._rotated_recorder if self.changes else self._recorder
        return fit_activations(weights, recorder, self.workload.headroom)

    def _feedback(self, weight: Weight, basis: Basis) -> Feedback | None:
        # Errors in a lookup cannot make up for each other, unless its basis is skewed.
        if not self._recorder.samples(weight) and basis.scale is None and basis.matrix is None:
            return None
        moments = self._recorder.moments(weight)
        return moments and Feedback(basis.second_moments(moments, weight))

    def _origin(self, weight: Weight) -> tuple[Weight, Basis]:
        """The weight whose inputs were recorded, and the basis that they now take."""
        change = self.changes.get(weight, Change(weight))
        return change.weight, change.basis

    @cached_property
    def _recorder(self) -> Recorder:
        return self._recorded()

    @cached_property
    def _rotated_recorder(self) -> Recorder:
        return self._recorded()

    def _recorded(self) -> Recorder:
        """Of the models and the plan as they now are."""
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
