"""Lists of tensors. Like tensors they are values: a write gives a new list."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pippin.package.types import DType
from pippin.runtime.ops.registry import op
from pippin.runtime.tensors import held_as, within_limit


@dataclass(frozen=True)
class TensorList:
    """The first `version` entries of a log of writes.

    A list and those made from it share the log, so that a loop which fills one takes linear time.
    """

    length: int
    grows: bool
    blank: Tensor | None
    """What an element holds until it is written, if its shape is known."""
    version: int = 0
    log: list[tuple[int, Tensor]] = field(default_factory=list)
    latest: dict[int, Tensor] = field(default_factory=dict)
    """The elements at the end of the log."""

    def read(self, index: int) -> Tensor:
        self._require(index, self.length)
        if (element := self._at_end().latest.get(index, self.blank)) is None:
            raise ValueError(f"element {index} of the list has not been written")
        return element

    def write(self, index: int, value: Tensor) -> "TensorList":
        self._require(index, index + 1 if self.grows else self.length)
        if self.blank is not None and value.shape != self.blank.shape:
            raise ValueError(
                f"elements have shape {tuple(self.blank.shape)}, not {tuple(value.shape)}"
            )
        own = self._at_end()
        own.log.append((index, value))
        own.latest[index] = value
        return replace(own, length=max(self.length, index + 1), version=self.version + 1)

    def _at_end(self) -> "TensorList":
        if self.version == len(self.log):
            return self
        log = self.log[: self.version]
        return replace(self, log=log, latest=dict(log))

    def _require(self, index: int, length: int) -> None:
        if not 0 <= index < length:
            raise ValueError(f"index {index} is out of range for a list of {self.length}")


@op()
def make_list(
    elem_shape: tuple[int | str, ...],
    device: torch.device,
    init_length: int = 1,
    dynamic_length: bool = True,
    dtype: str = "fp32",
) -> TensorList:
    sizes = [size for size in elem_shape if isinstance(size, int)]
    zero = torch.zeros((), dtype=held_as(DType(dtype)), device=device)
    blank = zero.expand(within_limit(sizes)) if len(sizes) == len(elem_shape) else None
    return TensorList(init_length, dynamic_length, blank)


@op()
def list_length(ls: TensorList, device: torch.device) -> Tensor:
    return torch.tensor(ls.length, device=device)


@op()
def list_read(ls: TensorList, index: int) -> Tensor:
    return ls.read(index)


@op()
def list_write(ls: TensorList, index: int, value: Tensor) -> TensorList:
    return ls.write(index, value)


@op()
def list_gather(ls: TensorList, indices: list[int]) -> Tensor:
    return torch.stack([ls.read(index) for index in indices])


@op()
def list_scatter(ls: TensorList, indices: list[int], value: Tensor) -> TensorList:
    for index, element in zip(indices, value, strict=True):
        ls = ls.write(index, element)
    return ls
