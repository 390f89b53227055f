"""Python's own functions on numbers, in forms that leave sizes and `item()` symbolic."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pippin.capture.nodes import SYMBOLIC
from pippin.capture.trace.internals import FakeTensor, dynamo_builtins, tensor_min_max
from pippin.isolation import patched_in_this_thread

_SQRT = math.sqrt


class _NumberType(type):
    """The type of the stand-ins for `int` and `float`, which must still serve as types."""

    plain: type

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        number = args[0].item() if len(args) == 1 and isinstance(args[0], Tensor) else None
        number = args[0] if number is None and len(args) == 1 else number
        if isinstance(number, torch.SymBool):
            number = torch.sym_ite(number, 1, 0)
        if isinstance(number, SYMBOLIC):
            return torch.sym_int(number) if cls.plain is int else torch.sym_float(number)
        return cls.plain(*args, **kwargs)

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, (cls.plain, torch.SymInt if cls.plain is int else torch.SymFloat))

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.plain)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain

    def __hash__(cls) -> int:
        return hash(cls.plain)


@contextmanager
def flexible_builtins(callers: Mapping[tuple[int, str], dict[str, Any]]) -> Iterator[None]:
    """Patches the builtins that would fix a symbolic number.

    All code calls `len`, `int` and `float`, so only the globals in `callers` get others.
    """
    with (
        _shadowed((names, name, SYMBOLIC_BUILTINS[name]) for (_, name), names in callers.items()),
        # Dynamo, which traces the branches of `torch.cond`, takes what is not `max` for `min`.
        _shadowed([(vars(dynamo_builtins), "max", max), (vars(dynamo_builtins), "min", min)]),
        patched_in_this_thread(builtins, "max", _extreme(max, torch.maximum)),
        patched_in_this_thread(builtins, "min", _extreme(min, torch.minimum)),
        patched_in_this_thread(math, "pow", _for_sizes(math.pow, operator.pow)),
        patched_in_this_thread(math, "sqrt", _for_sizes(math.sqrt, _sqrt)),
        patched_in_this_thread(FakeTensor, "tolist", _tolist),
    ):
        yield


@contextmanager
def _shadowed(entries: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    changed = [(names, name, item) for names, name, item in entries if name not in names]
    for names, name, item in changed:
        names[name] = item
    try:
        yield
    finally:
        for names, name, _ in changed:
            del names[name]


def _extreme(plain: Callable[..., Any], of_tensors: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(tensor_min_max, real_callable=plain, tensor_callable=of_tensors)


def _for_sizes(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        return (symbolic if any(isinstance(x, (*SYMBOLIC, Tensor)) for x in args) else plain)(*args)

    return function


def _sqrt(x: Any) -> Any:
    return torch.sym_sqrt(torch.sym_float(x)) if isinstance(x, SYMBOLIC) else _SQRT(x)


def _tolist(tensor: Tensor) -> Any:
    """Reads by `item()`, which the recorder sees. PyTorch 2.16 reads in C++, behind its back."""
    return [_tolist(each) for each in tensor] if tensor.ndim else tensor.item()


def _len(item: Any) -> int:
    return item.shape[0] if isinstance(item, Tensor) and item.ndim else len(item)


SYMBOLIC_BUILTINS: dict[str, Any] = {"len": _len} | {
    kind.__name__: _NumberType(kind.__name__, (kind,), {"plain": kind, "dtype": np.dtype(kind)})
    for kind in (int, float)
}
