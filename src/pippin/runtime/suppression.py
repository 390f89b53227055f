"""Runs the suppression stage of a detector's pipeline, and reads its results."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Interface
from pippin.package.suppression import Suppression
from pippin.runtime.ops.heads import survivors
from pippin.runtime.tensors import within_limit


class Detection(NamedTuple):
    label: str | int
    confidence: float
    box: tuple[float, ...]
    """Left, top, right and bottom, as fractions of the image's width and height."""


def suppress(
    stage: Suppression, interface: Interface, values: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    if missing := {stage.scores, stage.boxes} - values.keys():
        raise PippinError(f"The suppression stage takes {min(missing)!r}, which it is not given.")
    scores, boxes = values[stage.scores], values[stage.boxes]
    if scores.ndim != 2 or boxes.shape != (len(scores), 4) or not scores.shape[1]:
        raise PippinError(
            "The suppression stage takes scores of shape (N, classes) and boxes of shape (N, 4),"
            f" and was given {tuple(scores.shape)} and {tuple(boxes.shape)}."
        )
    overlap = float(values.get(stage.iou_input, stage.iou_threshold))
    lowest = float(values.get(stage.confidence_input, stage.confidence_threshold))
    if not (0 <= overlap <= 1 and lowest >= 0):
        raise PippinError(
            f"The IoU threshold is {overlap:g} and must be from 0 to 1. The confidence threshold is"
            f" {lowest:g} and must be 0 or more."
        )
    fewest, most = _rows(interface)
    kept = survivors(
        boxes, scores, overlap, lowest, len(boxes) if most < 0 else most, stage.per_class
    )
    within_limit([fewest, scores.shape[1]])
    padding = (0, 0, 0, max(0, fewest - len(kept)))
    return {
        stage.kept_scores: torch.nn.functional.pad(scores[kept], padding),
        stage.kept_boxes: torch.nn.functional.pad(boxes[kept], padding),
    }


def _rows(interface: Interface) -> tuple[int, int]:
    """The fewest and the most boxes that the stage gives. Either output may say."""
    for feature in interface.outputs:
        if feature.ranges or feature.shape:
            return feature.ranges[0] if feature.ranges else (feature.shape[0], feature.shape[0])
    return 0, -1


def detections(stage: Suppression, outputs: Mapping[str, Any]) -> list[Detection]:
    """Each object under its likeliest label. Rows that only fill a fixed shape are left out."""
    scores, classes = outputs[stage.kept_scores].max(-1)
    centres, sizes = outputs[stage.kept_boxes].split(2, -1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
    return [
        Detection(stage.labels[index] if index < len(stage.labels) else index, score, tuple(box))
        for index, score, box in zip(
            classes.tolist(), scores.tolist(), corners.tolist(), strict=True
        )
        if score > 0
    ]
