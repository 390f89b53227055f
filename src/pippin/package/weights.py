"""The weights file: a header, then a record and its data for each blob, all 64-byte aligned."""

import hashlib
import math
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pippin.errors import PippinError
from pippin.package import bits
from pippin.package.constant import CHUNK_ELEMENTS, Constant
from pippin.package.limits import damaged
from pippin.package.types import DType

CODES = {
    DType.FP16: 1,
    DType.FP32: 2,
    DType.UINT8: 3,
    DType.INT8: 4,
    DType.INT16: 6,
    DType.UINT16: 7,
    DType.INT4: 8,
    DType.UINT1: 9,
    DType.UINT2: 10,
    DType.UINT4: 11,
    DType.UINT3: 12,
    DType.UINT6: 13,
    DType.INT32: 14,
    DType.UINT32: 15,
}

LARGEST_FILE = 1 << 31
"""A weights file of this size keeps the whole model off the Neural Engine."""
_ALIGNMENT = 64
_VERSION = 2
_SENTINEL = 0xDEADBEEF
_HEADER = struct.Struct("<II56x")  # blob count, version
_RECORD = struct.Struct("<IIQQQ32x")  # sentinel, dtype, bytes, data offset, unused bits
_PIECE_BYTES = 4 * CHUNK_ELEMENTS
_SAMPLE_BYTES = 512
_MAP_NORESERVE = 0x4000

_OPEN: "weakref.WeakSet[WeightsFile]" = weakref.WeakSet()


def close_within(folder: Path) -> None:
    """Closes the weights files in a folder. Their constants cannot be read after."""
    for file in list(_OPEN):
        if file.path.is_relative_to(folder):
            file.close()


class WeightsFile:
    """An open weights file. It is mapped when some data is first asked for."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self.path = path
        _OPEN.add(self)
        self._size = os.fstat(self._file.fileno()).st_size
        _, version = self._fields(_HEADER, 0)
        if version != _VERSION:
            raise damaged(f"the weights file has version {version}, not {_VERSION}")

    def constant(self, offset: int, dtype: DType, shape: tuple[int, ...], name: str) -> Constant:
        """The blob whose record is at `offset`, which must be what the program says it is."""
        sentinel, code, size, start, _ = self._fields(_RECORD, offset)
        if sentinel != _SENTINEL or start < offset + _RECORD.size or start % _ALIGNMENT:
            raise damaged(f"the weights file has no blob at offset {offset:,}")
        constant = MappedConstant(self, offset, start, dtype, shape, name)
        if code != CODES.get(dtype) or size != constant.nbytes:
            raise damaged(f"the blob at offset {offset:,} is not of type {constant.type}")
        self._require(start + size)
        return constant

    def close(self) -> None:
        self._file.close()
        # A view that is still in use keeps the mapping.
        with suppress(BufferError):
            if "_mapping" in vars(self):
                self._mapping.close()

    def view(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self._mapping, np.uint8, stop - start, start)

    def release(self, start: int, stop: int) -> None:
        """Drop these pages from resident memory. Views stay valid: the file supplies them again."""
        if sys.platform != "win32" and start < stop:
            # The kernel maps pages around each one that is touched, so look back a little too.
            start = max(0, start - _PIECE_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)

    @cached_property
    def _mapping(self) -> mmap.mmap:
        # Copy-on-write, because PyTorch warns about arrays that are read-only.
        if sys.platform == "linux":
            # Unless told not to reserve memory, Linux refuses a file that is larger than memory.
            return mmap.mmap(self._file.fileno(), self._size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return mmap.mmap(self._file.fileno(), self._size, access=mmap.ACCESS_COPY)

    def _fields(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        self._require(offset + layout.size)
        self._file.seek(offset)
        return layout.unpack(self._file.read(layout.size))

    def _require(self, size: int) -> None:
        if size > self._size:
            raise damaged(
                f"the weights file has {self._size:,} bytes, and the program needs {size:,} or more"
            )


class MappedConstant(Constant):
    """A blob of a weights file."""

    def __init__(
        self,
        file: WeightsFile,
        offset: int,
        start: int,
        dtype: DType,
        shape: tuple[int, ...],
        name: str,
    ) -> None:
        super().__init__(dtype, shape, name)
        self._file = file
        self._start = start
        self.offset = offset
        """Of its record, by which a program refers to it."""

    def array(self) -> np.ndarray:
        return self._elements(0, self.size).reshape(self.shape)

    def packed(self) -> np.ndarray:
        return self._file.view(self._start, self._start + self.nbytes)

    def chunks(self) -> Iterator[np.ndarray]:
        row = math.prod(self.shape[1:])
        for rows in self.row_ranges():
            first, stop = rows.start * row, rows.stop * row
            yield self._elements(first, stop).reshape(rows.stop - rows.start, *self.shape[1:])
            self._file.release(*self._span(first, stop))

    def packed_chunks(self) -> Iterator[np.ndarray]:
        end = self._start + self.nbytes
        for start in range(self._start, end, _PIECE_BYTES):
            stop = min(start + _PIECE_BYTES, end)
            yield self._file.view(start, stop)
            self._file.release(start, stop)

    def release(self) -> None:
        self._file.release(self._start, self._start + self.nbytes)

    def _elements(self, first: int, stop: int) -> np.ndarray:
        if self.dtype.bits >= 8:
            return self._file.view(*self._span(first, stop)).view(self.dtype.numpy)
        aligned = first - first % bits.GROUP
        packed = self._file.view(*self._span(aligned, stop))
        return bits.unpack(packed, self.dtype, stop - aligned)[first - aligned :]

    def _span(self, first: int, stop: int) -> tuple[int, int]:
        width = self.dtype.bits
        return self._start + first * width // 8, self._start + (stop * width + 7) // 8


class AbsentConstant(Constant):
    """A blob of a bare specification, which comes without its weights file."""

    def array(self) -> np.ndarray:
        raise PippinError(
            "This is a specification without its weights. Use the .mlpackage that it came from."
        )


Place = tuple[int, int]
"""The number of a weights file, and the offset of a record in it."""


class WeightsWriter:
    """Streams constants into new weights files, and keeps one copy of equal ones.

    `new_file` opens the file of a number. Those after the first may be left with no constant.
    """

    def __init__(self, new_file: Callable[[int], BinaryIO], advance: Callable[[int], None]) -> None:
        self._new_file = new_file
        self._files = [new_file(0)]
        self._advance = advance
        self._count = 0
        self._end = _HEADER.size
        self._first_by_sample: dict[tuple, Place] = {}
        self._by_digest: dict[tuple, Place] = {}
        self._digested: set[Place] = set()

    def add(self, constant: Constant) -> Place:
        size = constant.nbytes
        if self._count and self._end + _ALIGNMENT + _RECORD.size + size >= LARGEST_FILE:
            self.finish()
            self._files.append(self._new_file(len(self._files)))
            self._count, self._end = 0, _HEADER.size
        file, offset = self._files[-1], self._end + -self._end % _ALIGNMENT
        start = offset + _RECORD.size
        unused_bits = -constant.size * constant.dtype.bits % 8
        file.seek(self._end)
        file.write(bytes(offset - self._end))
        file.write(_RECORD.pack(_SENTINEL, CODES[constant.dtype], size, start, unused_bits))
        for piece in constant.packed_chunks():
            self._advance(file.write(piece.data))
        assert file.tell() == start + size, f"{constant} gave the wrong amount of data"

        # Looking for a twin afterwards means that no constant is computed twice.
        place = len(self._files) - 1, offset
        first = self._first_equal(constant, place)
        if first == place:
            self._end = start + size
            self._count += 1
        return first

    def finish(self) -> None:
        file = self._files[-1]
        file.truncate(self._end)
        file.seek(0)
        file.write(_HEADER.pack(self._count, _VERSION))

    def _first_equal(self, constant: Constant, place: Place) -> Place:
        """Blobs are told apart by a small sample; only those that it confuses are read in full."""
        size = constant.nbytes
        length = min(size, _SAMPLE_BYTES)
        starts = {0, (size - length) // 2, size - length}
        sample = hash(b"".join(self._data(place, start, length) for start in sorted(starts)))
        first = self._first_by_sample.setdefault((constant.type, sample), place)
        if first == place:
            return place
        if first not in self._digested:
            self._digested.add(first)
            self._by_digest[constant.type, self._digest(first, size)] = first
        return self._by_digest.setdefault((constant.type, self._digest(place, size)), place)

    def _digest(self, place: Place, size: int) -> bytes:
        digest = hashlib.sha256()
        for start in range(0, size, _PIECE_BYTES):
            digest.update(self._data(place, start, min(_PIECE_BYTES, size - start)))
        return digest.digest()

    def _data(self, place: Place, start: int, length: int) -> bytes:
        file = self._files[place[0]]
        file.seek(place[1] + _RECORD.size + start)
        return file.read(length)
