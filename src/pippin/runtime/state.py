"""The tensors that a package keeps between predictions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pippin.errors import PippinError
from pippin.package.interface import Feature
from pippin.runtime.features import closest, to_array, to_tensor
from pippin.runtime.tensors import held_as, mapped_zeros, within_limit


class State(ABC):
    """Like coremltools' `MLState`. It starts at zero, and serves one prediction at a time."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self.features = features

    def read_state(self, name: str) -> np.ndarray:
        """A copy of one state's value."""
        return to_array(self._read(self._feature(name)))

    def write_state(self, name: str, value: Any) -> None:
        feature = self._feature(name)
        tensor = to_tensor(value, feature)
        if tensor.shape != feature.shape:
            raise PippinError(
                f"State {name!r} has shape {feature.shape}, and was given {tuple(tensor.shape)}."
            )
        self._write(feature, tensor)

    def copy_from(self, other: "State") -> None:
        """Takes all the values of another state of the same package."""
        for feature in self.features.values():
            self._write(feature, other._read(feature))

    def _feature(self, name: str) -> Feature:
        if name not in self.features:
            raise PippinError(
                f"There is no state {name!r}. The states are {list(self.features)}."
                + closest(name, self.features)
            )
        return self.features[name]

    def _fitting(self, wanted: Feature) -> Feature:
        """The state that a function declares, which must have been made the same."""
        feature = self._feature(wanted.name)
        if (feature.shape, feature.dtype) != (wanted.shape, wanted.dtype):
            raise PippinError(
                f"State {wanted.name!r} was made as {feature.dtype} {feature.shape}, and this"
                f" function needs {wanted.dtype} {wanted.shape}. Make a state with this function."
            )
        return feature

    @abstractmethod
    def _read(self, feature: Feature) -> Tensor: ...

    @abstractmethod
    def _write(self, feature: Feature, value: Tensor) -> None: ...


@dataclass(slots=True)
class Cell:
    """One state. Its tensor shares memory with nothing outside a running prediction."""

    value: Tensor

    def write(self, value: Tensor) -> None:
        if value is not self.value:
            self.value = value.clone(memory_format=torch.contiguous_format)


class PortableState(State):
    def __init__(self, features: Mapping[str, Feature], device: torch.device) -> None:
        super().__init__(features)
        self.device = device
        self._cells: dict[str, Cell] = {}

    def cell(self, wanted: Feature) -> Cell:
        feature = self._fitting(wanted)
        if wanted.name not in self._cells:
            try:
                shape = within_limit(feature.shape)
            except ValueError as error:
                raise PippinError(f"State {wanted.name!r}: {error}.") from None
            self._cells[wanted.name] = Cell(
                mapped_zeros(shape, held_as(feature.dtype), self.device)
            )
        return self._cells[wanted.name]

    @torch.inference_mode()
    def _read(self, feature: Feature) -> Tensor:
        return self.cell(feature).value.clone()

    @torch.inference_mode()
    def _write(self, feature: Feature, value: Tensor) -> None:
        self.cell(feature).write(value.to(self.device))
