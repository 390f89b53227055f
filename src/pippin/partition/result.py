"""A graph, cut into steps."""

from dataclasses import dataclass

from torch import fx

from pippin.capture.program import Capture, State
from pippin.checker.arithmetic import arithmetic
from pippin.errors import Refusal
from pippin.lowering import Lowered


@dataclass
class Step:
    calls: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]


@dataclass
class Gap(Step):
    """A step that runs on the CPU."""


@dataclass
class Segment(Step):
    """A step that runs in Core ML."""

    states: list[State]
    lowered: Lowered

    def arithmetic(self) -> int:
        return sum(map(arithmetic, self.lowered.function.block.walk()))


@dataclass
class Partition:
    capture: Capture
    steps: list[Step]
    names: dict[fx.Node, str]
    """Of every value. The model's own inputs, outputs and states keep theirs."""
    refusals: dict[fx.Node, Refusal]
    reasons: dict[fx.Node, str]
    """Why each call that is on the CPU is there, whether refused or not."""

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]

    @property
    def host_states(self) -> list[State]:
        """The states that no segment holds."""
        held = {state.name for segment in self.segments for state in segment.states}
        return [state for state in self.capture.states if state.name not in held]
