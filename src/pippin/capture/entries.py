"""Entry points: the ways in which one package can be called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from pippin.capture.export import capture
from pippin.capture.program import Capture


@dataclass(frozen=True)
class Entry:
    """A module, one of its methods or an exported program, with an example call."""

    model: nn.Module | ExportedProgram | Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None

    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(self.model, ExportedProgram) and not self.args and not self.kwargs:
            return self.model.example_inputs
        return tuple(self.args), dict(self.kwargs or {})

    def runnable(self) -> nn.Module:
        """What gives the right answers."""
        return self.model.module() if isinstance(self.model, ExportedProgram) else self.model


def capture_entries(entries: Mapping[str, Entry]) -> dict[str, Capture]:
    return {
        name: capture(entry.model, *entry.example(), entry.dynamic_shapes)
        for name, entry in entries.items()
    }
