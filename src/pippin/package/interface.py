"""What an app sees of a function: the features of the model description."""

from dataclasses import dataclass, field
from typing import Literal

from pippin.package.types import DType

Color = Literal["RGB", "BGR", "GRAYSCALE", "GRAYSCALE_FLOAT16"]


@dataclass(frozen=True, slots=True)
class Feature:
    """An input, output or state. An image's shapes are those of its tensor: (1, C, H, W)."""

    name: str
    dtype: DType
    """For a dictionary, the type of its keys."""
    shape: tuple[int, ...] = ()
    """The default shape. Empty for an output whose shape is known only at run time."""
    ranges: tuple[tuple[int, int], ...] | None = None
    """Inclusive bounds for every axis. An upper bound of -1 means none."""
    enumerated: tuple[tuple[int, ...], ...] | None = None
    kind: Literal["array", "image", "scalar", "dictionary"] = "array"
    color: Color | None = None
    optional: bool = False
    default: float | None = None
    """What an optional array is filled with when it is left out, or a threshold's value."""
    description: str = ""

    @property
    def may_be_omitted(self) -> bool:
        return self.optional or (self.kind == "scalar" and self.default is not None)


@dataclass(slots=True)
class Interface:
    inputs: list[Feature] = field(default_factory=list)
    outputs: list[Feature] = field(default_factory=list)
    states: list[Feature] = field(default_factory=list)
    predicted_label: str = ""
    """For a classifier, the output that holds the label."""
    predicted_probabilities: str = ""
