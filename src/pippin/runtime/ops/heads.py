"""The ops that end a classifier or a detector."""

import math

import torch
from torch import Tensor

from pippin.package.types import Target
from pippin.runtime.ops.registry import Results, Wide, op
from pippin.runtime.tensors import within_limit


@op()
def classify(probabilities: Wide, classes: list[int | str]) -> Results:
    if probabilities.numel() != len(classes):
        raise ValueError(
            f"{probabilities.numel()} probabilities do not suit {len(classes)} classes"
        )
    label = classes[int(probabilities.argmax())]
    named = dict(zip(classes, probabilities.flatten().tolist(), strict=True))
    return (label if isinstance(label, str) else torch.tensor(label, device="cpu")), named


def survivors(
    boxes: Tensor, scores: Tensor, overlap: float, lowest: float, most: int, per_class: bool
) -> list[int]:
    """The boxes of one image that are kept, best first. A box is (x, y, width, height)."""
    best, classes = scores.max(-1)
    low, high = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
    areas = boxes[:, 2:].prod(-1)
    order = best.argsort(descending=True, stable=True)
    waiting = order[best[order] >= lowest]
    if overlap >= 1:
        return waiting[:most].tolist()
    kept: list[int] = []
    while len(waiting) and len(kept) < most:
        top, rest = int(waiting[0]), waiting[1:]
        kept.append(top)
        sides = torch.minimum(high[top], high[rest]) - torch.maximum(low[top], low[rest])
        common = sides.clamp(min=0).prod(-1)
        covered = common / (areas[top] + areas[rest] - common) > overlap
        waiting = rest[~(covered & (classes[rest] == classes[top]) if per_class else covered)]
    return kept


@op()
def non_maximum_suppression(
    boxes: Wide,
    scores: Wide,
    iou_threshold: float,
    score_threshold: float,
    max_boxes: int,
    per_class_suppression: bool = False,
) -> Results:
    within_limit([len(boxes), max_boxes, max(4, scores.shape[-1])])
    indices = torch.full((len(boxes), max_boxes), -1, device=boxes.device)
    rules = (iou_threshold, score_threshold, max_boxes, per_class_suppression)
    for row, image_boxes, image_scores in zip(indices, boxes, scores, strict=True):
        # Apple's reference keeps the best box even when none reaches the threshold.
        best = image_scores.amax(-1).argsort(descending=True, stable=True)[:1]
        kept = survivors(image_boxes, image_scores, *rules) or best.tolist()
        row[: len(kept)] = row.new_tensor(kept)
    places, used = indices.clamp(min=0)[..., None], indices >= 0
    chosen = [each.take_along_dim(places, 1).where(used[..., None], 0) for each in (boxes, scores)]
    return *chosen, indices, used.sum(-1)


@op("non_maximum_suppression", since=Target.IOS17)
def suppression_with_boxes_last(
    boxes: Wide,
    scores: Wide,
    iou_threshold: float,
    max_boxes: int,
    per_class_suppression: bool = False,
) -> Results:
    boxes, scores, indices, _ = non_maximum_suppression(
        boxes.mT, scores.mT, iou_threshold, -math.inf, max_boxes, per_class_suppression
    )
    return boxes.mT, scores.mT, indices
