"""Flexible sizes as the keys of a dict or of `functools.cache`.

A look-up that finds its key compares it, which leaves a guard. One that finds nothing leaves none,
and that is safe only in a cache, where the code then computes and stores what it lacked.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType

import sympy
import torch

from pippin.capture import nesting
from pippin.capture.origins import PYTORCH, provenance_of
from pippin.capture.state.places import Change, Memo
from pippin.capture.trace.assumptions import Assumptions
from pippin.isolation import patched_in_this_thread


class SizesAsKeys:
    def __init__(self, assumptions: Assumptions, fixes: bool) -> None:
        """With `fixes`, a size that is used as a key is no longer flexible."""
        self._assumptions, self._fixes = assumptions, fixes
        self._hashed: dict[sympy.Expr, set[CodeType]] = {}
        self._storing: set[CodeType] = set()
        self._is_memoized = False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        hashed = functools.partial(self._hash, torch.SymInt.__hash__)
        with patched_in_this_thread(torch.SymInt, "__hash__", hashed):
            yield

    def compare_with_old_keys(self, changes: list[Change]) -> None:
        """Leaves a guard for each size that a cache held already."""
        for change in changes:
            self._is_memoized |= isinstance(change.place, Memo)
            if any(isinstance(part, torch.SymInt) for part in nesting.leaves(change.key)):
                with self._assumptions.running(is_own=True):
                    list(change.place.before).count(change.key)

    def is_unsafe(self) -> bool:
        """Whether a key that was not found might be, at another size, to some other effect."""
        return not self._is_memoized and any(
            codes - self._storing and not self._assumptions.replace(size).is_number
            for size, codes in self._hashed.items()
        )

    def _hash(self, usual: Callable[..., int], size: torch.SymInt) -> int:
        frame = sys._getframe(2)
        file = frame.f_code.co_filename
        if size.node.hint is None or file.startswith(PYTORCH):
            return usual(size)
        if self._fixes:
            return hash(int(size))
        if provenance_of(file):
            self._hashed.setdefault(size.node.expr, set()).add(frame.f_code)
            if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "STORE_SUBSCR":
                self._storing.add(frame.f_code)
        return hash(size.node.hint)
