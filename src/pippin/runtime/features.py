"""What users pass, as tensors that fit a function's features; and results as users get them."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.package.types import DType
from pippin.runtime.images import as_shown
from pippin.runtime.tensors import from_array, held_as, narrow, restated, within_limit

Shapes = Mapping[str, tuple[int, ...]]

_IMAGE_MODES = {"RGB": "RGB", "BGR": "RGB", "GRAYSCALE": "L", "GRAYSCALE_FLOAT16": "F"}


def closest(name: object, known: Iterable[str]) -> str:
    """A sentence to end a message with, if a known name resembles this one."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[matches[0]]!r}?" if matches else ""


def describe(features: Iterable[Feature]) -> str:
    return (
        "; ".join(f"{each.name!r}: {each.dtype} {_sizes(each)}" for each in features) or "nothing"
    )


def in_float32(feature: Feature) -> Feature:
    return replace(feature, dtype=DType.FP32) if feature.dtype.is_float else feature


def to_tensors(given: Mapping[str, Any], features: Sequence[Feature]) -> dict[str, Tensor]:
    if not isinstance(given, Mapping):
        raise PippinError(
            f"Inputs go in a dict by name, not a {type(given).__name__}."
            f" The package takes {describe(features)}."
        )
    by_name = {feature.name: feature for feature in features}
    for name in given:
        if name not in by_name:
            raise PippinError(
                f"There is no input {name!r}. The package takes {describe(features)}."
                + closest(name, by_name)
            )
    if missing := [x.name for x in features if x.name not in given and not x.may_be_omitted]:
        raise PippinError(
            f"Missing input {', '.join(map(repr, missing))}; given {list(given)}."
            f" The package takes {describe(features)}."
        )
    return {name: to_tensor(value, by_name[name]) for name, value in given.items()}


def to_tensor(value: Any, feature: Feature) -> Tensor:
    """A value in a feature's type. Floats are rounded; any other change of value is refused."""
    try:
        if isinstance(value, Image.Image):
            value = _pixels(value, feature)
        elif feature.kind == "scalar" and np.size(value) == 1:
            value = numbers(value).reshape(())
        return _fit(numbers(value), feature.dtype)
    except ValueError as error:
        raise restated(error, f"{feature.name!r} takes {feature.dtype} values: {error}.") from None


def numbers(value: Any) -> Tensor:
    """A tensor, array, list or number as a tensor, in its own type."""
    if isinstance(value, Tensor):
        if value.dtype not in (torch.uint16, torch.uint32, torch.uint64):
            return value.detach()
        value = value.cpu().numpy()
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return torch.from_numpy(array.copy())
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise ValueError(f"it was given a {type(value).__name__} of {array.dtype}")
    if array.dtype == np.uint64 and array.max(initial=0) >= 1 << 63:
        raise ValueError(f"{array.max()} is too large")
    return from_array(array)


def with_defaults(inputs: Mapping[str, Tensor], features: Sequence[Feature]) -> dict[str, Tensor]:
    """Adds the optional inputs that were left out."""
    return {
        each.name: inputs[each.name] if each.name in inputs else _default(each) for each in features
    }


def misfit(shapes: Shapes, features: Sequence[Feature]) -> str | None:
    """Why a function does not take these shapes, if it does not."""
    given = [feature for feature in features if feature.name in shapes]
    for feature in given:
        shape = shapes[feature.name]
        if not _allows(feature, shape):
            rank = len(feature.shape)
            ranks = f" (rank {len(shape)}, not {rank})" if len(shape) != rank else ""
            return (
                f"Input {feature.name!r} has shape {shape}{ranks},"
                f" and the package takes {_sizes(feature)}."
            )
    # Core ML pairs the lists of several enumerated inputs by position.
    lists = {each.name: each.enumerated for each in given if len(each.enumerated or ()) > 1}
    row = tuple(shapes[name] for name in lists)
    if len(lists) > 1 and row not in (rows := list(zip(*lists.values(), strict=False))):
        return (
            f"Inputs {list(lists)} have shapes {row}, a combination that the package does not"
            f" list. It takes {abridged(map(str, rows))}."
        )
    return None


def abridged(choices: Iterable[str], most: int = 8) -> str:
    distinct = list(dict.fromkeys(choices))
    more = f" or {len(distinct) - most} more" if len(distinct) > most else ""
    return " or ".join(distinct[:most]) + more


def to_array(tensor: Tensor) -> np.ndarray:
    """As coremltools returns it: fp16 comes back as float32."""
    return (tensor.float() if tensor.dtype is torch.float16 else tensor).cpu().numpy()


def to_output(value: Any, feature: Feature) -> Any:
    if not isinstance(value, Tensor):
        return value
    return to_image(value, feature) if feature.kind == "image" else to_array(value)


def to_image(tensor: Tensor, feature: Feature) -> Image.Image:
    channels = 3 if feature.color in ("RGB", "BGR") else 1
    if tensor.shape[:-2] != (1, channels):
        raise PippinError(f"Shape {tuple(tensor.shape)} is not that of image {feature.name!r}.")
    pixels = to_array(tensor)[0].transpose(1, 2, 0)
    if feature.color != "GRAYSCALE_FLOAT16":
        pixels = np.nan_to_num(pixels).round().clip(0, 255).astype(np.uint8)
    if channels == 1:
        return Image.fromarray(pixels[..., 0])
    return Image.fromarray(pixels[..., ::-1] if feature.color == "BGR" else pixels).convert("RGBA")


def image_mode(feature: Feature) -> str:
    """Pillow's name for the color space of an image feature."""
    if feature.color is None:
        raise ValueError(f"it is an array of shape {_sizes(feature)}, and was given an image")
    return _IMAGE_MODES[feature.color]


def _pixels(image: Image.Image, feature: Feature) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(as_shown(image, image_mode(feature))))
    return (pixels[..., ::-1] if feature.color == "BGR" else pixels).transpose(2, 0, 1)[None]


def _fit(values: Tensor, dtype: DType) -> Tensor:
    if values.dtype is held_as(dtype):
        return values
    if values.is_complex():
        raise ValueError("it was given complex numbers")
    fitted = narrow(values, dtype)
    lost = fitted.isinf() & values.isfinite() if dtype.is_float else fitted != values
    if lost.any():
        raise ValueError(f"{values[lost][0].item()} does not fit in {dtype}")
    return fitted


def _default(feature: Feature) -> Tensor:
    try:
        filled = np.full(within_limit(feature.shape), feature.default or 0, feature.dtype.numpy)
    except (ValueError, OverflowError) as error:
        raise PippinError(f"The default of input {feature.name!r}: {error}.") from None
    return from_array(filled)


def _allows(feature: Feature, shape: tuple[int, ...]) -> bool:
    if feature.enumerated:
        return shape in feature.enumerated
    if feature.ranges:
        return len(shape) == len(feature.ranges) and all(
            low <= size and (size <= high or high < 0)
            for size, (low, high) in zip(shape, feature.ranges, strict=True)
        )
    return shape == feature.shape


def _sizes(feature: Feature) -> str:
    if feature.enumerated:
        return abridged(map(str, feature.enumerated))
    if feature.ranges:
        axes = (
            str(low) if low == high else f"{low}..{high if high >= 0 else ''}"
            for low, high in feature.ranges
        )
        return f"({', '.join(axes)})"
    return str(feature.shape)
