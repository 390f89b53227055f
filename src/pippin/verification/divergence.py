"""Finds the first module at which a package and its source part ways."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pippin.capture.trace.internals import pytree
from pippin.package.program import Operation
from pippin.runtime import Observer
from pippin.verification.metrics import Comparison

_SKETCH_SIZE = 256


def first_divergence(
    source: nn.Module,
    run_source: Callable[[], object],
    run_package: Callable[[Observer], object],
    tolerance: float,
) -> str | None:
    """The path of that module; "" if it is the root's own code, and None if nothing differs.

    The package's ops must have their origins. Only a sketch of each value is kept.
    """
    expected = _module_outputs(source, run_source)
    made: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)

    def observe(operation: Operation, values: tuple[Any, ...]) -> None:
        for sketch in map(_sketch, filter(_is_float, values)):
            for path in _with_ancestors(operation.origin.module):
                made[path].append(sketch)

    run_package(observe)
    differs = {}
    for path, (size, wanted) in expected.items():
        candidates = [sketch for found, sketch in made[path] if found == size]
        if candidates:
            comparison = Comparison(path, wanted)
            differs[path] = all(comparison.errors(found)[1] > tolerance for found in candidates)
    # A module that was fused with its neighbour looks wrong, but then the one around it is right.
    culprits = (
        path
        for path in differs
        if all(differs.get(outer, True) for outer in _with_ancestors(path) if outer or not path)
    )
    return next(culprits, None)


def _module_outputs(source: nn.Module, run: Callable[[], object]) -> dict[str, tuple[int, Tensor]]:
    """The first float result of each module, in the order in which the modules finish."""
    paths = {module: path for path, module in source.named_modules()}
    outputs: dict[str, tuple[int, Tensor]] = {}

    def record(module: nn.Module, _: Any, output: Any) -> None:
        for first in filter(_is_float, pytree.tree_leaves(output)):
            outputs.setdefault(paths[module], _sketch(first))
            break

    hooks = [module.register_forward_hook(record) for module in paths]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return outputs


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


def _sketch(tensor: Tensor) -> tuple[int, Tensor]:
    size = tensor.numel()
    spread = torch.arange(min(size, _SKETCH_SIZE)) * (2**31 - 1) % size
    return size, tensor.detach().take(spread.to(tensor.device)).float().cpu()


def _with_ancestors(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]
