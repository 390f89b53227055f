"""Constants as tensors. Each is fetched when first used, and copies are kept within a budget."""

import mmap
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pippin.package.constant import Constant
from pippin.package.program import Operation
from pippin.package.types import DType, TensorType
from pippin.runtime.packed import Packed
from pippin.runtime.tensors import from_array, held_as, widened

SMALL_ELEMENTS = 1 << 14


class Store:
    """The weights of one loaded package, shared by its functions and threads."""

    def __init__(
        self, device: torch.device, keep_bytes: int, round_fp16: bool, emulate: str | None = None
    ) -> None:
        self.device = device
        self.round_fp16 = round_fp16
        self.emulate = emulate
        self._room = keep_bytes
        self._lock = threading.Lock()
        self._weights: dict[Hashable, Weight] = {}
        self._packed: dict[Hashable, Packed | None] = {}

    def computed_as(self, dtype: DType) -> DType:
        return DType.FP32 if dtype is DType.FP16 and not self.round_fp16 else dtype

    def constant(self, constant: Constant) -> "Weight":
        def fetch() -> tuple[Tensor, bool]:
            array = constant.array()
            tensor = from_array(array).to(self.device)
            if self.computed_as(constant.dtype) is not constant.dtype:
                tensor = tensor.float()
            return tensor, _is_mapped(array) and tensor.data_ptr() == array.ctypes.data

        if constant not in self._weights:
            self._weights[constant] = Weight(self, constant.type, fetch)
        return self._weights[constant]

    def decoded(self, key: Hashable, type: TensorType, decode: Callable[[], Tensor]) -> "Weight":
        """A result of a `constexpr_*` op. Functions that decode the same data give one key."""
        return self._weights.setdefault(key, Weight(self, type, lambda: (decode(), False)))

    def packed(self, key: Hashable, operation: Operation) -> Packed | None:
        """The result of such an op in a form that needs no decoding, if it has one."""
        if key not in self._packed and self.device.type == "cpu":
            dtype = held_as(self.computed_as(operation.outputs[0].tensor.dtype))
            self._packed[key] = Packed.of(operation, dtype)
        return self._packed.get(key)

    def forget(self) -> None:
        """Frees the copies now. Weights sit in cycles, which Python collects only rarely."""
        for weight in self._weights.values():
            weight.forget()
        for packed in filter(None, self._packed.values()):
            packed.forget()

    def reserve(self, nbytes: int) -> bool:
        """Whether a copy of this size may be kept. An accelerator keeps them all."""
        with self._lock:
            fits = nbytes <= self._room or self.device.type != "cpu"
            self._room -= nbytes * fits
        return fits


class Weight:
    """A value that is the same in every prediction."""

    def __init__(
        self, store: Store, type: TensorType, fetch: Callable[[], tuple[Tensor, bool]]
    ) -> None:
        """`fetch` gives the value, and whether it is a view of a file and so free to keep."""
        self.small = (type.size or 0) <= SMALL_ELEMENTS
        self._store = store
        self._fetch = fetch
        self._kept: Tensor | None = None

    def tensor(self) -> Tensor:
        if self._kept is not None:
            return self._kept
        tensor, mapped = self._fetch()
        if mapped or self.small or self._store.reserve(tensor.nbytes):
            self._kept = tensor
        return tensor

    def forget(self) -> None:
        self._kept = None

    def wide(self) -> Tensor:
        tensor = self.tensor()
        return tensor.to(widened(tensor.dtype))

    def once(self) -> Tensor:
        """The value, for a use that will not recur."""
        return self._fetch()[0] if self._kept is None else self._kept


def _is_mapped(array: np.ndarray) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)
