"""The ways in which an op's samples are put to the converter."""

import math
import random
from typing import NamedTuple

import torch
from torch.export import Dim

from tests.opinfo.samples import Calls


class Variant(NamedTuple):
    dtype: torch.dtype
    samples: int
    """The most samples of one op."""
    target: str = "ios18"
    precision: str = "float32"
    weights: bool = False
    """Every tensor but the first is a constant, as a layer's weights are."""
    flexible: bool = False
    non_finite: bool = False
    undefined: tuple[str, ...] = ()
    """Ops that need an order in their input, which this variant breaks."""

    def module(self, op, samples):
        module = Calls(op, samples, weights=self.weights)
        if self.non_finite:
            module.inputs = tuple(map(_with_non_finite, module.inputs))
        if self.precision == "auto":
            # The package takes float16, and rounding an input could carry it over a threshold.
            module.inputs = tuple(
                x.half().to(x.dtype) if x.is_floating_point() else x for x in module.inputs
            )
        return module


VARIANTS = {
    "float32": Variant(torch.float32, 12),
    "int64": Variant(torch.int64, 3),
    "bool": Variant(torch.bool, 2),
    "uint8": Variant(torch.uint8, 2),
    "complex64": Variant(torch.complex64, 2),
    "weights": Variant(torch.float32, 4, target="ios17", weights=True),
    "auto": Variant(torch.float32, 2, precision="auto"),
    "flexible": Variant(torch.float32, 2, flexible=True, undefined=("searchsorted",)),
    "non-finite": Variant(
        torch.float32, 2, non_finite=True, undefined=("bucketize", "mode", "searchsorted")
    ),
}


def _with_non_finite(x):
    if not x.is_floating_point() or x.numel() < 4:
        return x
    places = random.Random(x.numel()).sample(range(x.numel()), 3)
    return x.put(torch.tensor(places), torch.tensor([math.inf, -math.inf, math.nan], dtype=x.dtype))


def flexed(inputs):
    """Frees every axis of one chosen size. Gives `dynamic_shapes`, and calls at other sizes."""
    sizes = [size for x in inputs[:1] for size in x.shape if size > 1]
    if not sizes:
        return None, []
    size = random.Random(sum(sizes)).choice(sizes)
    axes = [[axis for axis, found in enumerate(x.shape) if found == size] for x in inputs]

    def resized(x, free, length):
        for axis in free:
            x = x.index_select(axis, torch.arange(length) * size // length)
        # Repeated entries must not tie, and sorted ones must stay sorted.
        rise = torch.linspace(0, 0.01, x.numel()).view(x.shape)
        return x + x.abs() * rise if x.is_floating_point() else x

    dims = tuple(dict.fromkeys(free, Dim.DYNAMIC(min=1, max=size + 3)) for free in axes)
    calls = [
        tuple(resized(x, free, length) for x, free in zip(inputs, axes, strict=True))
        for length in sorted({1, 2, size - 1, size + 1, size + 3})
    ]
    return (dims,), calls
