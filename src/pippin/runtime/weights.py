"""Constants as tensors. Each is fetched when first used, and copies are kept within a budget."""

import mmap
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pippin.package.constant import Constant
from pippin.package.types import TensorType
from pippin.runtime.tensors import from_array, widened

KEEP_BYTES = 1 << 30
SMALL_ELEMENTS = 1 << 14

T = TypeVar("T")


class Store:
    """The weights of one loaded package, shared by its functions and threads."""

    def __init__(self, device: torch.device, keep_bytes: int, total_elements: int) -> None:
        self.device = device
        self.keeps_wide = 4 * total_elements <= keep_bytes
        """Whether fp32 copies of all weights fit. If not, a few would cost much and gain little."""
        self._room = keep_bytes
        self._lock = threading.Lock()
        self._weights: dict[Hashable, Weight] = {}

    def constant(self, constant: Constant) -> "Weight":
        return self.shared(constant, lambda: Stored(self, constant))

    def shared(self, key: Hashable, make: Callable[[], "Weight"]) -> "Weight":
        return self._weights.get(key) or self._weights.setdefault(key, make())

    def reserve(self, nbytes: int) -> bool:
        """Whether a copy of this size may be kept. An accelerator keeps them all."""
        with self._lock:
            fits = nbytes <= self._room or self.device.type != "cpu"
            self._room -= nbytes * fits
        return fits


class Weight:
    """A value that is the same in every prediction, with the forms that kernels want it in."""

    def __init__(self, store: Store, type: TensorType) -> None:
        self.store = store
        self.type = type
        self.small = (type.size or 0) <= SMALL_ELEMENTS
        self._forms: dict[Hashable, Any] = {}

    def fetch(self) -> Tensor:
        """The value, with no new copy kept."""
        raise NotImplementedError

    def tensor(self) -> Tensor:
        return self.form("tensor", self.fetch)

    def wide(self) -> Tensor:
        if (found := self._forms.get("wide")) is not None:
            return found
        if not (self.small or self.store.keeps_wide):
            return _widen(self.tensor())
        return self.form("wide", lambda: _widen(self.fetch()))

    def form(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, which has `nbytes`. It is kept if there is room."""
        if (found := self._forms.get(key)) is None:
            found = make()
            if self.small or self.store.reserve(found.nbytes):  # type: ignore[attr-defined]
                self._forms[key] = found
        return found


class Stored(Weight):
    def __init__(self, store: Store, constant: Constant) -> None:
        super().__init__(store, constant.type)
        self.constant = constant

    def fetch(self) -> Tensor:
        if (found := self._forms.get("tensor")) is not None:
            return found
        array = self.constant.array()
        tensor = from_array(array).to(self.store.device)
        if _is_mapped(array) and tensor.data_ptr() == array.ctypes.data:
            self._forms["tensor"] = tensor
        return tensor

    def tensor(self) -> Tensor:
        tensor = self.fetch()
        return self.form("tensor", lambda: tensor)


class Decoded(Weight):
    """A result of a `constexpr_*` op."""

    def __init__(
        self,
        store: Store,
        type: TensorType,
        op: str,
        operands: dict[str, Weight],
        decode: Callable[[], Tensor],
    ) -> None:
        super().__init__(store, type)
        self.op = op
        self.operands = operands
        self._decode = decode

    def fetch(self) -> Tensor:
        found = self._forms.get("tensor")
        return self._decode() if found is None else found


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(widened(tensor.dtype))


def _is_mapped(array: np.ndarray) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)
