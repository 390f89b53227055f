"""Records what a trace assumes: guards on sizes, assertions on data, and that nothing raises."""

import itertools
import traceback
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import sympy
from torch import nn

from pippin.capture.origins import PYTORCH, calling_frame, model_frames, place_of
from pippin.capture.trace.forks import Forks, Way
from pippin.capture.trace.handlers import catching_sites
from pippin.capture.trace.internals import (
    GuardOnDataDependentSymNode,
    Mod,
    PythonMod,
    ShapeEnv,
    uninteresting_files,
)
from pippin.package.program import Origin

_BODIES = f"{PYTORCH}_higher_order_ops/"
_SDPA = "/transformers/integrations/sdpa_attention.py"


class Guard(NamedTuple):
    """Something that tracing took to be true of the sizes, or of the data."""

    condition: sympy.Basic
    place: Origin
    is_own: bool
    """Whether the model's own Python tested it, or can catch the error of an op that did."""
    is_in_sdpa: bool = False

    @property
    def is_checked(self) -> bool:
        """Whether a package tests it. PyTorch's own inequalities only check an index."""
        return self.is_own or isinstance(self.condition, sympy.Eq)


class RaiseSite(NamedTuple):
    """Code that raises for some data, where the model might catch that."""

    code: Hashable
    handlers: tuple[Hashable, ...]


class Assumptions(ShapeEnv):
    """A shape environment that hears each test of a size.

    PyTorch's own list of guards leaves out a test whose answer follows from an earlier guard of an
    op, or from its belief that no size is 1.
    """

    def __init__(
        self, paths: Mapping[nn.Module, str], way: Way, raises_at: RaiseSite | None
    ) -> None:
        """At `raises_at`, the trace takes the way that raises."""
        super().__init__(tracked_fakes=[], trace_asserts=True)
        self._paths, self._raises_at = paths, raises_at
        self._is_own: bool | None = None
        self.forks = Forks(self, way)
        self.may_fork = True
        """False while a test is of a tensor's values, and not of a count."""
        self.builtin_callers: dict[tuple[int, str], dict[str, Any]] = {}
        """The globals of code in which `len`, `int` or `float` has met a symbolic number."""
        self.tested: dict[Hashable, Guard] = {}
        self.asserted: dict[sympy.Basic, Guard] = {}
        self.raise_sites: dict[RaiseSite, Origin] = {}
        self.tests_before_raising: int | None = None
        self.swallowed: Exception | None = None
        """An error of tracing's own, which an `except` in the model must not hide."""

    @contextmanager
    def running(self, is_own: bool | None) -> Iterator[None]:
        """Says what runs: the model's own Python (True), an op (False) or neither (None)."""
        outer, self._is_own, count = self._is_own, is_own, len(self.tested)
        try:
            yield
        except Exception:
            # The tests that made an op raise choose the model's way, if it catches the error.
            for key in list(self.tested)[count:] if outer else ():
                self.tested[key] = self.tested[key]._replace(is_own=True)
            raise
        finally:
            self._is_own = outer

    def place(self) -> Origin:
        return place_of(model_frames(traceback.walk_stack(None)), self._paths)

    def note_builtins(self, *names: str) -> None:
        """Notes which of these builtins the running code may have called."""
        frame = calling_frame()
        for name in set(names) & set(frame.f_code.co_names):
            self.builtin_callers[id(frame.f_globals), name] = frame.f_globals

    def should_raise(self, is_explicit: bool = False) -> bool:
        """Notes that the running code raises for some data. Returns whether it is to do so now.

        A `raise` statement is noted even with no handler in sight: `for` and `hasattr` catch too.
        """
        frame, handlers = calling_frame(), catching_sites(model_frames(traceback.walk_stack(None)))
        if not handlers and not is_explicit:
            return False
        site = RaiseSite((frame.f_code, frame.f_lasti), handlers)
        self.raise_sites.setdefault(site, self.place())
        if site != self._raises_at or self.tests_before_raising is not None:
            return False
        self.tests_before_raising = len(self.tested)
        return True

    def evaluate_expr(self, orig_expr: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        count, had_raised = len(self.guards), self.tests_before_raising
        try:
            answer = super().evaluate_expr(orig_expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if self._is_own is None or _is_in_a_body():
                raise
            if isinstance(orig_expr, sympy.Expr):
                self.note_builtins("len", "int", "float")
            return self.forks.answer(orig_expr, self.place(), self._is_own, self.may_fork)
        if had_raised != self.tests_before_raising:
            return sympy.false  # The test of an `assert`, which was deferred.
        symbols = orig_expr.free_symbols
        if self._is_own and symbols and symbols <= self.backed_var_to_val.keys():
            if answer in (sympy.true, sympy.false):
                self._note(orig_expr if answer else ~orig_expr, True)
            else:
                self._note(sympy.Eq(orig_expr, answer), True)
        elif self._is_own is not None:
            for guard in self.guards[count:]:
                self._note(guard.expr, self._is_own)
        return answer

    def guard_or_defer_runtime_assert(self, *args: Any, **kwargs: Any) -> bool:  # type: ignore[override]
        count = self.num_deferred_runtime_asserts
        holds = super().guard_or_defer_runtime_assert(*args, **kwargs)
        if self._is_own is None or count == self.num_deferred_runtime_asserts:
            return holds
        place = self.place()
        for each in itertools.chain(*self.deferred_runtime_asserts.values()):
            self.asserted.setdefault(each.expr, Guard(each.expr, place, self._is_own))
        return not self.should_raise()

    def _note(self, condition: sympy.Basic, is_own: bool) -> None:
        is_in_sdpa = is_own and calling_frame().f_code.co_filename.endswith(_SDPA)
        if (key := (condition, is_own, is_in_sdpa)) not in self.tested:
            # `Mod` is for operands that earlier guards keep positive, which others may not be.
            condition = condition.replace(Mod, PythonMod)
            is_own |= bool(catching_sites(model_frames(traceback.walk_stack(None)), by_with=False))
            self.tested[key] = Guard(condition, self.place(), is_own, is_in_sdpa)

    def _get_user_frame(self) -> FrameType:
        """The frame in which PyTorch looks for an `assert`."""
        skipped = uninteresting_files() | {__file__}
        frames = (frame for frame, _ in traceback.walk_stack(None))
        return next(frame for frame in frames if frame.f_code.co_filename not in skipped)


def _is_in_a_body() -> bool:
    """Whether this is the tracing of a branch or loop of `torch.cond` and its kin."""
    frames = model_frames(traceback.walk_stack(None))
    return any(frame.f_code.co_filename.startswith(_BODIES) for frame, _ in frames)
