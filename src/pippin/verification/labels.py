"""Verifies what a classifier adds to its model: probabilities from the scores, and a label."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pippin.package.program import Function
from pippin.verification.agreement import Difference
from pippin.verification.metrics import Comparison


def is_distribution(scores: Tensor) -> bool:
    return bool(scores.min() >= 0 and abs(scores.double().sum() - 1) < 2e-3)


def _scores_name(function: Function, expected: Mapping[str, Tensor]) -> str:
    names = (each.name for each in function.interface.outputs if each.name in expected)
    return next(names, next(iter(expected)))


def label_differences(
    function: Function, outputs: Mapping[str, Any], expected: Mapping[str, Tensor]
) -> Iterator[Difference]:
    """The scores themselves are compared as an output, so these are held to the package's own."""
    if not expected or not function.interface.predicted_probabilities:
        return
    name, first = function.interface.predicted_probabilities, _scores_name(function, expected)
    by_label, scores = outputs[name], outputs[first].flatten().float()
    found = torch.tensor(list(by_label.values()))
    if name in expected or found.shape != scores.shape or not scores.isfinite().all():
        return
    # Scores from 0 to 1 may be logits or each label's own probability. A distribution is not.
    readings = [scores] if is_distribution(scores) else [scores.softmax(0)]
    readings += [scores] * bool(scores.min() >= 0 and scores.max() <= 1)
    differences = (Comparison(name, wanted).difference(found) for wanted in readings)
    yield min(differences, key=lambda each: each.drift)
    label = outputs[function.interface.predicted_label]
    if by_label[label] < found.max():
        detail = f"is {label!r}, which is not the likeliest"
        yield Difference(function.interface.predicted_label, math.inf, math.inf, detail)
