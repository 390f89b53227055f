"""Inputs and outputs that an app sees as images."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from pippin.capture.program import Capture
from pippin.conversion.edits import Chain
from pippin.errors import PippinError, require_choice
from pippin.package.interface import Color, Feature
from pippin.package.program import Function, Variable
from pippin.package.signature import Pixels, leaves
from pippin.package.types import DType, TensorType

ByChannel = float | Sequence[float]


@dataclass(frozen=True)
class Image:
    """The model's tensor is `pixel * scale + bias`, where pixels go from 0 to 255.

    Its shape is (1, channels, height, width), with or without the leading axes of size 1. `color`
    is the order of its channels. `scale` is by default 1 for integers, and otherwise 1 / 255.
    """

    scale: ByChannel | None = None
    bias: ByChannel = 0.0
    color: Color = "RGB"
    description: str = ""

    def __post_init__(self) -> None:
        require_choice("color", self.color, get_args(Color))
        scale = 1 if self.scale is None else self.scale
        for name, values in (("scale", scale), ("bias", self.bias)):
            if np.size(values) not in (1, self.channels) or not np.isfinite(values).all():
                raise PippinError(f"An image's {name} takes one number, or one for each channel.")
        if not np.all(scale):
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

    def of(self, dtype: torch.dtype) -> "Image":
        """With the scale that a tensor of this type has by default."""
        return replace(self, scale=1) if self.scale is None and _is_integer(dtype) else self

    def scale_and_bias(self) -> list[np.ndarray]:
        """Each of shape (1, channels, 1, 1)."""
        both = 1 / 255 if self.scale is None else self.scale, self.bias
        return [np.resize(np.asarray(x, np.float32), (1, self.channels, 1, 1)) for x in both]


_IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGENET = Image.normalized(**_IMAGENET)


def as_image(given: Any) -> Image:
    """An `Image`, or one from the settings of `--image`."""
    if isinstance(given, Image):
        return given
    settings = dict(given) if isinstance(given, Mapping) else {"": given}
    if settings.pop("imagenet", None) is not None:
        settings |= _IMAGENET
    make = Image.normalized if settings.keys() & {"mean", "std"} else Image
    try:
        return make(**settings)
    except TypeError:
        raise PippinError(
            "images must map names to a pippin.Image. Its settings are color, and either scale and"
            " bias, or mean and std, or imagenet."
        ) from None


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def mark_images(captures: Collection[Capture], images: Mapping[str, Image]) -> dict[str, Image]:
    """Notes each image in the signatures, so that calling the package still takes the tensor.

    Gives the images, each with the scale of its tensor's type.
    """
    signatures, images = [each.signature for each in captures], dict(images)
    arguments = [
        leaf for each in signatures for tree in each.arguments.values() for leaf in leaves(tree)
    ]
    results = [leaf for each in signatures for leaf in leaves(each.result)]
    known = list(dict.fromkeys(leaf.feature for leaf in (*arguments, *results)))
    for name in images:
        if name not in known:
            raise PippinError(
                f"images must map some of {known} to a pippin.Image, and {name!r} does not."
            )
    for capture in captures:
        for name, node in (capture.inputs | capture.outputs).items():
            if name in images:
                images[name] = _fitted(images[name], name, node.meta["val"])
    for found, is_result in ((arguments, False), (results, True)):
        for leaf in found:
            if image := images.get(leaf.feature):
                scale, bias = (each.ravel().tolist() for each in image.scale_and_bias())
                # A class that does not fit in 8 bits must fail verification.
                is_clipped = (
                    is_result and image.is_8_bit and not _is_integer(getattr(torch, leaf.dtype))
                )
                leaf.pixels = Pixels(scale=scale, bias=bias, is_clipped=is_clipped)
    return images


def _fitted(image: Image, name: str, tensor: Any) -> Image:
    shape = tuple(getattr(tensor, "shape", ()))
    leading = [size if isinstance(size, int) else None for size in (1, 1, *shape[:-2])[-2:]]
    if not 2 <= len(shape) <= 4 or leading != [1, image.channels] or tensor.is_complex():
        other = "GRAYSCALE" if image.channels == 3 else "RGB"
        raise PippinError(
            f"{name} has shape {shape}. As {image.color} pixels it must have shape (1,"
            f" {image.channels}, height, width), with or without the leading axes of size 1."
            + f' Pass color="{other}".'
            * (len(shape) > 1 and 1 not in shape[-2:] and leading == [1, 4 - image.channels])
        )
    return image.of(tensor.dtype)


def require_visible(name: str, image: Image, pixels: Tensor, is_integer: bool) -> None:
    """Refuses a gray output that 8 bits would clip, unless it is of floats with a chosen scale."""
    low, high = (float(each) for each in pixels.nan_to_num(0).aminmax())
    slack = 0.5 if is_integer else 128
    if low < -slack or high > 255 + slack:
        scale, bias = (each.item() for each in image.scale_and_bias())
        raise PippinError(
            f"On the example, {name} is from {low * scale + bias:.4g} to {high * scale + bias:.4g},"
            f" and its 8-bit pixels hold only {bias:g} to {255 * scale + bias:.4g}. Give its Image"
            ' another scale and bias, or scale=1 and color="GRAYSCALE_FLOAT16".'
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
    if not feature.shape:
        # A flexible output. As in coremltools, it has a size of 1 and no upper bound.
        ranges = tuple((size, size) if size else (1, -1) for size in variable.tensor.shape)
        feature = replace(feature, shape=tuple(lower for lower, _ in ranges), ranges=ranges)
    leading = (1, image.channels)
    return replace(
        feature,
        shape=leading + feature.shape[-2:],
        ranges=feature.ranges and tuple((n, n) for n in leading) + feature.ranges[-2:],
        enumerated=feature.enumerated and tuple(leading + x[-2:] for x in feature.enumerated),
        kind="image",
        color=image.color,
        dtype=_pixel_dtype(image),
        description=image.description,
    )


def _pixel_dtype(image: Image) -> DType:
    return DType.FP32 if image.is_8_bit else DType.FP16


def _take_pixels(function: Function, index: int, image: Image) -> None:
    tensor = function.inputs[index]
    shape = (1, image.channels, *tensor.tensor.shape[-2:])
    pixels = Variable(tensor.name, TensorType(_pixel_dtype(image), shape))
    chain, (scale, bias) = Chain(function, pixels), image.scale_and_bias()
    chain.cast(DType.FP32)
    chain.apply("mul", y=scale)
    if bias.any():
        chain.apply("add", y=bias)
    chain.to_rank(len(tensor.tensor.shape))
    if not tensor.tensor.dtype.is_float:
        chain.apply("round")
    chain.cast(tensor.tensor.dtype)
    tensor.name = chain.last.name
    chain.operations[-1].outputs = [tensor]
    function.inputs[index] = pixels
    function.block.operations[:0] = chain.operations


def _give_pixels(function: Function, index: int, tensor: Variable, image: Image) -> None:
    chain, (scale, bias) = Chain(function, tensor), image.scale_and_bias()
    chain.cast(DType.FP32)
    chain.to_rank(4)
    if bias.any():
        chain.apply("sub", y=bias)
    chain.apply("real_div", y=scale)
    if image.is_8_bit:
        chain.apply("clip", alpha=np.float32(0), beta=np.float32(255))
    chain.cast(_pixel_dtype(image))
    chain.end_as_output(index, tensor.name)
