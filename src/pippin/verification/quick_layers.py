"""Has PyTorch's reference compute its large linear layers as fast as the portable runtime does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pippin.capture.trace.internals import no_dispatch, peek_interpreter_stack
from pippin.isolation import patched_in_this_thread
from pippin.runtime.products import project
from pippin.sources.mapping import release

_LEAST_WEIGHTS = 1 << 16


@contextmanager
def quick_layers() -> Iterator[None]:
    """Sums are still in float32, and a narrow weight is widened in pieces, not whole.

    Dispatch modes do not see those layers.
    """
    original = F.linear

    def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
        if not _is_ordinary(input, weight, bias):
            return original(input, weight, bias)
        with no_dispatch():
            result = project(input, weight, bias)
        release(weight)
        return result

    with patched_in_this_thread(F, "linear", linear):
        yield


def _is_ordinary(x: Any, weight: Any, bias: Any) -> bool:
    given = [x, weight] if bias is None else [x, weight, bias]
    return (
        all(type(each) in (Tensor, nn.Parameter) and _is_dense(each) for each in given)
        and x.dtype is torch.float32
        and weight.ndim == 2
        and weight.numel() >= _LEAST_WEIGHTS
        and (bias is None or bias.shape == weight.shape[:1])
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not torch.compiler.is_compiling()
        and peek_interpreter_stack() is None
    )


def _is_dense(x: Tensor) -> bool:
    return x.is_cpu and x.layout is torch.strided and not x.is_nested and x.is_floating_point()
