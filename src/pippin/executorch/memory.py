"""The values of one method of a saved program, laid out as its memory plan says."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type, stride_from_dim_order
from torch import Tensor

from pippin.errors import PippinError

# These hold the indices of their items, and -1 for None.
_INDEX_LISTS = (schema.IntList, schema.TensorList, schema.OptionalTensorList)


class Memory:
    """The layout matters: a view of fixed size has no instruction, only its base's address."""

    def __init__(self, file: Any, plan: Any) -> None:
        self._specs = [each.val for each in plan.values]
        self._arenas = [torch.zeros(n, dtype=torch.uint8) for n in plan.non_const_buffer_sizes]
        self._values = [self._first_value(spec, file) for spec in self._specs]

    def __getitem__(self, index: int) -> Any:
        spec = self._specs[index]
        if isinstance(spec, _INDEX_LISTS):
            return [None if item < 0 else self[item] for item in spec.items]
        return self._values[index]

    def __setitem__(self, index: int, value: Any) -> None:
        spec = self._specs[index]
        if isinstance(spec, schema.TensorList):
            for item, tensor in zip(spec.items, value, strict=True):
                self[item] = tensor
        elif isinstance(spec, schema.Tensor):
            self._values[index] = self._stored(spec, value)
        else:
            self._values[index] = value

    def fill(self, index: int, value: Tensor) -> None:
        """Stores a tensor's elements in their plain order, whatever order the plan expects."""
        self[index] = value
        stored = self._values[index]
        stored.as_strided((stored.numel(),), (1,)).copy_(value.flatten())

    def move(self, source: int, destination: int) -> None:
        self._values[destination] = self._values[source]

    def _first_value(self, spec: Any, file: Any) -> Any:
        if isinstance(spec, schema.Double):
            return float(spec.double_val)
        if not isinstance(spec, schema.Tensor):
            return next(iter(vars(spec).values()), None)
        if not spec.data_buffer_idx or 0 in spec.sizes:
            return self._place(spec, spec.sizes)
        buffers = file.mutable_data if spec.allocation_info else file.program.constant_buffer
        data = bytearray(buffers[spec.data_buffer_idx].storage)
        return self._stored(
            spec, _laid_out(torch.frombuffer(data, dtype=torch.uint8), spec, spec.sizes)
        )

    def _stored(self, spec: Any, tensor: Any) -> Tensor:
        shape = getattr(tensor, "shape", None)
        if shape is None or len(shape) != len(spec.sizes) or shape.numel() > math.prod(spec.sizes):
            given = type(tensor).__name__ if shape is None else f"shape {list(shape)}"
            raise PippinError(f"The program has room for shape {spec.sizes}, and got {given}.")
        return self._place(spec, shape).copy_(tensor.detach().clone())

    def _place(self, spec: Any, shape: Sequence[int]) -> Tensor:
        if (where := spec.allocation_info) is None or 0 in shape:
            return torch.zeros(tuple(shape), dtype=get_scalar_type(spec.scalar_type))
        return _laid_out(self._arenas[where.memory_id][where.memory_offset :], spec, shape)


def _laid_out(data: Tensor, spec: Any, shape: Sequence[int]) -> Tensor:
    dtype = get_scalar_type(spec.scalar_type)
    flat = data[: math.prod(shape) * dtype.itemsize].view(dtype)
    return flat.as_strided(tuple(shape), stride_from_dim_order(list(shape), spec.dim_order))
