"""Everyday PyTorch that its tracer stumbles on, each in a form that it can follow."""

import builtins
import functools
import math
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from pippin.capture import nesting
from pippin.capture.nodes import SYMBOLIC
from pippin.capture.origins import calling_frame
from pippin.capture.trace.assumptions import Assumptions
from pippin.capture.trace.handlers import passing_truth
from pippin.capture.trace.internals import (
    GuardOnDataDependentSymNode,
    detect_is_causal_mask,
    dynamo_builtins,
    refs,
    tensor_min_max,
)
from pippin.isolation import patched_in_this_thread

CPU = torch.device("cpu")
_SQRT = math.sqrt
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


@contextmanager
def flexible_builtins(len_callers: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Patches `len`, `max`, `min`, `pow` and `sqrt` so that flexible sizes stay symbolic.

    All code calls `len`, so only the globals in `len_callers` get another.
    """
    with (
        _shadowed(len_callers, "len", _len),
        # Dynamo, which traces the branches of `torch.cond`, takes what is not `max` for `min`.
        _shadowed([vars(dynamo_builtins)], "max", max),
        _shadowed([vars(dynamo_builtins)], "min", min),
        patched_in_this_thread(builtins, "max", _extreme(max, torch.maximum)),
        patched_in_this_thread(builtins, "min", _extreme(min, torch.minimum)),
        patched_in_this_thread(math, "pow", _for_sizes(math.pow, operator.pow)),
        patched_in_this_thread(math, "sqrt", _for_sizes(math.sqrt, _sqrt)),
    ):
        yield


@contextmanager
def _shadowed(namespaces: Iterable[dict[str, Any]], name: str, item: Any) -> Iterator[None]:
    changed = [names for names in namespaces if name not in names]
    for names in changed:
        names[name] = item
    try:
        yield
    finally:
        for names in changed:
            del names[name]


def _extreme(plain: Callable[..., Any], of_tensors: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(tensor_min_max, real_callable=plain, tensor_callable=of_tensors)


def _for_sizes(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        return (symbolic if any(isinstance(x, (*SYMBOLIC, Tensor)) for x in args) else plain)(*args)

    return function


def _sqrt(x: Any) -> Any:
    return torch.sym_sqrt(torch.sym_float(x)) if isinstance(x, SYMBOLIC) else _SQRT(x)


def _len(item: Any) -> int:
    return item.shape[0] if isinstance(item, Tensor) and item.ndim else len(item)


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
        return bool(tensor)
    except GuardOnDataDependentSymNode:
        if any(frame.f_code is _DETECTS_CAUSAL for frame, _ in traceback.walk_stack(None)):
            return False  # Only a hint. Without it, attention uses the mask itself.
        if (passing := passing_truth(calling_frame())) is None:
            raise
    if assumptions.should_raise(is_explicit=True):
        return not passing
    torch._assert_async(tensor if passing else tensor.logical_not())
    return passing


def _lists_tensors(data: Any) -> bool:
    return isinstance(data, list | tuple) and any(map(torch.is_tensor, nesting.leaves(data)))


def _from_tensors(data: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """`torch.tensor` of a list with tensors in it, each of which counts as a number."""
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
