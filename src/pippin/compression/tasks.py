"""What compression costs in the terms of a model's task: labels, words, objects or neighbours."""

import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pippin.compression.loss import Outputs
from pippin.package.labels import TokenLabels
from pippin.package.pipelines import final_suppression
from pippin.package.program import Model
from pippin.package.speech import Ctc
from pippin.runtime.suppression import Detection, detections, suppress

Measure = Literal["same_label", "word_error_rate", "same_detections", "rank_correlation"]

_FEWEST_SAME_LABELS, _FEWEST_SAME_DETECTIONS = 0.85, 0.75
_LEAST_CORRELATION, _MOST_WORD_ERRORS = 0.95, 0.15
_LEAST_OVERLAP = 0.5
# Fewer have too few pairs to rank, and more take memory for no better figure.
_FEWEST_RANKED, _MOST_RANKED = 4, 512
_SCORES = ("logit", "score", "prob")


@dataclass(frozen=True)
class TaskScore:
    """Against the float model's answers, which need not be right themselves."""

    measure: Measure
    value: float
    text: str
    is_poor: bool

    def __str__(self) -> str:
        return self.text


def task_score(
    model: Model, inputs: Sequence[Mapping[str, Tensor]], expected: Outputs, found: Outputs
) -> TaskScore | None:
    """None if the package does not show what its outputs are for."""
    if final_suppression(model):
        return _same_detections(*([_objects(model, x) for x in each] for each in (expected, found)))
    interface = model.functions[model.default_function].interface
    name = interface.predicted_probabilities or next(iter(expected[-1]), "")
    name = "embedding" if "embedding" in expected[-1] else name
    calls = [at for at, outputs in enumerate(expected) if name in outputs]
    if not calls or any(expected[at][name].shape != found[at][name].shape for at in calls):
        return None
    wanted, got = ([each[at][name].float() for at in calls] for each in (expected, found))
    if interface.predicted_probabilities:
        return _same_label(wanted, got, "inputs")
    if ctc := Ctc.read(model):
        return same_texts([_spelled(x, ctc) for x in wanted], [_spelled(x, ctc) for x in got])
    if TokenLabels.read(model):
        masks = [
            inputs[at].get("attention_mask", wanted[n][..., 0] * 0 + 1)
            for n, at in enumerate(calls)
        ]
        wanted, got = (
            [x[m > 0] for x, m in zip(each, masks, strict=True)] for each in (wanted, got)
        )
        return _same_label(wanted, got, "tokens")
    return _by_shape(name.lower(), wanted, got)


def _by_shape(name: str, wanted: list[Tensor], got: list[Tensor]) -> TaskScore | None:
    is_scores, first = any(word in name for word in _SCORES), wanted[0]
    if first.ndim == 4 and is_scores and first.shape[1] > 1:
        return _same_label(wanted, got, "pixels", axis=1)
    if first.ndim != 2 or len({each.shape[1] for each in wanted}) > 1:
        return None
    before, after = (torch.cat(each)[:_MOST_RANKED] for each in (wanted, got))
    if before.shape[1] == 1:
        return _rank_correlation(before[:, 0], after[:, 0], f"{len(before)} scores")
    if "embed" in name or "pool" in name or (before.norm(dim=1) - 1).abs().max() < 1e-2:
        pairs = tuple(torch.triu_indices(len(before), len(before), 1))
        units = (torch.nn.functional.normalize(each, dim=1) for each in (before, after))
        first, second = ((each @ each.T)[pairs] for each in units)
        return _rank_correlation(first, second, f"the similarities of {len(before)} embeddings")
    if is_scores:
        return _same_label(wanted, got, "inputs")
    # They may be no scores at all, and so cannot be called poor.
    same = _same_label(wanted, got, "rows")
    return TaskScore(same.measure, same.value, same.text.replace("label", "largest entry"), False)


def _same_label(
    wanted: Iterable[Tensor], got: Iterable[Tensor], unit: str, axis: int = -1
) -> TaskScore:
    pairs = zip(wanted, got, strict=True)
    same = torch.cat([(x.argmax(axis) == y.argmax(axis)).flatten() for x, y in pairs])
    share = same.double().mean().item()
    text = f"the same label for {int(same.sum()):,} of {len(same):,} {unit}"
    return TaskScore("same_label", share, text, share < _FEWEST_SAME_LABELS)


def _rank_correlation(before: Tensor, after: Tensor, subject: str) -> TaskScore | None:
    if len(before.unique()) < _FEWEST_RANKED:
        return None
    ranks = torch.stack([before, after]).argsort(stable=True).argsort().double()
    value = torch.corrcoef(ranks)[0, 1].item()
    text = f"rank correlation {value:.3f} over {subject}"
    return TaskScore("rank_correlation", value, text, value < _LEAST_CORRELATION)


def same_texts(
    wanted: Sequence[str], got: Sequence[str], is_speech: bool = True
) -> TaskScore | None:
    """Other text may rightly be worded in many ways, and so is never called poor."""
    split = _spoken_words if is_speech else str.split
    pairs = [(split(x), split(y)) for x, y in zip(wanted, got, strict=True)]
    if not (words := sum(len(x) for x, _ in pairs)):
        return None
    rate, same = sum(itertools.starmap(_edits, pairs)) / words, sum(x == y for x, y in pairs)
    text = (
        f"the same {'transcript' if is_speech else 'text'} for {same} of {len(pairs)};"
        f" {rate:.1%} of {words} words differ"
    )
    return TaskScore("word_error_rate", rate, text, is_speech and rate > _MOST_WORD_ERRORS)


def _spoken_words(text: str) -> list[str]:
    """Without case or punctuation, which cannot be heard."""
    kept = (x for x in text.casefold() if not unicodedata.category(x).startswith("P"))
    return "".join(kept).split()


def _edits(first: list[str], second: list[str]) -> int:
    """Levenshtein's distance."""
    row = list(range(len(second) + 1))
    for count, word in enumerate(first, 1):
        above, row = row, [count]
        for at, other in enumerate(second):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def _spelled(logits: Tensor, ctc: Ctc) -> str:
    return "".join(ctc.pieces[each] for each in logits[0].argmax(-1).unique_consecutive().tolist())


def _objects(model: Model, candidates: Mapping[str, Tensor]) -> list[Detection]:
    last = model.stages[-1]
    if last.suppression is None:
        return []
    values = {name: each.float() for name, each in candidates.items()}
    kept = suppress(last.suppression, last.functions["main"].interface, values)
    return detections(last.suppression, kept)


def _same_detections(wanted: list[list[Detection]], got: list[list[Detection]]) -> TaskScore | None:
    same, before, after = 0, sum(map(len, wanted)), sum(map(len, got))
    for objects, others in zip(wanted, map(list, got), strict=True):
        for each in objects:
            alike = [
                (_overlap(each, other), other) for other in others if other.label == each.label
            ]
            if alike and max(alike)[0] >= _LEAST_OVERLAP:
                others.remove(max(alike)[1])
                same += 1
    if not before + after:
        return None
    share = 2 * same / (before + after)
    text = f"the same detection for {same} of {before} objects, and {after - same} others"
    return TaskScore("same_detections", share, text, share < _FEWEST_SAME_DETECTIONS)


def _overlap(first: Detection, second: Detection) -> float:
    """Intersection over union."""
    starts, ends = torch.tensor([first.box, second.box]).split(2, 1)
    shared = (ends.amin(0) - starts.amax(0)).clamp(min=0).prod()
    return (shared / ((ends - starts).prod(1).sum() - shared)).nan_to_num().item()
