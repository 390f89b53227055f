"""Constant tensors, whose data is not touched until someone asks for it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from pippin.package import bits
from pippin.package.types import DType, TensorType

CHUNK_ELEMENTS = 1 << 20


class Constant(ABC):
    """A tensor fixed at conversion time. Ops that hold the same object share one stored copy."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], name: str = "") -> None:
        self.dtype = dtype
        self.shape = shape
        self.name = name
        """A parameter's path, or the name of a `const` op. Not unique, and may be empty."""

    @abstractmethod
    def array(self) -> np.ndarray:
        """All of the data, as `dtype.numpy`. It may be a view of a file: never write to it."""

    def chunks(self) -> Iterator[np.ndarray]:
        """The data in bounded pieces, cut along the first axis, for streaming."""
        whole = np.atleast_1d(self.array())
        for rows in self.row_ranges():
            yield whole[rows]

    def packed(self) -> np.ndarray:
        """The bytes as the weights file stores them: a flat uint8 array."""
        return self._pack(self.array())

    def packed_chunks(self) -> Iterator[np.ndarray]:
        """The bytes of `packed`, in bounded pieces."""
        left_over = np.empty(0, self.dtype.numpy)
        for chunk in self.chunks():
            for piece in _flat_pieces(chunk):
                if self.dtype.bits < 8:
                    piece = np.concatenate([left_over, piece]) if left_over.size else piece
                    piece, left_over = np.split(piece, [piece.size - piece.size % bits.GROUP])
                yield self._pack(piece)
        if left_over.size:
            yield self._pack(left_over)

    def release(self) -> None:  # noqa: B027
        """Give back the memory that reading the data took, if a file can supply it again."""

    def _pack(self, elements: np.ndarray) -> np.ndarray:
        flat = np.ascontiguousarray(elements, self.dtype.numpy).reshape(-1)
        return bits.pack(flat, self.dtype) if self.dtype.bits < 8 else flat.view(np.uint8)

    def row_ranges(self) -> Iterator[slice]:
        rows = self.shape[0] if self.shape else 1
        step = max(1, CHUNK_ELEMENTS // max(1, math.prod(self.shape[1:])))
        for start in range(0, rows, step):
            yield slice(start, min(start + step, rows))

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in the weights file."""
        return (self.size * self.dtype.bits + 7) // 8

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.type}>"


class ArrayConstant(Constant):
    """A constant held in memory."""

    def __init__(self, data: npt.ArrayLike, dtype: DType | None = None, name: str = "") -> None:
        self._array = np.asarray(data, dtype=dtype.numpy if dtype else None)
        super().__init__(dtype or DType.of(self._array.dtype), self._array.shape, name)

    def array(self) -> np.ndarray:
        return self._array


def _flat_pieces(chunk: np.ndarray) -> Iterator[np.ndarray]:
    """Flatten in bounded steps: one row of a broadcast or transposed chunk can be huge."""
    if chunk.size <= CHUNK_ELEMENTS or chunk.flags.c_contiguous:
        yield chunk.reshape(-1)
    elif len(chunk) == 1:
        yield from _flat_pieces(chunk[0])
    else:
        for half in np.array_split(chunk, 2):
            yield from _flat_pieces(half)
