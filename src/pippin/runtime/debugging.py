"""Observers that show what happens inside a prediction."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from pippin.errors import PippinError
from pippin.package.program import Function, Operation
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


class Recorder:
    def __init__(self, function: Function, names: Collection[str] | None) -> None:
        known = {each.name for operation in function.block.walk() for each in operation.outputs}
        for name in names or ():
            if name not in known:
                raise PippinError(f"No op has a result named {name!r}.{closest(name, known)}")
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
