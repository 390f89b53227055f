"""Draws a prediction: boxes, masks and classes on the picture, or depth by itself."""

import colorsys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.package.metadata import PREVIEW_TYPE, PREVIEW_TYPES
from pippin.package.pipelines import final_suppression
from pippin.runtime.features import to_image
from pippin.runtime.images import as_shown
from pippin.runtime.model import LoadedModel
from pippin.runtime.suppression import Detection, detections

_GOLDEN_RATIO = 0.618034
_OPACITY = 150
_BLANK_SIZE = (640, 640)


def draw(
    model: LoadedModel, outputs: Mapping[str, Any], picture: Image.Image | None
) -> Image.Image:
    """From a detector's objects, or else the first output that has a value at each pixel."""
    picture = picture and as_shown(picture, "RGB")
    if stage := final_suppression(model.package):
        return _with_boxes(picture or Image.new("RGB", _BLANK_SIZE), detections(stage, outputs))
    preview = model.user_defined_metadata.get(PREVIEW_TYPE)
    for feature in sorted(model.interface.outputs, key=lambda each: each.kind != "image"):
        if (planes := _planes(outputs[feature.name])) is not None:
            return _map(feature, planes, preview, picture, model.source_dtype(feature.name))
    raise PippinError(
        "There is nothing to draw: this is not a detector's pipeline, and no output is an image, a"
        " mask or depth. Save the outputs in a .npz."
    )


def _planes(value: Any) -> Tensor | None:
    """As (channels, height, width), if it can be."""
    if not isinstance(value, Tensor) or not 2 <= value.ndim <= 4 or min(value.shape[-2:]) < 2:
        return None
    planes = value[(None,) * (4 - value.ndim)].cpu()
    return planes[0] if len(planes) == 1 and planes.numel() else None


def _map(
    feature: Feature, planes: Tensor, preview: str | None, picture: Image.Image | None, dtype: str
) -> Image.Image:
    if feature.color in ("RGB", "BGR"):
        return to_image(planes[None], feature).convert("RGB")
    segments = preview == PREVIEW_TYPES["segmentation"]
    if not planes.is_floating_point() or dtype == "bool" or "int" in dtype:
        return _with_classes(picture, planes[0].float().nan_to_num(0).round().long())
    if len(planes) == 1 and segments:
        is_share = planes.min() >= 0
        return _with_classes(picture, (planes[0] > (_middle(feature) if is_share else 0)).long())
    if segments or len(planes) not in (1, 3):
        scores = planes.float()[None]
        if picture and len(planes) * picture.width * picture.height < 1 << 28:
            scores = torch.nn.functional.interpolate(scores, picture.size[::-1], mode="bilinear")
        return _with_classes(picture, scores[0].argmax(0))
    levels = planes.float()
    if feature.color != "GRAYSCALE":
        finite = levels[levels.isfinite()]
        low, high = finite.aminmax() if finite.numel() else (0, 1)
        levels = (levels - low) / (high - low) * 255
    pixels = levels.nan_to_num(0).round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(-1)
    drawn = Image.fromarray(pixels.numpy())
    return drawn.resize(picture.size) if picture and len(planes) == 1 else drawn


def _middle(feature: Feature) -> float:
    return 127.5 if feature.kind == "image" else 0.5


def _color(number: int) -> tuple[int, ...]:
    """Neighbouring numbers get colors that are far apart."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.8, 0.9))


def _with_classes(picture: Image.Image | None, classes: Tensor) -> Image.Image:
    """Class 0 is taken for the background, and left clear."""
    numbers, places = classes.unique(return_inverse=True)
    opacity = _OPACITY if picture else 255
    colors = [(*_color(n), opacity if n else 0) for n in numbers.tolist()]
    layer = Image.fromarray(torch.tensor(colors, dtype=torch.uint8)[places].numpy())
    base = (picture or Image.new("RGB", layer.size)).convert("RGBA")
    layer = layer.resize(base.size, Image.Resampling.NEAREST)
    return Image.alpha_composite(base, layer).convert("RGB")


def _with_boxes(picture: Image.Image, objects: Sequence[Detection]) -> Image.Image:
    canvas, size = ImageDraw.Draw(picture), max(10, min(picture.size) // 40)
    font = ImageFont.load_default(size)
    for label, confidence, box in reversed(objects):
        corners = torch.tensor(box).nan_to_num(0).clamp(0, 1).view(2, 2).sort(0).values
        left, top, right, bottom = (corners * (torch.tensor(picture.size) - 1)).flatten().tolist()
        color, text = _color(zlib.crc32(str(label).encode())), f"{label} {confidence:.2f}"
        canvas.rectangle((left, top, right, bottom), outline=color, width=max(1, size // 5))
        place = left, max(0, top - size * 1.2)
        canvas.rectangle(canvas.textbbox(place, text, font), fill=color)
        canvas.text(place, text, "black", font)
    return picture
