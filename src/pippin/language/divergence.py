"""Finds the first module whose output, for one token, differs between a package and PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pippin.generation import Generator
from pippin.package.program import Operation

_TOLERANCE = 0.02
_HALF_MAX = torch.finfo(torch.float16).max


def describe_divergence(
    model: nn.Module,
    run_model: Callable[[], object],
    package: Generator,
    tokens: list[int],
    runs: Sequence[range],
    position: int,
) -> str:
    """`runs` are the stretches in which the package was fed `tokens`."""
    expected = _module_outputs(model, run_model, len(tokens), position)
    actual, overflow = _package_outputs(package, tokens, runs, position)
    if overflow is not None:
        cure = "" if package.layout != "ane" else ' layout="gpu", and if need be with'
        return (
            f"They first part in {overflow.origin.module or 'the model'}, where"
            f" `{overflow.type}` overflows float16, whose greatest value is {_HALF_MAX:.0f}."
            f' Convert with{cure} precision="float32".'
        )
    for module, wanted in expected.items():
        if (got := actual.get((module, len(wanted)))) is not None:
            if package.layout == "ane":
                # Its residual stream may be shrunk by a power of two.
                got = got * (wanted.norm() / got.norm()).log2().round().exp2().clamp(min=1)
            if (error := float((got - wanted).norm() / wanted.norm())) > _TOLERANCE:
                return (
                    f"They first part in {module}, whose output is off by {error:.0%}. If float16"
                    ' is too coarse for it, convert with precision="float32".'
                )
    return "They first part after the last module, in the logits themselves."


def _row(value: Any, index: int, lengths: Sequence[int]) -> Tensor | None:
    """One token's features, from a tensor of shape (1, length, features) or (length, features)."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim not in (2, 3):
        return None
    rows = value.squeeze(0) if value.ndim == 3 else value
    return (
        rows[index].to(torch.float32, copy=True)
        if rows.ndim == 2 and len(rows) in lengths
        else None
    )


def _module_outputs(
    model: nn.Module, run_model: Callable[[], object], length: int, position: int
) -> dict[str, Tensor]:
    """In the order that the modules finish."""
    rows: dict[str, Tensor] = {}

    def record(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        first = next(iter(pytree.tree_leaves(output)), None)
        if name and (row := _row(first, position, [length])) is not None:
            rows.setdefault(name, row)

    for name, module in model.named_modules():
        # Tables of angles are rearranged on their way into a package.
        if not hasattr(module, "rope_type"):
            module.register_forward_hook(partial(record, name))
    run_model()
    return rows


def _package_outputs(
    package: Generator, tokens: list[int], runs: Sequence[range], position: int
) -> tuple[dict[tuple[str, int], Tensor], Operation | None]:
    """Each module's last result of each width, and the first op to give inf or NaN."""
    rows: dict[tuple[str, int], Tensor] = {}
    overflows: list[Operation] = []

    def record(run: range, operation: Operation, values: tuple[Any, ...]) -> None:
        for value in values:
            if operation.type in ("read_state", "slice_update") or not isinstance(value, Tensor):
                continue
            if not overflows and not value.isfinite().all():
                overflows.append(operation)
            lengths = range(len(run), package.context + 1)
            if position in run and (row := _row(value, run.index(position), lengths)) is not None:
                path = operation.origin.module.split(".")
                for depth in range(len(path)):
                    rows[".".join(path[: depth + 1]), len(row)] = row

    session = package.session()
    for run in runs:
        if run.start <= position:
            session.observer = partial(record, run)
            session.feed(tokens[run.start : run.stop])
    return rows, next(iter(overflows), None)
