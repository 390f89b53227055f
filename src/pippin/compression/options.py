"""What a user asks of compression."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import pydantic

from pippin.compression.floats import Half, Sparse
from pippin.compression.formats import Format
from pippin.compression.palette import Palette
from pippin.compression.uniform import W8A8, Uniform
from pippin.errors import PippinError, require_choice
from pippin.package.types import Target

Method = Literal["calibrated", "round"]
Rotation = Literal["all", "folded", "none"]

DENSE = "none"
FORMATS = (
    "int8",
    "int4",
    "palette8",
    "palette6",
    "palette4",
    "palette3",
    "palette2",
    "w8a8",
    "float16",
    "sparse",
    DENSE,
)


@dataclass(frozen=True)
class Compression:
    format: str | None = None
    """For every weight that no rule names. With `max_size`, the family to choose from."""
    rules: Mapping[str, str] = field(default_factory=dict)
    """Formats by module name, which may hold wildcards. The first that matches wins."""
    block_size: int = 32
    """Input channels that share a scale in int4; 0 for one scale per output channel."""
    group_size: int = 16
    """Output channels that share a palette; 0 for one palette per weight."""
    method: Method = "calibrated"
    max_size: int | str | None = None
    """The most that the package may take: bytes, or text such as "80MB"."""
    calibration: str | Iterable[Any] | None = None
    """Texts for a language model; for another, the arguments of some calls."""
    rotation: Rotation = "all"
    """Which rewrites calibration may try. Those that are "folded" add no op to a layer."""

    def __post_init__(self) -> None:
        if self.format is None and self.max_size is None and not self.rules:
            raise PippinError(f"Name a format ({', '.join(FORMATS)}), or give max_size.")
        if not isinstance(self.rules, Mapping) or not all(isinstance(x, str) for x in self.rules):
            raise PippinError('rules must be a dict by module name, such as {"lm_head": "int8"}.')
        for name in self.named:
            if name not in FORMATS:
                raise PippinError(f"There is no format {name!r}. Use one of {', '.join(FORMATS)}.")
        require_choice("method", self.method, get_args(Method))
        require_choice("rotation", self.rotation, get_args(Rotation))
        for option, size in (("block_size", self.block_size), ("group_size", self.group_size)):
            if not isinstance(size, int) or size < 0:
                raise PippinError(f"{option} must be a whole number from 0, not {size!r}.")
        if self.max_size is not None:
            byte_count(self.max_size)

    @staticmethod
    def of(
        compress: "str | Compression | Mapping[str, str] | None", **options: Any
    ) -> "Compression | None":
        """The request in a `compress=` argument and the options beside it, None for those unset."""
        options = {name: value for name, value in options.items() if value is not None}
        if isinstance(compress, Compression):
            return Compression(**vars(compress) | options)
        if isinstance(compress, Mapping):
            options["rules"], compress = compress, None
        if compress in (None, DENSE) and not options:
            return None
        return Compression(compress, **options)

    @property
    def named(self) -> list[str]:
        return [*([] if self.format is None else [self.format]), *self.rules.values()]

    @property
    def first_target(self) -> Target:
        formats = filter(None, map(self.resolve, self.named))
        return max((format.first_target for format in formats), default=Target.IOS16)

    @property
    def most_bits(self) -> float:
        """About what a weight takes, with its share of the scales."""
        format = self.resolve(self.format)
        return format.bits + 0.5 if format and self.max_size is None else 16

    def require_neural_engine_formats(self) -> None:
        for name in self.named:
            if (format := self.resolve(name)) and not format.suits_neural_engine:
                raise PippinError(
                    f"The Neural Engine does not run {name} in blocks, which is a format for the"
                    " GPU. Use palette4, palette6 or int8, or int4 with a block size of 0."
                )

    def resolve(self, name: str | None) -> Format | None:
        if name in (None, DENSE):
            return None
        if name.startswith("palette"):
            return Palette(int(name.removeprefix("palette")), self.group_size)
        int4 = Uniform(4, self.block_size, has_offsets=True)
        return {
            "int8": Uniform(8),
            "int4": int4,
            "w8a8": W8A8(),
            "float16": Half(),
            "sparse": Sparse(),
        }[name]


def byte_count(size: object) -> int:
    try:
        count = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))
    except pydantic.ValidationError:
        count = 0
    if count <= 0:
        raise PippinError(f"max_size is {size!r}, and must be a size such as 80MB or 1.5GiB.")
    return count
