"""torchvision's ops for detectors. They are registered by name, as it may not be installed."""

import torch
from torch import Tensor
from torch.nn import functional

from pippin.lowering import indices, shapes
from pippin.lowering.builder import Builder
from pippin.lowering.registry import decomposes, lowers
from pippin.lowering.unsupported import Unsupported
from pippin.lowering.value import Value
from pippin.package.types import DType

_MOST_BOXES = 1 << 18


@lowers("torchvision.nms")
def nms(b: Builder, corners: Value, scores: Value, threshold: float) -> Value:
    count = corners.shape[0]
    most = b.sizes.bounds(count)[1]
    if most > _MOST_BOXES:
        raise Unsupported(
            f"it may be given more than {_MOST_BOXES} boxes", "Keep only the best, with topk."
        )
    with b.exact():
        # A box with no area suppresses nothing, and Core ML's op is then never given no boxes.
        corners = shapes.concat([corners, b.full((1, 4), 0, DType.FP32)], 0)
        scores = shapes.concat([scores, b.full((1,), 0, DType.FP32)], 0)
        low, high = (shapes.narrow(corners, 1, start, start + 2) for start in (0, 2))
        boxes = shapes.concat([low + (high - low) / 2, high - low], 1)
        *_, found = b.emit_several(
            "non_maximum_suppression",
            boxes=shapes.unsqueeze(shapes.transpose(boxes, 0, 1), 0),
            scores=shapes.with_rank(scores, 3),
            iou_threshold=threshold,
            max_boxes=int(most) + 1,
        )
    found = shapes.flatten(found)
    return indices.take(found, 0, indices.true_positions((found >= 0) & (found < count)))


@decomposes("torchvision.roi_align")
def roi_align(
    x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, samples: int, aligned: bool
) -> Tensor:
    """Averaging bilinear samples is separable, so each box takes two matrix products."""
    batch, channels, height, width = x.shape
    left, top, right, bottom = (rois[:, 1:] * scale - 0.5 * aligned).unbind(1)
    down = _bin_weights(top, bottom, rows, samples, height, aligned)
    across = _bin_weights(left, right, columns, samples, width, aligned)
    in_image = rois[:, :1] == torch.arange(batch)
    down = (down[:, :, None] * in_image[:, None, :, None]).reshape(-1, batch * height)
    bands = down @ x.transpose(1, 2).reshape(batch * height, channels * width)
    pooled = bands.view(-1, rows * channels, width) @ across.transpose(1, 2)
    return pooled.view(-1, rows, channels, columns).transpose(1, 2)


def _bin_weights(
    start: Tensor, end: Tensor, bins: int, samples: int, size: int, aligned: bool
) -> Tensor:
    """(boxes, bins, size): the share that each row or column has in the average of each bin."""
    extent = ((end - start) if aligned else (end - start).clamp(min=1))[:, None, None] / bins
    edges = start[:, None, None] + extent * torch.arange(bins)[:, None]
    if samples > 0:
        count, turns = torch.full_like(extent, samples), torch.arange(samples)
        step = extent / samples
    else:
        count = extent.ceil()
        step = extent / count.clamp(min=1)
        # Several samples are over half a pixel apart, so only this many can fall on the image.
        skipped = ((-1 - edges) / step.clamp(min=0.5) - 1).floor().clamp(min=0)
        turns = skipped + torch.arange(2 * size + 6)
    places = edges + (turns + 0.5) * step
    counts = (turns < count) & (places >= -1) & (places <= size)
    distances = (places.clamp(0, size - 1)[..., None] - torch.arange(size)).abs()
    return ((1 - distances).relu() * counts[..., None]).sum(2) / count.clamp(min=1)


@decomposes("torchvision.deform_conv2d")
def deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    """Samples the input at each tap of the kernel, and then convolves the samples pointwise."""
    strides, paddings, dilations = settings[:2], settings[2:4], settings[4:6]
    groups, offset_groups, uses_mask = settings[6:]
    (batch, _, rows, columns), kernel = offset.shape, weight.shape[2:]
    taps = kernel[0] * kernel[1]
    shifts = offset.reshape(batch * offset_groups, taps, 2, rows, columns)
    tap_places = torch.meshgrid(*map(torch.arange, kernel), indexing="ij")
    result_places = torch.arange(rows)[:, None], torch.arange(columns)
    grid = []
    for axis in (1, 0):
        tap = tap_places[axis].reshape(-1, 1, 1) * dilations[axis] - paddings[axis]
        places = shifts[:, :, axis] + (tap + result_places[axis] * strides[axis])
        grid.append(((2 * places + 1) / x.shape[2 + axis] - 1).flatten(1, 2))
    images = x.reshape(batch * offset_groups, -1, *x.shape[2:])
    sampled = functional.grid_sample(images, torch.stack(grid, -1), align_corners=False)
    if uses_mask:
        sampled = sampled * mask.reshape(batch * offset_groups, 1, taps * rows, columns)
    patches = sampled.reshape(batch, -1, rows, columns)
    return functional.conv2d(patches, weight.flatten(1)[..., None, None], bias, groups=groups)
