"""Resizing and sampling of images."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.package.types import Target
from pippin.runtime.ops.indexing import in_range
from pippin.runtime.ops.registry import Wide, choose, op
from pippin.runtime.tensors import within_limit


def _grid(first: Tensor, last: Tensor, count: int, mode: str) -> Tensor:
    """Where `count` samples fall between the pixels `first` and `last`, along a new last axis."""
    steps = torch.arange(count, dtype=torch.float64, device=first.device)
    first, span = first[..., None], (last - first)[..., None]
    corners = steps * span / max(count - 1, 1)
    offsets = {
        "STRICT_ALIGN_CORNERS": corners,
        "ALIGN_CORNERS": corners if count > 1 else span / 2,
        "DEFAULT": steps * (span + 1) / count,
        "OFFSET_CORNERS": (steps + 0.5) * span.clamp(min=1) / count,
        "UNALIGN_CORNERS": (steps + 0.5) * (span + 1) / count - 0.5,
    }
    return first + choose("sampling_mode", mode, offsets)


def _resize(x: Tensor, sizes: list[int], mode: str, rounding: float | None = None) -> Tensor:
    """Resizes the last axes: linearly, or to the pixel at floor(place + `rounding`)."""
    within_limit([*x.shape[: x.ndim - len(sizes)], *sizes])
    for axis, size in enumerate(sizes, -len(sizes)):
        if size < 1 or x.shape[axis] < 1:
            raise ValueError(f"cannot resize {tuple(x.shape)} to {tuple(sizes)}")
        last = x.shape[axis] - 1
        ends = torch.tensor([0, last], dtype=torch.float64, device=x.device)
        places = _grid(ends[0], ends[1], size, mode).clamp(0, last)
        below = (places + (rounding or 0)).long()
        taken = x.index_select(axis, below)
        if rounding is None:
            share = (places - below).float().reshape(-1, *[1] * (-1 - axis))
            taken = torch.lerp(
                taken.float(), x.index_select(axis, places.ceil().long()).float(), share
            )
        x = taken
    return x


def _scaled(x: Tensor, *factors: float) -> list[int]:
    """In float32, as Apple's type inference has it."""
    pairs = zip(x.shape[-2:], factors, strict=True)
    return [math.floor(np.float32(factor) * size) for size, factor in pairs]


@op()
def upsample_nearest_neighbor(
    x: Tensor, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Tensor:
    return _resize(x, _scaled(x, scale_factor_height, scale_factor_width), "DEFAULT", rounding=0)


@op()
def upsample_bilinear(
    x: Wide,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise ValueError("align_corners and half_pixel_centers exclude each other")
    unaligned = "DEFAULT" if half_pixel_centers is False else "UNALIGN_CORNERS"
    sizes = _scaled(x, scale_factor_height, scale_factor_width)
    return _resize(x, sizes, "STRICT_ALIGN_CORNERS" if align_corners else unaligned)


@op()
def resize_nearest_neighbor(x: Tensor, target_size_height: int, target_size_width: int) -> Tensor:
    return resize(x, [target_size_height, target_size_width], 2, "NEAREST_NEIGHBOR")


@op()
def resize_bilinear(
    x: Wide, target_size_height: int = 1, target_size_width: int = 1, sampling_mode: str = "DEFAULT"
) -> Tensor:
    return _resize(x, [target_size_height, target_size_width], sampling_mode)


@op(since=Target.IOS17)
def resize(
    x: Tensor,
    shape: list[int],
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    sizes = [shape[axis] or x.shape[axis] for axis in range(-resized_dims, 0)]
    if choose(
        "interpolation_mode", interpolation_mode, {"LINEAR": True, "NEAREST_NEIGHBOR": False}
    ):
        return _resize(x, sizes, sampling_mode)
    # Apple's converter uses the default for TensorFlow's `half_pixel_centers`.
    mode = "UNALIGN_CORNERS" if sampling_mode == "DEFAULT" else sampling_mode
    return _resize(x, sizes, mode, rounding=0.5)


def _mirrored(places: Tensor, low: float, high: float) -> Tensor:
    span = high - low
    return high - ((places - low) % (2 * span) - span).abs() if span else torch.zeros_like(places)


def _sample(x: Tensor, rows: Tensor, columns: Tensor, nearest: bool, outside: float) -> Tensor:
    """The values of (B, C, H, W) at pixel coordinates of shape (B, h, w)."""
    height, width = x.shape[-2:]
    within_limit([x.shape[1], *rows.shape])
    framed = F.pad(x.float(), [1, 1, 1, 1], value=outside).flatten(2)

    def pixels(row: Tensor, column: Tensor) -> Tensor:
        row, column = row.nan_to_num(-1).clamp(-1, height), column.nan_to_num(-1).clamp(-1, width)
        places = (row.long() + 1) * (width + 2) + column.long() + 1
        return framed.take_along_dim(places.flatten(1)[:, None], 2).unflatten(2, rows.shape[1:])

    if nearest:
        return pixels(rows.round(), columns.round())
    top, left = rows.floor(), columns.floor()
    down, across = (rows - top)[:, None].float(), (columns - left)[:, None].float()
    upper, lower = (pixels(row, left).lerp(pixels(row, left + 1), across) for row in (top, top + 1))
    return upper.lerp(lower, down)


@op()
def resample(
    x: Wide,
    coordinates: Wide,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    def in_pixels(places: Tensor, size: int) -> Tensor:
        lowest = {
            "unnormalized": None,
            "normalized_zero_to_one": 0,
            "normalized_minus_one_to_one": -1,
        }
        if (low := choose("coordinates_mode", coordinates_mode, lowest)) is not None:
            share = (places - low) / (1 - low)
            places = share * (size - 1) if align_corners else share * size - 0.5
        margins = {"constant": None, "border": None, "reflection": 0, "symmetric": 0.5}
        if (margin := choose("padding_mode", padding_mode, margins)) is not None:
            places = _mirrored(places, -margin, size - 1 + margin)
        return places if padding_mode == "constant" else places.clamp(0, size - 1)

    columns, rows = coordinates.float().unbind(-1)
    nearest = choose("sampling_mode", sampling_mode, {"bilinear": False, "nearest": True})
    outside = padding_value if padding_mode == "constant" else 0
    return _sample(x, in_pixels(rows, x.shape[2]), in_pixels(columns, x.shape[3]), nearest, outside)


@op()
def affine(
    x: Wide,
    transform_matrix: Wide,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    if coordinates_mode != "normalized_minus_one_to_one" or not align_corners:
        raise ValueError("Core ML takes only coordinates from -1 to 1, with align_corners")
    within_limit([len(x), output_height, output_width])
    rows, columns = (
        torch.linspace(-1, 1, size, device=x.device) for size in (output_height, output_width)
    )
    of_column, of_row, shift = transform_matrix.reshape(-1, 1, 1, 2, 3).unbind(-1)
    places = of_column * columns[:, None] + of_row * rows[:, None, None] + shift
    return resample(
        x, places, sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners
    )


@op(since=Target.IOS17)
def crop_resize(
    x: Wide,
    boxes: Wide,
    box_indices: Tensor | None = None,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "CORNERS_HEIGHT_FIRST",
    sampling_mode: str = "DEFAULT",
    pad_value: float = 0.0,
) -> Tensor:
    modes = {
        f"{kind}_{first}_FIRST": (kind == "CENTER_SIZE", first == "WIDTH")
        for kind in ("CORNERS", "CENTER_SIZE")
        for first in ("HEIGHT", "WIDTH")
    }
    centered, width_first = choose("box_coordinate_mode", box_coordinate_mode, modes)
    pairs = boxes.double().reshape(-1, 2, 2) * spatial_scale
    first, last = (pairs.flip(-1) if width_first else pairs).unbind(1)
    if centered:
        first, last = first - last / 2, first + last / 2
    edge = first.new_tensor(x.shape[2:]) - 1
    if normalized_coordinates:
        first, last = first * edge, last * edge
    if sampling_mode == "UNALIGN_CORNERS":
        # In this mode, Apple's tests expect the whole image for a box that leaves it.
        leaves = ((torch.minimum(first, last) < 0) | (torch.maximum(first, last) > edge)).any(
            1, True
        )
        first, last = first.where(~leaves, 0), last.where(~leaves, edge)
    within_limit([len(boxes), x.shape[1], target_height, target_width])
    rows = _grid(first[:, 0], last[:, 0], target_height, sampling_mode)[:, :, None]
    columns = _grid(first[:, 1], last[:, 1], target_width, sampling_mode)[:, None]
    # Only a box that leaves the image is padded: samples that overshoot a box inside it are not.
    low = torch.minimum(first, last).clamp(max=0)[:, :, None, None]
    high = torch.maximum(first, last).maximum(edge)[:, :, None, None]
    rows, columns = torch.broadcast_tensors(
        rows.clamp(low[:, 0], high[:, 0]), columns.clamp(low[:, 1], high[:, 1])
    )
    outside = (rows < 0) | (rows > edge[0]) | (columns < 0) | (columns > edge[1])
    images = torch.arange(len(boxes), device=x.device) if box_indices is None else box_indices
    images = in_range(images, len(x))
    crops = x.new_empty((len(boxes), x.shape[1], target_height, target_width), dtype=torch.float32)
    for index, image in enumerate(x):
        mine = images == index
        down, across = (each[mine].flatten(0, 1)[None] for each in (rows, columns))
        sampled = _sample(image[None], down, across, nearest=False, outside=0)
        crops[mine] = sampled[0].unflatten(1, (int(mine.sum()), target_height)).transpose(0, 1)
    return crops.masked_fill_(outside[:, None], pad_value)


@op("crop_resize")
def crop_resize_regions(
    x: Wide,
    roi: Wide,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "CORNERS_HEIGHT_FIRST",
    sampling_mode: str = "DEFAULT",
    pad_value: float = 0.0,
) -> Tensor:
    """A region that does not start with the index of an image is cut from every image."""
    regions = roi.flatten(1)
    if regions.shape[1] == 5:
        boxes, images = regions[:, 1:], regions[:, 0]
    else:
        boxes = regions.repeat_interleave(len(x), 0)
        images = torch.arange(len(x), device=x.device).repeat(len(regions))
    how = (normalized_coordinates, spatial_scale, box_coordinate_mode, sampling_mode, pad_value)
    return crop_resize(x, boxes, images, target_height, target_width, *how).unflatten(
        0, (len(regions), -1)
    )
