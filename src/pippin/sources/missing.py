"""Weights that a checkpoint lacks. Many go unused, such as a pooler's or those for training."""

from collections.abc import Iterable

from torch import Tensor

from pippin.errors import PippinError

_MARK = "_pippin_missing"


def mark_missing(weight: Tensor, statement: str) -> None:
    setattr(weight, _MARK, statement)


def require_none_missing(used: Iterable[Tensor]) -> None:
    for tensor in used:
        if statement := getattr(tensor, _MARK, None):
            raise PippinError(
                f"{statement}, so the results would be random. Save the model again with all its"
                " weights, or load it with the class that fits and pass that."
            )
