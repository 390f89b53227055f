"""Weights that a checkpoint lacks. Many go unused, such as a pooler's or those for training."""

from collections.abc import Iterable, Mapping

from torch import Tensor, fx

from pippin.capture.nodes import needed_by
from pippin.errors import PippinError

_MARK = "_pippin_missing"


def mark_missing(weight: Tensor, statement: str) -> None:
    setattr(weight, _MARK, statement)


def require_none_missing(
    held: Mapping[fx.Node, Tensor], read: Iterable[Tensor], results: Iterable[fx.Node]
) -> None:
    """`read` are the tensors whose values went into Python."""
    if not any(hasattr(tensor, _MARK) for tensor in held.values()):
        return
    for tensor in (*read, *(held[node] for node in needed_by(results) if node in held)):
        if statement := getattr(tensor, _MARK, None):
            raise PippinError(
                f"{statement}, so the results would be random. Save the model again with all its"
                " weights, or load it with the class that fits and pass that."
            )
