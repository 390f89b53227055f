"""Pooling whose window is the whole input, at a flexible size. Export would fix that size."""

from collections.abc import Callable
from typing import Any

from torch import SymInt, Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pippin.capture.trace.internals import statically_known_true

_ADAPTIVE = {
    getattr(functional, name): (axes, getattr(functional, f"adaptive_{name}"))
    for axes in (1, 2, 3)
    for name in (f"avg_pool{axes}d", f"max_pool{axes}d")
}


class GlobalPooling(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A seventh argument is a divisor, or asks for indices.
        if func in _ADAPTIVE and 0 < len(args) < 7:
            axes, adaptive = _ADAPTIVE[func]
            if _is_global(axes, *args[:4], **kwargs):
                return adaptive(args[0], 1)
        return func(*args, **kwargs)


def _is_global(
    axes: int, x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, **others: Any
) -> bool:
    window = list(kernel_size) if isinstance(kernel_size, list | tuple) else [kernel_size] * axes
    return (
        any(isinstance(size, SymInt) for size in window)
        and len(window) == axes
        and all(statically_known_true(x.shape[i] == size) for i, size in enumerate(window, -axes))
        and not (any(padding) if isinstance(padding, list | tuple) else padding)
        and not others.get("divisor_override")
    )
