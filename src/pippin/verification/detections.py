"""Judges a detector's pipeline as an app will: by its objects, in whatever order they come."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pippin.package.pipelines import final_suppression
from pippin.package.program import Model
from pippin.package.suppression import Suppression
from pippin.verification.agreement import Difference

Outputs = Mapping[str, Tensor]

# This many of the best candidates are compared, and as many from among the rest.
_SAMPLED = 100
# A score too low to be seen still shows how one that is seen would drift.
_LOG_SCALE = 10
# The Neural Engine flushes what is much smaller.
_LEAST_SCORE = 1e-4
# A box's error is relative to its longer side, plus this share of the image.
_LEAST_SIDE = 0.25
# A ranking inside the model may swap its worst candidates for others.
_TYPICAL = 0.8
_PEAK_WEIGHT = 2


class _Objects(NamedTuple):
    scores: Tensor
    classes: Tensor
    boxes: Tensor

    def sampled(self, least: float = 0) -> "_Objects":
        order = self.scores.argsort(descending=True)
        order = order[self.scores[order] > least]
        rest = order[_SAMPLED:]
        chosen = torch.cat([order[:_SAMPLED], rest[:: len(rest) // _SAMPLED + 1]])
        return _Objects(*(each[chosen] for each in self))


class _Reference:
    """Every score of every box, as PyTorch gives them."""

    def __init__(self, stage: Suppression, outputs: Outputs) -> None:
        scores, boxes = outputs[stage.kept_scores].float(), outputs[stage.kept_boxes].float()
        self.scores = scores.nan_to_num(0)
        per_row = 1 if len(boxes) == len(scores) else scores.shape[1]
        self._boxes = boxes.view(len(scores), per_row, 4).expand(*scores.shape, 4)

    def best(self) -> _Objects:
        scores, classes = self.scores.max(1)
        return _Objects(scores, classes, self._boxes[torch.arange(len(scores)), classes])

    def distances(self, found: _Objects) -> Tensor:
        """From each object to the nearest box, scored for the object's class."""
        nearest = [
            _distance(score, box, self.scores[:, label], self._boxes[:, label])
            if label < self.scores.shape[1]
            else math.inf
            for score, label, box in zip(*found, strict=True)
        ]
        return torch.tensor(nearest)


def unsuppressed(package: Model) -> dict[str, float]:
    """The inputs with which a detector's pipeline gives every candidate. Other models have none."""
    stage = final_suppression(package)
    chosen = {stage.iou_input: 1.0, stage.confidence_input: 0.0} if stage else {}
    return {name: value for name, value in chosen.items() if name}


def detection_difference(
    stage: Suppression,
    actual: Outputs,
    expected: Outputs,
    limit: float,
    perturbed: Iterable[Outputs],
) -> Difference:
    """Each candidate must be one of PyTorch's, and each of PyTorch's best must be a candidate.

    Past `limit`, what PyTorch itself gains or loses when its rankings are nudged is left out.
    """
    rows = actual[stage.kept_scores].float()
    given = _Objects(rows.sum(1), rows.argmax(1), actual[stage.kept_boxes].float())
    reference = _Reference(stage, expected)
    found = given.sampled()
    cutoff = given.scores.min() if len(rows) else torch.tensor(0.0)
    wanted = reference.best().sampled(float(cutoff))
    extra, missing = reference.distances(found), _distances(wanted, given)
    # One that ties with the last candidate may have lost its place.
    missing = missing.minimum(_score_gaps(wanted.scores, cutoff))
    difference = _difference(stage, found, extra, wanted, missing)
    if difference.drift <= limit:
        return difference
    for other in (_Reference(stage, each) for each in perturbed):
        extra = extra.minimum(other.distances(found))
        missing = missing.where(missing > 2 * _distances(wanted, other.best()), 0)
    return _difference(stage, found, extra, wanted, missing)


def _difference(
    stage: Suppression, found: _Objects, extra: Tensor, wanted: _Objects, missing: Tensor
) -> Difference:
    errors = torch.cat([extra, missing])
    if not len(errors):
        return Difference(stage.kept_scores, 0, 0)
    scores, classes, boxes = (torch.cat(pair) for pair in zip(found, wanted, strict=True))
    error = max(
        float(x.quantile(_TYPICAL, interpolation="higher")) for x in (extra, missing) if len(x)
    )
    seen = errors.where((scores >= stage.confidence_threshold / 2) | errors.isinf(), 0)
    at = int((seen if seen.max() > error else errors).argmax())
    label = stage.labels[classes[at]] if classes[at] < len(stage.labels) else int(classes[at])
    box = ", ".join(f"{each:.3f}" for each in boxes[at])
    detail = (
        f"{'has' if at < len(extra) else 'lacks'} {label!r} at ({box}) with confidence"
        f" {scores[at]:.3g}, and the nearest match is {errors[at]:.2g} off"
    )
    return Difference(stage.kept_scores, error, _PEAK_WEIGHT * float(seen.max()), detail)


def _distances(objects: _Objects, others: _Objects) -> Tensor:
    """From each object to the nearest of the others. Two classes may tie, so any will do."""
    pairs = zip(objects.scores, objects.boxes, strict=True)
    return torch.tensor([_distance(*pair, others.scores, others.boxes) for pair in pairs])


def _score_gaps(scores: Tensor, score: Tensor) -> Tensor:
    ratios = (scores.clamp(min=_LEAST_SCORE) / score.clamp(min=_LEAST_SCORE)).log()
    return (scores - score).abs().maximum(ratios.abs() / _LOG_SCALE)


def _distance(score: Tensor, box: Tensor, scores: Tensor, boxes: Tensor) -> float:
    gaps = _score_gaps(scores, score).maximum(
        (boxes - box).abs().amax(1) / (box[2:].abs().max() + _LEAST_SIDE)
    )
    return float(F.pad(gaps.nan_to_num(math.inf, math.inf), (0, 1), value=math.inf).min())
