"""Everyday PyTorch that its tracer stumbles on, each in a form that it can follow."""

import dis
import sys
import traceback
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, _refs
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pippin.capture.origins import author_of

CPU = torch.device("cpu")


def traceable(func: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    if func is Tensor.__setitem__ and _is_placed_by_data(args[1]):
        return _assign_to_view
    if func is torch._assert and isinstance(args[0], Tensor):
        return torch._assert_async
    return _EQUIVALENT.get(func, func)


def _is_placed_by_data(index: Any) -> bool:
    """Whether it picks a view, at a position or between bounds that a tensor holds."""
    parts = index if isinstance(index, tuple) else (index,)
    items = [x for p in parts for x in ((p.start, p.stop) if isinstance(p, slice) else (p,))]
    tensors = [
        item for item in items if not isinstance(item, int | torch.SymInt | EllipsisType | None)
    ]
    return bool(tensors) and all(
        isinstance(x, Tensor) and not x.ndim and x.dtype in (torch.int32, torch.int64)
        for x in tensors
    )


def _assign_to_view(tensor: Tensor, index: Any, value: Any) -> None:
    """PyTorch can trace reading at such an index, but not assigning there."""
    view = tensor[index]
    if not isinstance(value, Tensor):
        view.fill_(value)
        return
    while value.ndim > view.ndim:
        value = value.squeeze(0)
    view.copy_(value)


def _truth(tensor: Tensor) -> bool:
    """An `assert` is taken to hold, and becomes a check in the graph."""
    try:
        return bool(tensor)
    except GuardOnDataDependentSymNode:
        if (asserted := _asserted_truth()) is None:
            raise
    torch._assert_async(tensor if asserted else tensor.logical_not())
    return asserted


def _asserted_truth() -> bool | None:
    """If the model's code stands at an `assert`, the answer that gets past it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next(frame for frame in frames if author_of(frame.f_code.co_filename))
    ahead = (step for step in dis.get_instructions(frame.f_code) if step.offset >= frame.f_lasti)
    steps = (step for step in ahead if step.opname not in ("TO_BOOL", "NOT_TAKEN"))
    jump, after = next(steps), next(steps)
    is_assert = after.opname == "LOAD_ASSERTION_ERROR" or after.argval is AssertionError
    return jump.opname.endswith("IF_TRUE") if is_assert and "POP_JUMP" in jump.opname else None


def _fill_diagonal(tensor: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    if wrap or tensor.ndim != 2:
        return tensor.fill_diagonal_(fill_value, wrap)
    tensor.diagonal().fill_(fill_value)
    return tensor


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **out: Any) -> Tensor:
    """PyTorch's own would fix the flexible sizes."""
    if dim is None or out or all(type(size) is int for size in (*input.shape, *indices.shape)):
        return torch.take_along_dim(input, indices, dim, **out)
    return _refs.take_along_dim(input, indices, dim)


_EQUIVALENT: dict[Any, Callable[..., Any]] = {
    Tensor.__bool__: _truth,
    Tensor.fill_diagonal_: _fill_diagonal,
    Tensor.take_along_dim: _take_along_dim,
    torch.take_along_dim: _take_along_dim,
    # The tracer does not see `.data`, and would lose a write that goes through it.
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    Tensor.data.__set__: Tensor.copy_,  # type: ignore[attr-defined]
    Tensor.device.__get__: lambda _: CPU,  # type: ignore[attr-defined]
    Tensor.cuda: lambda tensor, *_, **__: tensor,
}
