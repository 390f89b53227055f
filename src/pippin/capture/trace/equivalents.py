"""Everyday PyTorch that its tracer stumbles on, each in a form that it can follow."""

import functools
import traceback
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from pippin.capture import nesting
from pippin.capture.nodes import dtype_of
from pippin.capture.origins import calling_frame
from pippin.capture.trace.assumptions import Assumptions
from pippin.capture.trace.handlers import passing_truth
from pippin.capture.trace.internals import (
    GuardOnDataDependentSymNode,
    detect_is_causal_mask,
    get_proxy_mode,
    refs,
)

CPU = torch.device("cpu")
_DETECTS_CAUSAL = detect_is_causal_mask.__code__


def traceable(
    func: Callable[..., Any], args: Sequence[Any], assumptions: Assumptions
) -> Callable[..., Any]:
    """Returns the function to trace in place of `func`."""
    if func is Tensor.__bool__:
        return functools.partial(_truth, assumptions)
    if func is Tensor.__setitem__ and _is_placed_by_data(args[1]):
        return _assign_to_view
    if func is torch._assert and isinstance(args[0], Tensor):
        return torch._assert_async
    if func in (torch.tensor, torch.as_tensor) and args and _lists_tensors(args[0]):
        return _from_tensors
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
    """`tensor[index] = value`, for an index that PyTorch can trace only for reading."""
    view = tensor[index]
    if not isinstance(value, Tensor):
        view.fill_(value)
        return
    while value.ndim > view.ndim:
        value = value.squeeze(0)
    view.copy_(value)


def _truth(assumptions: Assumptions, tensor: Tensor) -> bool:
    """`bool(tensor)`. A test that only raises is taken to pass, and becomes an assertion."""
    try:
        with assumptions.running(is_own=None):
            return bool(tensor)
    except GuardOnDataDependentSymNode:
        if any(frame.f_code is _DETECTS_CAUSAL for frame, _ in traceback.walk_stack(None)):
            return False  # Only a hint. Without it, attention uses the mask itself.
    if (passing := passing_truth(calling_frame())) is None:
        is_count = _is_count(tensor)
        test: Any = tensor.long().item() if is_count else (tensor != 0).item()
        outer, assumptions.may_fork = assumptions.may_fork, is_count
        try:
            with assumptions.running(is_own=True):
                return bool(test)
        finally:
            assumptions.may_fork = outer
    if assumptions.should_raise(is_explicit=True):
        return not passing
    torch._assert_async(tensor if passing else tensor.logical_not())
    return passing


def _is_count(tensor: Tensor) -> bool:
    """Whether it holds a whole number, compares such, or tells if a mask has any true entry."""
    tracked = get_proxy_mode().tracer.tensor_tracker.get(tensor)  # type: ignore[union-attr]
    if tracked is None or tensor.is_floating_point():
        return False
    node = tracked.proxy.node
    return not any(getattr(dtype_of(x), "is_floating_point", False) for x in node.all_input_nodes)


def _shape_as_tensor(tensor: Tensor) -> Tensor:
    return _from_tensors(list(tensor.shape), torch.int64) if tensor.ndim else torch.zeros(0).long()


def _lists_tensors(data: Any) -> bool:
    items = nesting.leaves(data) if isinstance(data, list | tuple) else ()
    return any(isinstance(item, Tensor | torch.SymInt) for item in items)


def _from_tensors(data: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """`torch.tensor` of a list with sizes in it, or tensors that each count as a number."""
    if isinstance(data, torch.SymInt):
        return torch.scalar_tensor(data, dtype=dtype or torch.int64)  # type: ignore[arg-type]
    if not isinstance(data, list | tuple):
        return torch.as_tensor(data, dtype=dtype).reshape(())
    return torch.stack([_from_tensors(item, dtype) for item in data])


def _fill_diagonal(tensor: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    if wrap or tensor.ndim != 2:
        return tensor.fill_diagonal_(fill_value, wrap)
    tensor.diagonal().fill_(fill_value)
    return tensor


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **out: Any) -> Tensor:
    """`torch.take_along_dim` that keeps sizes flexible."""
    if dim is None or out or all(type(size) is int for size in (*input.shape, *indices.shape)):
        return torch.take_along_dim(input, indices, dim, **out)
    return refs.take_along_dim(input, indices, dim)


_EQUIVALENT: dict[Any, Callable[..., Any]] = {
    torch._shape_as_tensor: _shape_as_tensor,
    Tensor.fill_diagonal_: _fill_diagonal,
    Tensor.take_along_dim: _take_along_dim,
    torch.take_along_dim: _take_along_dim,
    # The tracer does not see `.data`, and would lose a write that goes through it.
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    Tensor.device.__get__: lambda _: CPU,
    Tensor.__deepcopy__: lambda tensor, _: tensor.clone(),
    Tensor.__format__: lambda *_: "(a tensor)",
    Tensor.cuda: lambda tensor, *_, **__: tensor,
}
