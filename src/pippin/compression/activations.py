"""Eight-bit inputs for the products of w8a8."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from pippin.compression.recording import (
    Recorder,
    Sample,
    activation_parameter,
    powers,
    typical,
)
from pippin.compression.rewriting import Inserter
from pippin.compression.uniform import LEAST_SCALE
from pippin.compression.weights import Use, Weight
from pippin.package.constant import ArrayConstant
from pippin.package.program import Operand, Operation, tensor_type
from pippin.package.types import DType

_LEAST_DB = 25
_ENOUGH_ROWS = 256


@dataclass(frozen=True)
class ActivationGrid:
    """Eight bits over the range of an activation."""

    scale: ArrayConstant
    zero_point: ArrayConstant

    @staticmethod
    def fitting(sample: Sample, dtype: DType, headroom: float) -> "ActivationGrid | None":
        """None where outliers stretch the range so far that a typical channel would be lost."""
        scale = (sample.high - sample.low) * headroom / 255
        noise = _noise((sample.high - sample.low) * headroom)
        if scale < LEAST_SCALE or noise * 10 ** (_LEAST_DB / 10) > typical(powers(sample.rows())):
            return None
        zero_point = np.uint8(round(-sample.low * headroom / scale))
        return ActivationGrid(ArrayConstant(scale, dtype), ArrayConstant(zero_point))

    def apply(self, source: Operand, inserter: Inserter) -> Operand:
        """Core ML computes in eight bits where it finds this pair of ops before a product."""
        kind, grid, zero = tensor_type(source), {"scale": self.scale}, self.zero_point.array()
        # Devices are faster with no zero point. In int8, one of 128 is none.
        if zero % 128:
            grid["zero_point"] = self.zero_point
        narrow = replace(kind, dtype=DType.INT8 if zero == 128 else DType.UINT8)
        dtype = ArrayConstant(narrow.dtype.value)
        codes = inserter.insert(
            "quantize", f"{source.name}_codes", narrow, input=source, output_dtype=dtype, **grid
        )
        return inserter.insert("dequantize", f"{source.name}_rounded", kind, input=codes, **grid)


ActivationGrids = dict[tuple[Operation, str], ActivationGrid]
"""By op and parameter."""


def rounding_noise(pieces: Iterable[torch.Tensor]) -> float:
    """The power of the error that eight bits would give these values."""
    extremes = [0.0, *(extreme.item() for piece in pieces for extreme in piece.aminmax())]
    return _noise(max(extremes) - min(extremes))


def _noise(span: float) -> float:
    return (span / 255) ** 2 / 12


def products(weight: Weight) -> list[Use]:
    return [use for use in weight.uses if use.operation.type in ("linear", "conv", "matmul")]


def fit_activations(
    weights: Iterable[Weight], recorder: Recorder, headroom: float
) -> ActivationGrids:
    """For each product of these weights whose other operand can take eight bits."""
    # Query, key and value share one grid, and so one pair of ops.
    fitting, grids = cache(ActivationGrid.fitting), {}
    for weight in weights:
        for use, sample in _well_sampled(weight, recorder):
            parameter = activation_parameter(use)
            dtype = tensor_type(use.operation.operand(parameter)).dtype
            if grid := fitting(sample, dtype, headroom):
                grids[use.operation, parameter] = grid
    return grids


def _well_sampled(weight: Weight, recorder: Recorder) -> Iterator[tuple[Use, Sample]]:
    """A function or branch that calibration hardly ran would get a range that clips."""
    samples = [(use, sample) for use in products(weight) if (sample := recorder.sample(use))]
    most = max((sample.count for _, sample in samples), default=0)
    return (pair for pair in samples if pair[1].count >= min(_ENOUGH_ROWS, most // 2))
