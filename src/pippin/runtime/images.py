"""Reads any of Pillow's modes as the picture that a viewer would show."""

import numpy as np
from PIL import Image

_SIXTEEN_BIT_FORMATS = ("PNG", "PPM")


def as_shown(image: Image.Image, mode: str) -> Image.Image:
    """The picture in `mode`, opaque, with levels from 0 to 255. Pillow's `convert` would clip."""
    if image.mode.startswith("I;16") or (
        image.mode == "I" and image.format in _SIXTEEN_BIT_FORMATS
    ):
        levels = np.asarray(image).astype(np.float32) / 257
    elif image.mode in ("I", "F"):
        levels = np.asarray(image).astype(np.float32)
        if mode != "F":
            levels = _in_8_bits(levels, is_float=image.mode == "F")
    else:
        return (_opaque(image) if image.has_transparency_data else image.convert("RGB")).convert(
            mode
        )
    return Image.fromarray(levels if mode == "F" else levels.round().astype(np.uint8)).convert(mode)


def _in_8_bits(levels: np.ndarray, is_float: bool) -> np.ndarray:
    """Such an image does not say what white is, so only the two usual ranges are taken."""
    low, high = levels.min(), levels.max()
    if is_float and low >= 0 and high <= 1:
        return levels * 255
    if low >= 0 and high <= 255 and (levels == levels.round()).all():
        return levels
    raise ValueError(
        f"the image's levels go from {low:g} to {high:g}, and it does not say which is white. Save"
        " it in 8 or 16 bits, or as floats from 0 to 1"
    )


def _opaque(image: Image.Image) -> Image.Image:
    """On white, or on black if that would show nothing, as with white ink."""
    colors = image.convert("RGBA")
    white, black = (
        Image.alpha_composite(Image.new("RGBA", image.size, paper), colors).convert("RGB")
        for paper in ("white", "black")
    )
    return black if white.getcolors(1) and not black.getcolors(1) else white
