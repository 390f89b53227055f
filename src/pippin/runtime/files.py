"""A prediction's inputs from files, and its outputs to a file or in a few words."""

import heapq
import logging
import math
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.package.types import DType
from pippin.runtime.features import describe, image_mode, misfit, to_array
from pippin.runtime.images import as_shown

_log = logging.getLogger(__name__)
_MOST_SHOWN = 8
_UNREADABLE = (
    OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, Image.DecompressionBombError
)  # fmt: skip


def read_inputs(arguments: Sequence[str], features: Sequence[Feature]) -> dict[str, Any]:
    """From arguments of the form FILE or NAME=FILE. Images are cropped and scaled to fit."""
    return fit_images(read_files(arguments, features), features)


def read_files(arguments: Sequence[str], features: Sequence[Feature]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    unnamed = []
    for argument in arguments:
        name, _, file = argument.partition("=")
        if not file or Path(argument).expanduser().exists():
            name, file = "", argument
        found = _read(Path(file).expanduser())
        if isinstance(found, dict):
            if name and name not in found:
                raise PippinError(f"{file} has no array {name!r}. It has {list(found)}.")
            named = {name: found[name]} if name else found
        elif name:
            named = {name: found}
        else:
            unnamed.append(found)
            continue
        if twice := named.keys() & inputs.keys():
            raise PippinError(f"Input {min(twice)!r} is given twice.")
        inputs |= named
    free = [feature.name for feature in features if feature.name not in inputs]
    if len(unnamed) > len(free):
        raise PippinError(
            f"There are more files than inputs. The package takes {describe(features)}."
        )
    inputs |= zip(free, unnamed, strict=False)
    return inputs


def fit_images(
    inputs: Mapping[str, Any], features: Sequence[Feature], crops: bool = True
) -> dict[str, Any]:
    """Gives each image a size that its feature takes. Unless it `crops`, all of it is scaled."""
    fitted = dict(inputs)
    for feature in features:
        if feature.color and isinstance(image := inputs.get(feature.name), Image.Image):
            fitted[feature.name] = _fitted(image, feature, crops)
    return fitted


def _fitted(image: Image.Image, feature: Feature, crops: bool) -> Image.Image:
    try:
        image = as_shown(image, image_mode(feature))
    except ValueError as error:
        raise PippinError(f"For {feature.name!r}, {error}.") from None
    shape = (*feature.shape[:-2], image.height, image.width)
    if misfit({feature.name: shape}, [feature]) is None:
        return image

    def unlikeness(size: Sequence[int]) -> list[float]:
        down, across = math.log(size[-2] / image.height), math.log(size[-1] / image.width)
        return [round(abs(down - across), 2), abs(down + across)]

    height, width = min(feature.enumerated or [feature.shape], key=unlikeness)[-2:]
    if not crops:
        return image.resize((width, height), Image.Resampling.BILINEAR)
    _log.warning(
        f"The image for {feature.name!r} is {image.width} x {image.height}."
        f" Using its centre, scaled to {width} x {height}."
    )
    return ImageOps.fit(image, (width, height))


def read_image(path: Path) -> Image.Image:
    try:
        return _upright(path)
    except _UNREADABLE as error:
        raise _cannot_read(path, error, "Give an image, such as a JPEG or a PNG.") from None


def _upright(path: Path) -> Image.Image:
    with Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return image


def _cannot_read(path: Path, error: Exception, cure: str) -> PippinError:
    reason = getattr(error, "strerror", None) or str(error).partition(". ")[0]
    return PippinError(f"Cannot read {path}: {reason}. {cure}")


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() not in (".npy", ".npz"):
            return _upright(path)
        loaded = np.load(path, mmap_mode="c", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except _UNREADABLE as error:
        raise _cannot_read(
            path, error, "Give a .npy or .npz file of numbers, or an image."
        ) from None


def destination(path: Path, replace: bool) -> Path:
    path = path.expanduser()
    if path.suffix != ".npz" and not is_picture(path):
        raise PippinError(f"The name of the output, {path}, must end in .npz, .png or .jpg.")
    if path.exists() and not replace:
        raise PippinError(f"{path} exists. Choose another name, or pass --force.")
    return path


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in (".png", ".jpg", ".jpeg")


@contextmanager
def _whole_or_not_at_all(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (draft := Path(folder) / path.name)
        draft.replace(path)


def save_picture(picture: Image.Image, path: Path) -> None:
    with _whole_or_not_at_all(path) as draft:
        picture.save(draft)


def save_outputs(values: Mapping[str, Any], path: Path) -> None:
    """Writes a .npz. A classifier's dictionary becomes two arrays."""
    arrays: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            arrays |= {name: list(value.values()), f"{name}.labels": list(value)}
        else:
            arrays[name] = to_array(value) if isinstance(value, Tensor) else value
    # `np.savez` would take an output named "file" for its own parameter.
    with _whole_or_not_at_all(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def summarize(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        likeliest = heapq.nlargest(_MOST_SHOWN, value, key=value.__getitem__)
        return {"likeliest": {label: _short(value[label]) for label in likeliest}}
    if not isinstance(value, Tensor):
        return {"value": value}
    array = value.cpu().numpy()
    summary = {"dtype": str(DType.of(array.dtype)), "shape": list(array.shape)}
    if array.size <= _MOST_SHOWN:
        return summary | {"values": [_short(number) for number in array.ravel().tolist()]}
    figures = {"min": value.min(), "max": value.max(), "mean": value.float().mean()}
    return summary | {key: _short(figure.item()) for key, figure in figures.items()}


def _short(number: float) -> float:
    return float(f"{number:.6g}") if isinstance(number, float) else number
