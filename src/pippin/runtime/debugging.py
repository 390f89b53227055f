"""Observers that show what happens inside a prediction."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from pippin.errors import PippinError
from pippin.package.program import Model, Operation
from pippin.runtime.features import closest
from pippin.runtime.graph import Observer, describe_operation


class NonFinite(PippinError):
    """An op gave inf or NaN."""

    def __init__(self, operation: Operation, name: str, value: Tensor) -> None:
        self.operation = operation
        self.name = name
        self.value = value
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


def stop_at_non_finite(operation: Operation, values: tuple[Any, ...]) -> None:
    for output, value in zip(operation.outputs, values, strict=True):
        if isinstance(value, Tensor) and value.is_floating_point() and not value.isfinite().all():
            raise NonFinite(operation, output.name, value.clone())
