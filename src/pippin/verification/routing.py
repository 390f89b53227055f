"""Lets PyTorch choose the experts that a package chose, wherever rounding could have decided."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pippin.capture.trace.internals import TorchDispatchMode
from pippin.package.program import Operation, tensor_type

# Of the spread of a token's routing scores.
_NEAR_TIE = 0.02


class SameRouting(TorchDispatchMode):
    """First observes the package, then is entered around each pass of the model."""

    def __init__(self) -> None:
        super().__init__()
        self._runs: list[tuple[int, list[Tensor]]] = []
        self._choices: list[Tensor] = []
        self._calls = 0
        self._span = 0, 0

    @property
    def has_choices(self) -> bool:
        return any(choices for _, choices in self._runs)

    def over(self, start: int, stop: int) -> "SameRouting":
        """For a pass over the tokens at these positions."""
        self._calls, self._span = 0, (start, stop)
        return self

    def observe(self, operation: Operation, values: tuple[Any, ...]) -> None:
        if operation.type == "topk" and (
            tensor_type(operation.operand("x")).shape[-1] != values[1].shape[-1]
        ):
            self._choices.append(values[1].flatten().clone())

    def end_run(self, tokens: int) -> None:
        """The choices since the last run were for this many tokens, and then any padding."""
        self._runs.append((tokens, self._choices))
        self._choices = []

    def __torch_dispatch__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.ops.aten.topk.default or self._calls >= len(self._runs[0][1]):
            return result
        scores, (values, indices) = args[0], result
        if scores.shape[-1] == indices.shape[-1]:
            return result  # It keeps them all, like a sparse index that the package leaves out.
        start, stop = self._span
        each = indices.numel() // (stop - start)
        theirs = torch.cat(
            [choices[self._calls][: tokens * each] for tokens, choices in self._runs]
        )[start * each : stop * each]
        self._calls += 1
        if theirs.numel() != indices.numel() or scores.shape[:-1] != indices.shape[:-1]:
            return result
        theirs = theirs.long().view_as(indices)
        shortfall = values.amin(-1) - scores.gather(-1, theirs).amin(-1)
        spread = values.amax(-1) - scores.nan_to_num(neginf=0).amin(-1)
        indices = torch.where((shortfall <= _NEAR_TIE * spread)[..., None], theirs, indices)
        return scores.gather(-1, indices), indices
