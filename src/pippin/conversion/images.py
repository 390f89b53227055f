"""Inputs and outputs that an app sees as images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from pippin.conversion.edits import Chain
from pippin.errors import PippinError, require_choice
from pippin.package.interface import Color, Feature
from pippin.package.program import Function, Variable
from pippin.package.signature import Pixels, Signature, leaves
from pippin.package.types import DType

ByChannel = float | Sequence[float]


@dataclass(frozen=True)
class Image:
    """The model's tensor, of shape (1, channels, height, width), is `pixel * scale + bias`.

    Pixels go from 0 to 255. `color` is the order of the tensor's channels.
    """

    scale: ByChannel = 1 / 255
    bias: ByChannel = 0.0
    color: Color = "RGB"
    description: str = ""

    def __post_init__(self) -> None:
        require_choice("color", self.color, get_args(Color))
        for name, values in (("scale", self.scale), ("bias", self.bias)):
            if np.size(values) not in (1, self.channels) or not np.isfinite(values).all():
                raise PippinError(f"An image's {name} takes one number, or one for each channel.")
        if not np.all(self.scale):
            raise PippinError("An image's scale cannot be 0.")

    @classmethod
    def normalized(cls, mean: ByChannel, std: ByChannel, color: Color = "RGB") -> "Image":
        """For a model that takes `(pixel / 255 - mean) / std`."""
        scale, bias = np.divide(1 / 255, std), np.negative(np.divide(mean, std))
        return cls(scale.tolist(), bias.tolist(), color)

    @property
    def channels(self) -> int:
        return 3 if self.color in ("RGB", "BGR") else 1

    @property
    def is_8_bit(self) -> bool:
        return self.color != "GRAYSCALE_FLOAT16"

    def by_channel(self, values: ByChannel) -> np.ndarray:
        return np.resize(np.asarray(values, np.float32), (1, self.channels, 1, 1))


def mark_images(signatures: Sequence[Signature], images: Mapping[str, Image]) -> None:
    """Notes each image in the signatures, so that calling the package still takes the tensor."""
    arguments = [
        leaf for each in signatures for tree in each.arguments.values() for leaf in leaves(tree)
    ]
    results = [leaf for each in signatures for leaf in leaves(each.result)]
    known = list(dict.fromkeys(leaf.feature for leaf in (*arguments, *results)))
    for name in images:
        if name not in known or not isinstance(images[name], Image):
            raise PippinError(
                f"images must map some of {known} to a pippin.Image, and {name!r} does not."
            )
    for found, is_result in ((arguments, False), (results, True)):
        for leaf in found:
            if image := images.get(leaf.feature):
                scale, bias = (
                    image.by_channel(each).ravel().tolist() for each in (image.scale, image.bias)
                )
                leaf.pixels = Pixels(
                    scale=scale, bias=bias, is_clipped=is_result and image.is_8_bit
                )


def add_images(function: Function, images: Mapping[str, Image]) -> None:
    interface = function.interface
    for index, feature in enumerate(interface.inputs):
        if image := images.get(feature.name):
            interface.inputs[index] = _as_image(feature, function.inputs[index], image)
            _take_pixels(function, index, image)
    for index, feature in enumerate(interface.outputs):
        output = function.block.outputs[index]
        if (image := images.get(feature.name)) and isinstance(output, Variable):
            interface.outputs[index] = _as_image(feature, output, image)
            _give_pixels(function, index, output, image)


def _as_image(feature: Feature, variable: Variable, image: Image) -> Feature:
    found = variable.tensor
    if len(found.shape) != 4 or found.shape[:2] != (1, image.channels) or not found.dtype.is_float:
        raise PippinError(
            f"{feature.name} is {found}. As a {image.color} image it must be floats of shape"
            f" (1, {image.channels}, height, width)."
        )
    if not feature.shape:
        # A flexible output. As in coremltools, it has a size of 1 and no upper bound.
        ranges = tuple((size, size) if size else (1, -1) for size in found.shape)
        feature = replace(feature, shape=tuple(lower for lower, _ in ranges), ranges=ranges)
    return replace(
        feature,
        kind="image",
        color=image.color,
        dtype=_pixel_dtype(image),
        description=image.description,
    )


def _pixel_dtype(image: Image) -> DType:
    return DType.FP32 if image.is_8_bit else DType.FP16


def _take_pixels(function: Function, index: int, image: Image) -> None:
    tensor = function.inputs[index]
    pixels = Variable(tensor.name, replace(tensor.tensor, dtype=_pixel_dtype(image)))
    chain = Chain(function, pixels)
    chain.cast(DType.FP32)
    chain.apply("mul", y=image.by_channel(image.scale))
    if np.any(image.bias):
        chain.apply("add", y=image.by_channel(image.bias))
    chain.cast(tensor.tensor.dtype)
    tensor.name = chain.last.name
    chain.operations[-1].outputs = [tensor]
    function.inputs[index] = pixels
    function.block.operations[:0] = chain.operations


def _give_pixels(function: Function, index: int, tensor: Variable, image: Image) -> None:
    chain = Chain(function, tensor)
    chain.cast(DType.FP32)
    if np.any(image.bias):
        chain.apply("sub", y=image.by_channel(image.bias))
    chain.apply("real_div", y=image.by_channel(image.scale))
    if image.is_8_bit:
        chain.apply("clip", alpha=np.float32(0), beta=np.float32(255))
    chain.cast(_pixel_dtype(image))
    tensor.name, chain.last.name = chain.last.name, tensor.name
    function.block.outputs[index] = chain.last
    function.block.operations += chain.operations
