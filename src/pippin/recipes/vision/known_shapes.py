"""Gives static shapes to ops whose sizes depend on values, where those values are constants."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pippin.capture.trace.internals import DisableTorchFunction, no_dispatch

_SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "bincount"}
_FACTORIES = {"arange", "linspace", "zeros", "ones", "full", "empty"}
_SIZED_BY_SCALARS = _FACTORIES | {
    *("view", "reshape", "expand", "repeat", "split", "narrow", "interpolate", "pad"),
}


class KnownShapes(TorchFunctionMode):
    """For use while a model is traced. It is refused if such values depend on the inputs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _SIZED_BY_VALUES or (name == "where" and len(args) == 1 and not kwargs):
            return _computed_now(func, args[0], *args[1:], **kwargs)
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if name == "__getitem__" and _keeps_all(index):
                return args[0].clone()
            args = args[0], tuple(each for item in index for each in _as_positions(item)), *args[2:]
        elif name == "repeat_interleave":
            repeats = kwargs.get("repeats", args[min(1, len(args) - 1)])
            if isinstance(repeats, Tensor) and repeats.numel() > 1:
                kwargs["output_size"] = sum(repeats.tolist())
            elif isinstance(repeats, Tensor) and len(args) > 1:
                args = args[0], int(repeats), *args[2:]
        elif name in _SIZED_BY_SCALARS:
            subjects = int(name not in _FACTORIES)
            args = *args[:subjects], *_as_numbers(args[subjects:])
            kwargs = {key: _as_numbers(x) for key, x in kwargs.items()}
        return func(*args, **kwargs)


def _computed_now(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    values = tensor.numpy().copy()
    with DisableTorchFunction(), no_dispatch():
        return func(torch.from_numpy(values), *args, **kwargs)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool and item.ndim > 0


def _keeps_all(index: tuple[Any, ...]) -> bool:
    return len(index) == 1 and _is_mask(index[0]) and index[0].ndim == 1 and bool(index[0].all())


def _as_positions(item: Any) -> tuple[Any, ...]:
    if isinstance(item, slice):
        return (slice(*_as_numbers((item.start, item.stop, item.step))),)
    if _is_mask(item):
        return _computed_now(lambda x: tuple(y.clone() for y in x.nonzero(as_tuple=True)), item)
    return (item,)


def _as_numbers(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_as_numbers, item))
    is_size = isinstance(item, Tensor) and item.ndim == 0 and not item.is_floating_point()
    return item.item() if is_size else item
