"""How far a package is from its source at each module, and the first at which they part ways."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pippin.capture.trace.internals import pytree
from pippin.errors import PippinError
from pippin.package.origins import with_ancestors
from pippin.package.program import Operation
from pippin.runtime import Observer
from pippin.verification.metrics import Comparison

_SKETCH_SIZE = 1024

Run = Callable[[Observer], object]


class _Sketch(NamedTuple):
    """Some of a tensor's values, the same for every tensor of its size."""

    size: int
    values: Tensor


class _Nearest:
    """Of the values that it is offered, keeps a sketch of the one nearest to the expected."""

    def __init__(self, expected: _Sketch) -> None:
        self.expected = expected
        self._found: Tensor | None = None
        self._distance = math.inf

    def offer(self, sketch: _Sketch) -> None:
        if sketch.size == self.expected.size:
            gaps = (sketch.values - self.expected.values).abs()
            is_same = (sketch.values == self.expected.values) | self.expected.values.isnan()
            distance = float(gaps.masked_fill(is_same, 0).nan_to_num(math.inf, math.inf).sum())
            if self._found is None or distance < self._distance:
                self._found, self._distance = sketch.values, distance

    def error(self) -> float | None:
        if self._found is None:
            return None
        return Comparison("", self.expected.values).errors(self._found)[1]


def module_errors(
    source: nn.Module, run_source: Callable[[], object], run_package: Run
) -> dict[str, float]:
    """The relative error in each module's result, in the order in which they finish.

    The root's path is "". The package's ops must have their origins. A module's result is taken
    to be the nearest value that any op within it gives.
    """
    nearest = {path: _Nearest(each) for path, each in _module_outputs(source, run_source).items()}
    # A module may be folded into the one before it, as a batch norm is into a convolution.
    following = dict(pairwise(nearest))
    folded = {path: _Nearest(nearest[after].expected) for path, after in following.items()}
    has_ops: set[str] = set()

    def observe(operation: Operation, values: tuple[Any, ...]) -> None:
        module = operation.origin.module
        has_ops.update(paths := with_ancestors(module))
        takers = [each for each in (*map(nearest.get, paths), folded.get(module)) if each]
        for value in filter(_is_float, values):
            if any(each.expected.size == value.numel() for each in takers):
                for sketch in _sketches(value):
                    for each in takers:
                        each.offer(sketch)

    with suppress(PippinError):  # What came before the op that failed still counts.
        run_package(observe)
    errors = {path: each.error() for path, each in nearest.items()}
    for path, after in following.items():
        if after not in has_ops and (joint := folded[path].error()) is not None:
            errors[path] = min(errors[path] or 0, joint)
    return {path: e for path, e in errors.items() if e is not None and path in has_ops}


def first_divergence(errors: Mapping[str, float], tolerance: float) -> str | None:
    """The path of that module; "" if it is the root's own code, and None if nothing differs."""

    def differs(path: str) -> bool:
        return errors.get(path, math.inf) > tolerance

    # A module that was fused with its neighbour looks wrong, but then the one around it is right.
    culprits = (
        path
        for path in errors
        if all(differs(outer) for outer in with_ancestors(path) if outer or not path)
    )
    return next(culprits, None)


def op_errors(run_original: Run, run_copy: Run) -> dict[Operation, float]:
    """The relative error of each op of a rewritten package, beside the op of the same name.

    Each op is compared the first time that it runs.
    """
    expected: dict[tuple[str, str], _Sketch] = {}
    errors: dict[Operation, float] = {}

    def record(operation: Operation, values: tuple[Any, ...]) -> None:
        key = operation.origin.module, operation.name
        if key not in expected and values and _is_float(values[0]):
            expected[key] = _sketch(values[0])

    def compare(operation: Operation, values: tuple[Any, ...]) -> None:
        wanted = expected.pop((operation.origin.module, operation.name), None)
        if wanted and _is_float(values[0]) and (found := _sketch(values[0])).size == wanted.size:
            errors[operation] = Comparison("", wanted.values).errors(found.values)[1]

    run_original(record)
    run_copy(compare)
    return errors


def _module_outputs(source: nn.Module, run: Callable[[], object]) -> dict[str, _Sketch]:
    """The first float result of each module, in the order in which the modules finish."""
    paths = {module: path for path, module in source.named_modules()}
    outputs: dict[str, _Sketch] = {}

    def record(module: nn.Module, _: Any, output: Any) -> None:
        for first in filter(_is_float, pytree.tree_leaves(output)):
            outputs.setdefault(paths[module], _sketch(first))
            break

    hooked = (each for each in paths if not isinstance(each, torch.jit.ScriptModule))
    hooks = [module.register_forward_hook(record) for module in hooked]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return outputs


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


def _sketches(tensor: Tensor) -> Iterator[_Sketch]:
    """As it is, and with its channels last, since a layout may have moved them."""
    yield _sketch(tensor)
    if tensor.ndim == 4:
        yield _sketch(tensor.movedim(1, -1))


def _sketch(tensor: Tensor) -> _Sketch:
    size = tensor.numel()
    spread = torch.arange(min(size, _SKETCH_SIZE)) * (2**31 - 1) % size
    return _Sketch(size, tensor.detach().take(spread.to(tensor.device)).float().cpu())
