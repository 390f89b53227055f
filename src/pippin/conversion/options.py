"""The choices that a conversion takes, checked once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, get_args

from pippin.compression import Compression
from pippin.conversion.images import Image
from pippin.errors import PippinError, require_choice
from pippin.package.language_model import Layout
from pippin.package.types import Target, TargetName, parse_target

Precision = Literal["auto", "float16", "float32"]
SizeChoices = Mapping[str, Sequence[int]] | Sequence[Mapping[str, int]]
Labels = Sequence[str] | Sequence[int] | Mapping[int, str]

LANGUAGE_OPTIONS = ("layout", "context", "parts", "tokenizer")


@dataclass(frozen=True, kw_only=True)
class Options:
    """`convert` documents each."""

    dynamic_shapes: Any = None
    sizes: SizeChoices | None = None
    precision: Precision = "auto"
    target: Target = Target.IOS18
    verify: bool = True
    samples: Any = None
    tolerance: float | None = None
    fallback: bool | None = None
    compression: Compression | None = None
    layout: Layout | None = None
    context: int | None = None
    parts: int | None = None
    tokenizer: Any = None
    images: Mapping[str, Image] | None = None
    labels: Labels | None = None
    for_executorch: bool = False
    attachments: Mapping[str, bytes] | None = None
    author: str = ""
    license: str = ""
    description: str = ""
    version: str = ""
    trust_remote_code: bool = False
    allow_pickle: bool = False

    @staticmethod
    def of(
        target: TargetName = "ios18",
        compress: Any = None,
        max_size: int | str | None = None,
        calibration: Any = None,
        **others: Any,
    ) -> "Options":
        """From the keywords of `convert`."""
        if unknown := sorted(others.keys() - {each.name for each in fields(Options)}):
            raise PippinError(f"There is no option {unknown[0]}. See help(pippin.convert).")
        compression = Compression.of(compress, max_size=max_size, calibration=calibration)
        return Options(target=parse_target(target), compression=compression, **others)

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, get_args(Precision))
        is_number = isinstance(self.tolerance, Real) and not isinstance(self.tolerance, bool)
        if self.tolerance is not None and not (is_number and 0 < self.tolerance < math.inf):
            raise PippinError(f"tolerance must be a number above 0, not {self.tolerance!r}.")
        if not self.verify:
            self.forbid(("samples", "tolerance"), "nothing is run with verify=False")
        if self.compression and self.layout == "ane":
            self.compression.require_neural_engine_formats()
        if self.compression and self.target < (needed := self.compression.first_target):
            raise PippinError(
                f'Core ML has this format only from {needed}. Pass target="{needed}", or use int8'
                " or palette4."
            )

    def given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def forbid(self, names: Sequence[str], reason: str) -> None:
        """An option that would be ignored is an error."""
        if given := self.given(*names):
            raise PippinError(f"Leave out {' and '.join(given)}: {reason}.")
