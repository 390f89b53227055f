"""The types of values in an ML Program, and the OS releases that define them."""

import math
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import get_args

import numpy as np

from pippin.errors import require_choice
from pippin.options import TargetName

MAX_RANK = 5
"""Those that Pippin converts for."""


class Target(IntEnum):
    """The lowest OS that a package needs. The value is its `specificationVersion`."""

    IOS15 = 6
    IOS16 = 7
    IOS17 = 8
    IOS18 = 9
    IOS26 = 10

    @property
    def opset(self) -> str:
        return f"CoreML{self.value - 1}"

    @property
    def ios(self) -> int:
        return int(self.name.removeprefix("IOS"))

    @property
    def macos(self) -> int:
        return self.ios if self.ios >= 26 else self.ios - 3

    @property
    def systems(self) -> str:
        return f"iOS {self.ios}, macOS {self.macos}"

    def __str__(self) -> str:
        return self.name.lower()


def parse_target(name: str) -> Target:
    # coremltools' own targets have these names too.
    name = str(getattr(name, "name", name)).lower()
    require_choice("target", name, get_args(TargetName))
    return Target[name.upper()]


class DType(Enum):
    """An element type. The value is its name in MIL."""

    BOOL = "bool"
    STRING = "string"
    FP16 = "fp16"
    FP32 = "fp32"
    FP64 = "fp64"
    INT4 = "int4"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT1 = "uint1"
    UINT2 = "uint2"
    UINT3 = "uint3"
    UINT4 = "uint4"
    UINT6 = "uint6"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"

    def __init__(self, label: str) -> None:
        family = label.rstrip("0123456789")
        self.bits = int(label.removeprefix(family) or 8)
        self.is_float = family == "fp"
        self.is_integer = family in ("int", "uint")
        # In memory, an element narrower than a byte takes a whole one.
        sized = f"{'float' if self.is_float else family}{max(self.bits, 8)}"
        self.numpy: np.dtype = np.dtype({"bool": "bool", "string": "str"}.get(family, sized))

    @staticmethod
    def of(dtype: np.dtype) -> "DType":
        return DType.STRING if dtype.kind == "U" else _BY_NUMPY[dtype]

    def __str__(self) -> str:
        return self.value


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType if dtype.bits >= 8}


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: tuple[int | None, ...]
    """None stands for a size known only at run time."""
    ranked: bool = True
    """False if even the rank is known only at run time; `shape` is then empty."""

    @property
    def size(self) -> int | None:
        known = [size for size in self.shape if size is not None]
        return math.prod(known) if self.ranked and len(known) == len(self.shape) else None

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes if self.ranked else '...'}]"


@dataclass(frozen=True, slots=True)
class StateType:
    tensor: TensorType

    def __str__(self) -> str:
        return f"state<{self.tensor}>"


@dataclass(frozen=True, slots=True)
class ListType:
    element: TensorType
    length: int | None

    def __str__(self) -> str:
        return f"list<{self.element}, {'?' if self.length is None else self.length}>"


@dataclass(frozen=True, slots=True)
class DictType:
    key: TensorType
    value: TensorType

    def __str__(self) -> str:
        return f"dict<{self.key}, {self.value}>"


Type = TensorType | StateType | ListType | DictType
