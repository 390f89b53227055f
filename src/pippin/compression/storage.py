"""Keep data out of memory: in a temporary file, or not computed until it is asked for."""

import errno
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from pippin.errors import PippinError
from pippin.package.constant import Constant
from pippin.package.types import DType

Stored = Callable[[], torch.Tensor]


class Scratch:
    """A nameless temporary file of tensors, which lasts as long as any of them is in use."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def store(self, tensor: torch.Tensor) -> Stored:
        """Write a tensor, and return what reads it back."""
        start = self._file.seek(0, os.SEEK_END)
        shape, dtype = tensor.shape, tensor.dtype
        try:
            self._file.write(_bytes(tensor.contiguous()))
            self._file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise PippinError(
                f"Compression needs more room in {tempfile.gettempdir()}. Free some, or set TMPDIR."
            ) from None

        def load() -> torch.Tensor:
            loaded = torch.empty(shape, dtype=dtype)
            self._file.seek(start)
            self._file.readinto(_bytes(loaded))
            return loaded

        return load


class DerivedConstant(Constant):
    """A constant whose pieces are computed each time that they are asked for."""

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        pieces: Callable[[], Iterable[np.ndarray]],
        name: str = "",
    ) -> None:
        super().__init__(dtype, shape, name)
        self._pieces = pieces

    def array(self) -> np.ndarray:
        return np.concatenate(list(self._pieces()))

    def chunks(self) -> Iterator[np.ndarray]:
        return iter(self._pieces())


def spooled(constant: Constant, scratch: Scratch) -> Constant:
    """Computed once, for a constant that will be read many times."""
    stored = [scratch.store(torch.from_numpy(piece)) for piece in constant.chunks()]
    return DerivedConstant(
        constant.dtype, constant.shape, lambda: (each().numpy() for each in stored), constant.name
    )


def flattened(constant: Constant) -> Constant:
    return DerivedConstant(constant.dtype, (constant.size,), lambda: [constant.array().ravel()])


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
