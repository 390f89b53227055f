"""Weights that torchao has quantized keep the codes and scales that they have."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pippin.capture.quantized import wrapped_name
from pippin.compression.encoded import Encoded
from pippin.compression.formats import TORCH_FLOATS, Grid
from pippin.compression.storage import Scratch
from pippin.compression.uniform import Uniform
from pippin.compression.weights import Weight

# The dense weight may have been rounded to bfloat16.
_TOLERANCE = 2.0**-7


class Exact(Encoded):
    def __init__(self, weight: Weight, source: Any, scratch: Scratch) -> None:
        self._codes: torch.Tensor = source.qdata.flatten(1)
        scale = source.scale.to(TORCH_FLOATS[weight.constant.dtype])
        offset = torch.zeros_like(scale) if source.zero_point is None else source.zero_point
        rows_each, block = source.block_size[:2]
        grid = {"scale": scale, "offset": offset.to(torch.int8)}
        grid = {
            name: table.reshape(len(self._codes) // rows_each, -1).repeat_interleave(rows_each, 0)
            for name, table in grid.items()
        }
        is_narrow = all(each.min() >= -8 and each.max() < 8 for each in (self._codes, offset))
        # Older targets have no four-bit type.
        bits = 4 if is_narrow and weight.target >= Uniform(4).first_target else 8
        has_offsets = bool(offset.any())
        if not has_offsets:
            del grid["offset"]
        super().__init__(weight, Uniform(bits, block % weight.inputs, has_offsets), scratch)
        self._grid = grid
        self._grids = [self._store(grid)]

    def _pieces(self) -> Iterator[tuple[torch.Tensor, Grid]]:
        is_by_rows = self.weight.axes.rows == (0,)
        for rows in self.weight.constant.row_ranges() if is_by_rows else [slice(None)]:
            yield self._codes[rows], {name: table[rows] for name, table in self._grid.items()}

    def is_faithful(self) -> bool:
        """Not so if conversion has folded something into the weight, such as a normalization."""
        decoded = (self.format.decode(*piece) for piece in self._pieces())
        return all(
            torch.allclose(ours, theirs, _TOLERANCE, _TOLERANCE * ours.abs().mean().item())
            for ours, theirs in zip(decoded, self.weight.matrices(), strict=True)
        )


def exact_encodings(
    weights: list[Weight], quantized: Mapping[str, Any], neural_engine: bool
) -> dict[Weight, Exact | None]:
    """For each weight that was quantized: its encoding, or None if it has to stay dense."""
    scratch = Scratch()

    def encoding(weight: Weight, source: Any) -> Exact | None:
        if source.shape != (weight.rows, weight.columns) or weight.columns != weight.inputs:
            return None
        exact = Exact(weight, source, scratch)
        runs = exact.format.suits_neural_engine or not neural_engine
        fits = runs and exact.format.first_target <= weight.target
        return exact if fits and exact.is_faithful() else None

    return {
        weight: encoding(weight, quantized[name])
        for weight in weights
        if (name := wrapped_name(weight.name)) in quantized
    }
