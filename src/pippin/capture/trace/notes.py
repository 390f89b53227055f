"""Notes, as tracing goes on, where in the code each node and each assumption comes from."""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import sympy
from torch import fx, nn

from pippin.capture.nodes import nodes_after
from pippin.capture.origins import Provenance, place_of, provenance_of, source_among
from pippin.capture.trace.internals import ShapeEnv
from pippin.package.program import Origin


class Guard(NamedTuple):
    """Something that tracing took to be true of the sizes, or of the data."""

    condition: sympy.Basic
    place: Origin
    provenance: Provenance


def call_model(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The frame where the model's part of the stack begins."""
    return function(*args, **kwargs)


def place_in_model(
    frames: Iterable[tuple[FrameType, int]], paths: Mapping[nn.Module, str]
) -> Origin:
    """Frames come innermost first."""
    inside = itertools.takewhile(lambda pair: pair[0].f_code is not call_model.__code__, frames)
    return place_of(inside, paths)


class Notes:
    def __init__(
        self, graph: fx.Graph, shape_env: ShapeEnv, paths: Mapping[nn.Module, str]
    ) -> None:
        self._shape_env, self._paths = shape_env, paths
        self._placed = graph._root.prev
        self.guards: list[Guard] = []
        self.assertions: dict[sympy.Basic, Guard] = {}

    def catch_up(self, provenance: Provenance) -> None:
        """Takes in what is new since last time: the work of PyTorch, or else of the model."""
        env = self._shape_env
        guards = env.guards[len(self.guards) :]
        if self._placed.next.op == "root" and not guards and not env.deferred_runtime_asserts:
            return
        place = place_in_model(traceback.walk_stack(sys._getframe()), self._paths)
        for node in nodes_after(self._placed):
            node.meta["place"], self._placed = place, node
        for guard in guards:
            frame = guard.sloc.framework_loc if provenance else None
            self.guards.append(_guard(guard.expr, place, frame))
        for each in itertools.chain(*env.deferred_runtime_asserts.values()):
            self.assertions.setdefault(each.expr, Guard(each.expr, place, provenance))


def _guard(condition: sympy.Basic, place: Origin, frame: Any) -> Guard:
    """`frame` is the line that tested a size. `place` is only that of the next PyTorch call."""
    if not isinstance(frame, traceback.FrameSummary) or not (
        provenance := provenance_of(frame.filename)
    ):
        return Guard(condition, place, Provenance.FRAMEWORK)
    source = source_among([(frame.filename, frame.lineno or 0)])
    return Guard(condition, Origin(place.module, source), provenance)
