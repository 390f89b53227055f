"""The two functions of torchvision that loop over what a detector has found, without the loops."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from pippin.isolation import patched_in_this_thread

# With more coordinates than this, torchvision suppresses each class by itself.
_MOST_SHIFTED = 4000


@contextmanager
def without_loops_over_detections() -> Iterator[None]:
    stand_ins: list[tuple[str, str, Callable[..., Tensor]]] = [
        ("torchvision.ops", "batched_nms", _batched_nms),
        ("torchvision.ops.boxes", "batched_nms", _batched_nms),
        # For code that has imported `batched_nms` under a name of its own.
        ("torchvision.ops.boxes", "_batched_nms_vanilla", _batched_nms),
        ("torchvision.ops.boxes", "_batched_nms_coordinate_trick", _batched_nms),
        ("torchvision.models.detection.transform", "paste_masks_in_image", _paste_masks),
    ]
    with ExitStack() as stack:
        for module, name, stand_in in stand_ins:
            if owner := sys.modules.get(module):
                stack.enter_context(patched_in_this_thread(owner, name, stand_in))
        yield


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Moves each class to a region of its own, as torchvision does for few boxes."""
    is_many = torch.ones_like(boxes).sum() > _MOST_SHIFTED
    # Only for many does torchvision keep boxes with negative corners apart as well.
    span = boxes.max() + 1 - boxes.min().clamp(max=0) * is_many
    return torch.ops.torchvision.nms(boxes + (idxs * span)[:, None], scores, iou_threshold)


def _paste_masks(
    masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int = 1
) -> Tensor:
    """Resizes each mask into its box. That is separable, so it takes two matrix products."""
    side = masks.shape[-1]
    centres = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    halves = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * ((side + 2 * padding) / side)
    first, last = (centres - halves).trunc(), (centres + halves).trunc()
    across, down = (
        _shares(first[:, axis], last[:, axis], img_shape[1 - axis], side, padding)
        for axis in (0, 1)
    )
    return (down @ masks[:, 0] @ across.mT)[:, None]


def _shares(first: Tensor, last: Tensor, size: int, side: int, padding: int) -> Tensor:
    """(boxes, size, side): how much of each row of a mask goes into each row of the image."""
    first, last, rows = first[:, None], last[:, None], torch.arange(size)
    whole = side + 2 * padding
    places = (rows - first + 0.5) * (whole / (last - first + 1).clamp(min=1)) - 0.5
    distances = (places.clamp(0, whole - 1)[..., None] - (torch.arange(side) + padding)).abs()
    is_inside = torch.minimum(rows - first, last - rows).clamp(-1, 0) + 1
    return (1 - distances).relu() * is_inside[..., None]
