"""The steps of compression: plan, calibrate, encode, measure."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from rich.filesize import decimal

from pippin.compression import budget
from pippin.compression.activations import Recorder, activation_parameter, mean_squares
from pippin.compression.assembly import Substitution, constant_bytes, package_bytes
from pippin.compression.calibration import ActivationGrid, feedback_for
from pippin.compression.calls import CallWorkload
from pippin.compression.encoded import Calibrated, Encoded
from pippin.compression.exact import exact_encodings
from pippin.compression.formats import Format
from pippin.compression.loss import Outputs, signal_loss
from pippin.compression.options import DENSE, Compression, byte_count
from pippin.compression.plan import is_for_neural_engine, make_plan
from pippin.compression.report import CompressionReport, WeightReport
from pippin.compression.storage import Scratch
from pippin.compression.texts import TextWorkload, as_language_model
from pippin.compression.uniform import W8A8
from pippin.compression.upgrade import upgraded
from pippin.compression.weights import Weight, find_weights
from pippin.compression.workload import Workload
from pippin.errors import Mismatch, PippinError
from pippin.package.constant import Constant
from pippin.package.program import Model, Operation, tensor_type
from pippin.progress import Steps

_FEWEST_ROWS, _MOST_ROWS = 256, 2048
_ROWS_PER_COLUMN = 4
# Equal weights give equal outputs, but for the order in which a kernel adds.
_TIGHT_DB = 40


class Compressed:
    """Float models, or the parts of one, compressed. `models` have lazy constants: write them."""

    def __init__(
        self,
        models: Sequence[Model],
        options: Compression,
        examples: Iterable[Any] = (),
        quantized: Mapping[str, Any] | None = None,
        steps: Steps | None = None,
    ) -> None:
        """`examples` are calls to make inputs like. `quantized` are torchao's weights, by path."""
        self._neural_engine = is_for_neural_engine(models)
        if self._neural_engine:
            options.require_neural_engine_formats()
        self._float = [upgraded(model, options.first_target) for model in models]
        self._options = options
        self._examples = examples
        self._steps = steps or Steps()
        self._scratch = Scratch()
        self._weights = find_weights(self._float)
        kept = exact_encodings(self._weights, quantized or {}, self._neural_engine, self._scratch)
        self._exact = {weight.constant: exact for weight, exact in kept.items() if exact}
        self._plan = make_plan(self._weights, options, kept)
        self._calibrated_on = ""
        self._meant: Outputs = []
        if options.max_size is not None:
            self._fit_within(byte_count(options.max_size))
        self._substitution = Substitution(self._encode() | self._exact, self._activation_grids())
        self.models = self._substitution.packaged(self._float)
        self.report = self._report()

    def measure(self) -> None:
        """Report how far the compressed weights are from the float ones. A collapse raises."""
        with self._steps.step("Measuring the loss"):
            self._meant = self._workload.outputs(self._substitution.meant(self._float))
            loss = self.report.loss = self._workload.loss(self._meant)
        self.report.measured_on = self._workload.measured_on
        if loss.collapsed:
            cure = "Use more bits, for all of it or by rules for its sensitive modules"
            if self._options.method == "round":
                cure += ', or the method "calibrated"'
            elif self._workload.headroom != 1:
                cure += ", or give real inputs to calibrate on"
            raise Mismatch(
                f"The model collapses when compressed like this: {loss}, on"
                f" {self.report.measured_on}. {cure}."
            )

    def verify(self, saved: Sequence[Model]) -> None:
        """After `measure`: require the packages, read back, to compute what we meant."""
        with self._steps.step("Verifying the compressed weights"):
            found = self._workload.outputs(saved, brief=True)
        agreement = signal_loss(self._meant[: len(found)], found)
        self.report.saved_sqnr = agreement.sqnr
        if agreement.sqnr < _TIGHT_DB:
            raise Mismatch(
                f"The saved package does not compute what its compressed weights should:"
                f" {agreement}. This is a fault in Pippin."
            )

    @cached_property
    def _workload(self) -> Workload:
        if as_language_model(self._float):
            return TextWorkload(self._float, self._options.calibration)
        return CallWorkload(self._float, self._options.calibration, self._examples)

    @cached_property
    def _recorder(self) -> Recorder:
        weights = [*self._plan.formats, *self._plan.free]
        recorder = Recorder(self._float, weights)
        if weights and self._workload.calibrated_on:
            width = statistics.median_low(weight.columns for weight in weights)
            rows = min(max(_ROWS_PER_COLUMN * width, _FEWEST_ROWS), _MOST_ROWS)
            self._workload.calibrate(recorder, rows, self._steps)
            self._calibrated_on = self._workload.calibrated_on
        return recorder

    def _encode(self) -> dict[Constant, Encoded]:
        formats = self._plan.formats
        if self._options.method == "round":
            return self._rounded(formats).weights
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
            for weight in self._steps.each("Compressing weights", formats, len(formats))
        }

    def _rounded(self, formats: Mapping[Weight, Format]) -> Substitution:
        return Substitution(
            {
                each.constant: Encoded(each, format, self._scratch)
                for each, format in formats.items()
            }
        )

    def _activation_grids(self) -> dict[tuple[Operation, str], ActivationGrid]:
        uses = [
            use
            for weight, format in self._plan.formats.items()
            for use in weight.uses
            if isinstance(format, W8A8) and use.operation.type in ("linear", "conv", "matmul")
        ]
        if uses and not (self._workload.calibrated_on and self._workload.headroom):
            raise PippinError(
                "w8a8 needs the range of each activation. Give inputs to calibrate on."
            )
        fitting, grids = lru_cache(ActivationGrid.fitting), {}
        for use in uses:
            parameter = activation_parameter(use)
            dtype = tensor_type(use.operation.operand(parameter)).dtype
            sample = self._recorder.sample(use)
            if sample and (grid := fitting(sample, dtype, self._workload.headroom)):
                grids[use.operation, parameter] = grid
        self._float_activations = len(uses) - len(grids)
        return grids

    def _fit_within(self, limit: int) -> None:
        plan, target = self._plan, min(model.target for model in self._float)
        formats = budget.candidates(self._options, target, self._neural_engine)
        choices = {
            weight: found for weight in plan.free if (found := budget.choices(weight, formats))
        }
        least = {
            weight: min(found, key=lambda each: each.nbytes(weight))
            for weight, found in choices.items()
        }
        trial = Substitution(self._rounded(plan.formats | least).weights | self._exact)
        smallest = package_bytes(trial.packaged(self._float))
        if smallest > limit:
            raise PippinError(
                f"This model cannot be made smaller than {decimal(smallest)} with these formats,"
                f" and max_size is {decimal(limit)}. Allow more."
            )
        held = Counter(constant for model in self._float for constant in model.constants())
        copies = {weight: held[weight.constant] for weight in choices}
        room = limit - smallest + sum(least[each].nbytes(each) * copies[each] for each in choices)
        chosen = budget.allocate(choices, copies, room, self._importance, self._harm, self._steps)
        plan.formats |= {weight: format for weight, format in chosen.items() if format}
        plan.dense |= {
            weight: "fits as it is" for weight in plan.free if weight not in plan.formats
        }

    def _importance(self, weight: Weight) -> torch.Tensor:
        samples = () if self._options.method == "round" else self._recorder.samples(weight)
        return mean_squares(samples) if samples else torch.ones(weight.columns)

    def _harm(self, formats: Mapping[Weight, Format]) -> float:
        models = self._rounded(formats).meant(self._float)
        return self._workload.loss(self._workload.outputs(models, brief=True)).harm

    def _report(self) -> CompressionReport:
        def described(weight: Weight) -> WeightReport:
            encoded = self._substitution.weights.get(weight.constant)
            format = encoded.format if encoded else None
            return WeightReport(
                weight.name,
                weight.constant.shape,
                format.name if format else DENSE,
                budget.nbytes(weight, format),
                self._plan.dense.get(weight, ""),
            )

        return CompressionReport(
            constant_bytes(self._float),
            constant_bytes(self.models),
            list(map(described, self._weights)),
            self._calibrated_on,
            len(self._substitution.activations),
            self._float_activations,
        )
