"""Observers that show what happens inside a prediction."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.flow import MOVES
from pippin.package.program import Model, Operand, Operation
from pippin.runtime.features import closest
from pippin.runtime.graph import Observer, describe_operation


class NonFinite(PippinError):
    """An op gave inf or NaN."""

    def __init__(self, operation: Operation, name: str, value: Tensor) -> None:
        self.operation = operation
        self.name = name
        self.value = value
        self.is_half = value.dtype is torch.float16
        nans, infinities = int(value.isnan().sum()), int(value.isinf().sum())
        super().__init__(
            f"Op {describe_operation(operation)} is the first to give inf or NaN:"
            f" {infinities} inf and {nans} NaN among {value.numel()} values."
        )


def require_results(package: Model, functions: Collection[str], names: Collection[str]) -> None:
    """Refuses a name that no op computes during a prediction."""
    known = set(_result_names(package, functions))
    for name in names:
        if name not in known:
            raise PippinError(f"No op computes a result named {name!r}.{closest(name, known)}")


def _result_names(package: Model, functions: Collection[str]) -> Iterator[str]:
    for stage in package.stages:
        yield from _result_names(stage, [stage.default_function])
    for function in functions:
        for operation in package.functions[function].block.walk():
            if not operation.type.startswith("constexpr_"):
                yield from (output.name for output in operation.outputs)


class Recorder:
    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}

    def __call__(self, operation: Operation, values: tuple[Any, ...]) -> None:
        for output, value in zip(operation.outputs, values, strict=True):
            if isinstance(value, Tensor):
                self.values[output.name] = value.clone()


def only(names: Collection[str], observer: Observer) -> Observer:
    watched = set(names)

    def observe(operation: Operation, values: tuple[Any, ...]) -> None:
        if any(output.name in watched for output in operation.outputs):
            observer(operation, values)

    return observe


class NonFiniteTracker:
    """An observer that follows each inf and NaN from the op that made it."""

    def __init__(self, models: Iterable[Model]) -> None:
        self._returned = {x for model in models for x in _outputs(model)}
        self._causes: dict[Operand, tuple[int, NonFinite]] = {}
        self._reaching: NonFinite | None = None
        self._overflow: NonFinite | None = None

    def cause(self) -> NonFinite | None:
        """The op whose inf or NaN reached an output. If none did, the first that overflowed."""
        return self._reaching or self._overflow

    def __call__(self, operation: Operation, values: tuple[Any, ...]) -> None:
        nested = (output for block in operation.blocks for output in block.outputs)
        given = [self._causes[x] for x in (*operation.operands(), *nested) if x in self._causes]
        for output, value in zip(operation.outputs, values, strict=True):
            self._causes.pop(output, None)
            if not (severity := _severity(value)):
                continue
            inherited, found = max(given, key=lambda cause: cause[0], default=(0, None))
            # Beside a mask's minus infinity, a new inf or NaN is this op's own doing.
            if found is None or inherited == 1 < severity:
                found = NonFinite(operation, output.name, value.clone())
                if severity > 1 and operation.type not in (*MOVES, "select", "fill", "pad"):
                    self._overflow = self._overflow or found
            self._causes[output] = severity, found
            if output in self._returned:
                self._reaching = self._reaching or found


def _outputs(model: Model) -> Iterator[Operand]:
    functions = list(model.programs().values())
    for function in functions[-1:] if model.stages else functions:
        yield from function.block.outputs


def _severity(value: Any) -> int:
    """0 if all is finite, 1 for minus infinity alone, as in a mask, 2 for infinity, 3 for NaN."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.isfinite().all():
        return 0
    return 3 if value.isnan().any() else 2 if value.isposinf().any() else 1
