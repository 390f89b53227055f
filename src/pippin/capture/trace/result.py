"""What tracing gives: a graph with all that is known of it, or an error."""

import dis
import traceback
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch import Tensor, fx

from pippin.capture.origins import PYTORCH
from pippin.capture.state.places import Change
from pippin.capture.trace.assumptions import Guard
from pippin.capture.trace.forks import Fork
from pippin.capture.trace.internals import FakeTensorMode, ShapeEnv
from pippin.capture.trace.recorder import NEEDS_DATA, Untraceable
from pippin.capture.trace.replay import Replayer
from pippin.errors import Refusal, Refused

_CALLS_OP = Replayer.call.__code__


@dataclass
class Trace:
    """A graph that mutates nothing."""

    module: fx.GraphModule
    shape_env: ShapeEnv
    fake_mode: FakeTensorMode
    symbols: dict[str, sympy.Symbol]
    arguments: dict[str, Any]
    """By name, with fake tensors in them; so too the result."""
    result: Any
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    held: dict[fx.Node, Tensor]
    updates: dict[Tensor, fx.Node]
    """The new value of each held tensor that the call writes to or replaces."""
    written: set[Tensor]
    replaced: list[tuple[Tensor, fx.Node]]
    """Once for each place where Python now keeps another tensor."""
    read: set[Tensor]
    changes: list[Change]
    """All else that the call changes in Python."""
    guards: list[Guard]
    assertions: list[Guard]
    forks: list[Fork] = field(default_factory=list)
    kept: dict[str, fx.Node] = field(default_factory=dict)
    """By path, the tensors that the call leaves in new places, if the tracer looked for them."""


class TraceError(Exception):
    """The model raised while it was traced."""

    def __init__(self, cause: Exception, guards: list[Guard]) -> None:
        self.cause, self.guards = cause, guards
        self.forks: list[Fork] = []
        self.obstacles: list[Refusal] = []
        """What the trace had got past by guessing, before this."""
        self.is_from_tracing = isinstance(cause, (*NEEDS_DATA, Untraceable, Refused))
        """Whether PyTorch itself is sure not to raise this."""

    @property
    def is_from_op(self) -> bool:
        """Whether PyTorch found fault with an op's operands."""
        *_, (frame, _) = traceback.walk_tb(self.cause.__traceback__)
        is_in_call = frame.f_code.co_filename.startswith(PYTORCH) or frame.f_code is _CALLS_OP
        kinds = AssertionError | IndexError | RuntimeError | ValueError
        return is_in_call and isinstance(self.cause, kinds)

    @property
    def is_deliberate(self) -> bool:
        """Whether an op or a `raise` rejects the data, and not Python that trips on a symbol."""
        last: Any = self.cause.__traceback__
        while last.tb_next:
            last = last.tb_next
        step = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
        return self.is_from_op or step == "RAISE_VARARGS"
