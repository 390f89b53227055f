"""Weights that are views of mapped files, and occupy memory only while they are being read."""

import mmap
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_FIRST_ADDRESS: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
HALVES = (torch.bfloat16, torch.float16)


def map_file(path: Path) -> torch.Tensor:
    """The bytes of a file. They must not be written to: `release` would undo the change."""
    with path.open("rb") as file:
        return _as_tensor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def release(tensor: torch.Tensor) -> None:
    """Give back the memory that reading `tensor` took. It stays valid, and can be read again.

    Does nothing to a tensor that is not a view of a file mapped by this module.
    """
    if tensor.numel() == 0 or not hasattr(mmap, "MADV_DONTNEED"):
        return
    for mapping, first in list(_FIRST_ADDRESS.items()):
        start = tensor.data_ptr() - first
        if 0 <= start < len(mapping):
            span = 1 + sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            slack = start % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_DONTNEED, start - slack, slack + span * tensor.element_size())


def _as_tensor(mapping: mmap.mmap) -> torch.Tensor:
    data = torch.frombuffer(mapping, dtype=torch.uint8)
    _FIRST_ADDRESS[mapping] = data.data_ptr()
    return data


def _scratch(size: int) -> torch.Tensor:
    """Bytes in a temporary file. What is written to them survives `release`."""
    with tempfile.TemporaryFile() as file:
        # Written rather than truncated, so that a full disk is an error and not a bus fault.
        for _ in range(0, size, 1 << 20):
            file.write(bytes(1 << 20))
        file.flush()
        return _as_tensor(mmap.mmap(file.fileno(), size))


def copies_on_disk(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Float32 copies that may be written to."""
    counts = [weight.numel() for weight in weights]
    pieces = _scratch(4 * sum(counts)).view(torch.float32).split(counts)
    copies = [piece.view(weight.shape) for piece, weight in zip(pieces, weights, strict=True)]
    for target, weight in zip(copies, weights, strict=True):
        release(target.copy_(weight.detach()))
        release(weight)
    # Through NumPy, so that each has a storage of its own, and none looks like a view of another.
    return [torch.from_numpy(each.numpy()) for each in copies]


class JoinOnDisk(TorchFunctionMode):
    """Puts the results of `stack` and `cat` in temporary files, as when experts are merged."""

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.stack, torch.cat) or "out" in kwargs:
            return func(*args, **kwargs)
        pieces, *rest = args
        if (
            any(piece.is_meta for piece in pieces)
            or sum(piece.nbytes for piece in pieces) < 1 << 20
        ):
            return func(*args, **kwargs)
        like = func([piece.to("meta") for piece in pieces], *rest, **kwargs)
        joined = func(*args, **kwargs, out=_scratch(like.nbytes).view(like.dtype).view(like.shape))
        for tensor in (*pieces, joined):
            release(tensor)
        return joined


class InFloat32(TorchDispatchMode):
    """Runs a model as if it had been cast to float32, widening one weight at a time."""

    def __enter__(self) -> Any:
        self._convolutions = _WideConvolutions().__enter__()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._convolutions.__exit__(*details)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        if func is torch.ops.aten.embedding.default:
            result = _widen(func(*args, **kwargs))
        else:
            result = func(*tree_map(_widen, args), **tree_map(_widen, kwargs))
        for argument in tree_leaves(args):
            if isinstance(argument, torch.Tensor):
                release(argument)
        return result


class _WideConvolutions(TorchFunctionMode):
    """A convolution compares the dtypes of its input and bias before a dispatch mode sees it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv1d, torch.conv2d, torch.conv3d):
            args, kwargs = tree_map(_widen, (args, kwargs))
        return func(*args, **kwargs or {})


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in HALVES:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
