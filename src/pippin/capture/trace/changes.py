"""Sorts what a call has changed in Python: state, a cache, or something else."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from pippin.capture import nesting
from pippin.capture.nodes import is_draw, value_sources
from pippin.capture.state.places import Change
from pippin.capture.trace.recorder import Recorder, is_real


class Changes(NamedTuple):
    swaps: list[Change]
    """Tensors in the place of their like, which can be state."""
    refills: list[Change]
    """Tensors that owe nothing to the data, put in a cache along with its key or its new shape."""
    others: list[Change]


def sort_changes(changes: list[Change], recorder: Recorder, changing: Container[Tensor]) -> Changes:
    found, has_key = Changes([], [], []), not all(map(_is_swap, changes))
    for change in changes:
        pairs = replacements(change)
        if has_key and pairs and all(_is_refill(*pair, recorder, changing) for pair in pairs):
            found.refills.append(change)
        else:
            (found.swaps if _is_swap(change) else found.others).append(change)
    return found


def _is_swap(change: Change) -> bool:
    pairs = replacements(change)
    return bool(pairs) and all(has_same_form(*pair) for pair in pairs)


def _is_refill(old: Tensor, new: Tensor, recorder: Recorder, changing: Container[Tensor]) -> bool:
    if old in changing or any(x is old and node.users for node, x in recorder.held.items()):
        return False
    tracked = recorder.tracer.tensor_tracker.get(recorder.substitute(new))
    sources = value_sources([tracked.proxy.node]) if tracked else set()
    given = [node for node in sources if node.op == "placeholder"]
    held = [recorder.held[node] for node in given if node in recorder.held]
    if len(held) < len(given) or any(x is old or x in changing for x in held):
        return False
    # If one of these turns out to be state, the call is traced again.
    recorder.constants.read.update([old, *held])
    return not any(map(is_draw, sources))


def replacements(change: Change) -> list[tuple[Tensor, Tensor]]:
    """Each old tensor with its new one, if the change swaps only tensors, alone or in a tuple."""
    old, new = (x if isinstance(x, tuple | list) else (x,) for x in (change.old, change.new))
    old, new = nesting.leaves(old), nesting.leaves(new)
    are_tensors = all(map(is_real, old)) and all(map(torch.is_tensor, new))
    return list(zip(old, new, strict=True)) if are_tensors and len(old) == len(new) else []


def has_same_form(old: Tensor, new: Tensor) -> bool:
    is_same_kind = new.dtype == old.dtype or (new.is_floating_point() and old.is_floating_point())
    return is_same_kind and str(tuple(new.shape)) == str(tuple(old.shape))
