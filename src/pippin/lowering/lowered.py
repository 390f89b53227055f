"""What lowering hands to the passes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pippin.lowering.bounds import Interval
from pippin.package.program import Function, Model, Operation


class Lowered(NamedTuple):
    """A function that still needs `finish`."""

    function: Function
    exact: set[Operation]
    """The ops that must stay in fp32."""
    accumulators: Collection[str] = ()
    """The states that may grow without bound: sums and counters."""
    bounds: Mapping[str, Interval] = {}
    """What is known of the values of some inputs, by name."""
    is_for_neural_engine: bool = False
    """Whether ops between layers stay in fp16 unless they are known or seen to go wrong."""


@dataclass
class LoweredModel:
    """A model whose functions are in fp32, and still need `finish`."""

    functions: dict[str, Lowered]
    shell: Model
    """The target, default function, metadata and attachments, with no functions."""

    def assemble(self, finished: dict[str, Function]) -> Model:
        """A copy of the shell that holds these functions."""
        return replace(
            self.shell,
            functions=dict(finished),
            user_metadata=dict(self.shell.user_metadata),
            attachments=dict(self.shell.attachments),
        )
