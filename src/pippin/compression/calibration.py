"""From recorded activations to the decisions that depend on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from pippin.compression.activations import Sample, mean_squares, second_moments
from pippin.compression.feedback import Feedback
from pippin.compression.rewriting import Inserter
from pippin.compression.uniform import LEAST_SCALE
from pippin.package.constant import ArrayConstant
from pippin.package.program import Operand, tensor_type
from pippin.package.types import DType

# The moments of wider inputs would take several gigabytes to factor.
_WIDEST = 16384
_LEAST_SHRINKAGE, _MOST_SHRINKAGE = 0.15, 0.9
_LEAST_ACTIVATION_DB = 25
_UINT8 = ArrayConstant(DType.UINT8.value)


def feedback_for(samples: Sequence[Sample], columns: int, looked_up: bool) -> Feedback | None:
    """Feedback for inputs like these, trusting their correlations as far as their count allows."""
    if not samples or columns > _WIDEST:
        return None
    moments = second_moments(samples, columns)
    powers = moments.diagonal().clone()
    if not 0 < powers.mean() < torch.inf:
        return None
    count = sum(sample.count for sample in samples)
    shrinkage = min(max(columns / (columns + 4 * count), _LEAST_SHRINKAGE), _MOST_SHRINKAGE)
    # A floor keeps channels that were quiet in calibration. A lookup needs all of them alike.
    floor = _typical(powers) * (1 if looked_up else 0.1) + 1e-4 * powers.mean()
    moments.mul_(1 - shrinkage).diagonal().copy_(powers + floor)
    return Feedback(moments.div_(floor))


@dataclass(frozen=True)
class ActivationGrid:
    """Eight bits over the range of an activation."""

    scale: ArrayConstant
    zero_point: ArrayConstant

    @staticmethod
    def fitting(sample: Sample, dtype: DType, headroom: float) -> "ActivationGrid | None":
        """None where outliers stretch the range so far that a typical channel would be lost."""
        powers = mean_squares([sample])
        scale = (sample.high - sample.low) * headroom / 255
        if scale < LEAST_SCALE or scale**2 / 12 > _typical(powers) / 10 ** (
            _LEAST_ACTIVATION_DB / 10
        ):
            return None
        zero_point = np.uint8(round(-sample.low * headroom / scale))
        return ActivationGrid(ArrayConstant(scale, dtype), ArrayConstant(zero_point))

    def apply(self, source: Operand, inserter: Inserter) -> Operand:
        """Core ML computes in eight bits where it finds this pair of ops before a product."""
        kind, grid = tensor_type(source), {"scale": self.scale, "zero_point": self.zero_point}
        narrow = replace(kind, dtype=DType.UINT8)
        codes = inserter.insert(
            "quantize", f"{source.name}_codes", narrow, input=source, output_dtype=_UINT8, **grid
        )
        return inserter.insert("dequantize", f"{source.name}_rounded", kind, input=codes, **grid)


def _typical(powers: torch.Tensor) -> torch.Tensor:
    return powers[powers > 0].median()
