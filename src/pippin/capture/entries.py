"""Entry points: the ways in which one package can be called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from pippin.capture.api import capture_all, trace_input
from pippin.capture.exported import example_of
from pippin.capture.program import Capture
from pippin.capture.trace_input import Method
from pippin.errors import PippinError


@dataclass(frozen=True)
class Entry:
    """A module, one of its methods, a function or an exported program, with an example call."""

    model: nn.Module | ExportedProgram | Callable[..., Any]
    args: Any = ()
    """A tuple of positional arguments. Anything else, but for a list, is the only argument."""
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None

    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = () if self.args is None else self.args
        args = tuple(given) if type(given) in (tuple, list) else (given,)
        if not isinstance(self.kwargs, Mapping | None):
            raise PippinError(
                f"kwargs is a {type(self.kwargs).__name__}, and must be a dict. Pass several"
                " positional arguments as one tuple, as in pippin.convert(model, (x, y), path=...)."
            )
        if isinstance(self.model, ExportedProgram) and not args and not self.kwargs:
            return example_of(self.model)
        return args, dict(self.kwargs or {})

    def runnable(self) -> nn.Module:
        """The entry point as a module that PyTorch can run, for the reference answers."""
        if isinstance(self.model, ExportedProgram):
            return self.model.module()
        if isinstance(self.model, nn.Module):
            return getattr(self.model, "_orig_mod", self.model)
        return Method(self.model)


def capture_entries(entries: Mapping[str, Entry]) -> dict[str, Capture]:
    captures = capture_all(
        {
            name: trace_input(entry.model, *entry.example(), entry.dynamic_shapes)
            for name, entry in entries.items()
        }
    )
    for captured in captures.values():
        held = [*captured.weights.values(), *((s.name, s.initial) for s in captured.states)]
        for name, tensor in held:
            if tensor.is_meta:
                raise PippinError(
                    f"{name or 'A weight'} is on the meta device, and so has no values. Load the"
                    " model's weights, or pass its Hub id or folder, which is read piece by piece."
                )
    return captures
