"""The steps of compression: plan, encode, measure and verify."""

from collections.abc import Iterable, Sequence
from typing import Any

from pippin.capture.quantized import Quantization
from pippin.checker import faults_of_units
from pippin.compression.activations import products
from pippin.compression.assembly import Substitution, constant_bytes, quantizers
from pippin.compression.budget import fit_within, likely_formats
from pippin.compression.decoding import Decoded
from pippin.compression.encoder import Encoder
from pippin.compression.loss import Outputs, signal_loss
from pippin.compression.lossless import plan_lossless_first
from pippin.compression.options import DENSE, Compression
from pippin.compression.plan import is_for_neural_engine
from pippin.compression.report import CompressionReport, WeightReport
from pippin.compression.rotation.changes import tally
from pippin.compression.uniform import W8A8
from pippin.compression.upgrade import upgraded
from pippin.compression.weights import Weight, find_weights
from pippin.compression.workload import Workload
from pippin.errors import Mismatch
from pippin.package.program import Model
from pippin.progress import Steps

# Equal weights give equal outputs, but for the order in which a kernel adds.
_TIGHT_DB = 40


class Compressed:
    """Float models, or the parts of one, compressed. `models` have lazy constants: write them."""

    def __init__(
        self,
        models: Sequence[Model],
        options: Compression,
        examples: Iterable[Any] = (),
        quantized: Quantization | None = None,
        steps: Steps | None = None,
    ) -> None:
        """`examples` are calls to make inputs like."""
        # Where a fault of the GPU forced those units, the caller has not asked for that speed.
        if is_for_neural_engine(models) and not faults_of_units(models[0], "cpu_and_gpu"):
            options.require_neural_engine_formats()
        self._options = options
        self._steps = steps or Steps()
        self._meant: Outputs = []

        floats = [upgraded(model, options.first_target) for model in models]
        weights = find_weights(floats)
        plan, kept = plan_lossless_first(weights, options, quantized, is_for_neural_engine(models))
        exact = {weight.constant: encoded for weight, encoded in kept.items()}
        encoder = self._encoder = Encoder(floats, plan, options, examples, self._steps)
        weights = encoder.rotate(weights, likely_formats(options, plan, floats))
        self.floats = encoder.models
        """The models just before their weights were rounded, and so after any rotation."""
        if options.max_size is not None:
            fit_within(options, plan, exact, encoder, self._steps)
        grids = encoder.activation_grids(plan.formats)
        wanting = (weight for weight, format in plan.formats.items() if isinstance(format, W8A8))
        self._substitution = Substitution(encoder.encoded(plan.formats, steps) | exact, grids)
        self.models = self._substitution.packaged(self.floats)
        self.report = CompressionReport(
            float_bytes=constant_bytes(Substitution({}).packaged(models)),
            bytes=constant_bytes(self.models),
            weights=[self._described(weight, plan.dense.get(weight, "")) for weight in weights],
            calibrated_on=encoder.calibrated_on,
            rotations=tally(encoder.changes.values()),
            quantized_activations=len(grids),
            float_activations=sum(len(products(weight)) for weight in wanting) - len(grids),
            source_activations=quantizers(floats),
            was_compressed=any(isinstance(each.constant, Decoded) for each in weights),
            notes=quantized.notes if quantized else [],
        )

    @property
    def workload(self) -> Workload:
        return self._encoder.workload

    def measure(self) -> None:
        """Report how far the compressed weights are from the float ones. A collapse raises."""
        workload = self.workload
        with self._steps.step("Measuring the loss"):
            meant = self._substitution.meant(self.floats)
            self._meant = workload.outputs(meant)
            loss = workload.loss(self._meant)
            self.report.task = workload.task_score(meant, self._meant)
        self.report.loss, self.report.measured_on = loss, workload.measured_on
        if loss.collapsed:
            cure = "Use more bits, for all of it or by rules for its sensitive modules"
            if self._options.method == "round":
                cure += ', or the method "calibrated"'
            elif workload.headroom != 1:
                cure += ", or give real inputs to calibrate on"
            raise Mismatch(
                f"The model collapses when compressed like this: {loss}, on"
                f" {workload.measured_on}. {cure}."
            )

    def verify(self, saved: Sequence[Model]) -> None:
        """After `measure`: require the packages, read back, to compute what we meant."""
        with self._steps.step("Verifying the compressed weights"):
            found = self.workload.outputs(saved, brief=True)
        agreement = signal_loss(self._meant[: len(found)], found)
        self.report.saved_sqnr = agreement.sqnr
        if agreement.sqnr < _TIGHT_DB:
            raise Mismatch(
                "The saved package does not compute what its compressed weights should:"
                f" {agreement}. This is a fault in Pippin."
            )

    def _described(self, weight: Weight, reason: str) -> WeightReport:
        constant = weight.constant
        if (encoded := self._substitution.weights.get(constant)) is None:
            size = constant.stored_bytes if isinstance(constant, Decoded) else constant.nbytes
            return WeightReport(weight.name, constant.shape, DENSE, size, reason)
        return WeightReport(
            weight.name,
            constant.shape,
            encoded.format.name,
            encoded.nbytes,
            is_exact=encoded.is_exact,
        )
