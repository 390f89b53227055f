"""The choices that a conversion takes, checked once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

from pippin.compression import Compression
from pippin.errors import PippinError, require_choice
from pippin.options import OPTIONS, ConvertOptions, Precision
from pippin.package.metadata import Section
from pippin.package.types import Target, parse_target

LANGUAGE_OPTIONS = ("layout", "context", "parts", "tokenizer")


@dataclass(frozen=True, kw_only=True)
class Options(ConvertOptions):
    """The caller's options, parsed, and those that the path and the source imply."""

    target: Target = Target.IOS18  # type: ignore[assignment]
    compression: Compression | None = None
    """All that `compress`, `max_size` and `calibration` ask for."""
    for_executorch: bool = False
    attachments: Mapping[str, bytes] | None = None
    sections: Sequence[Section] = ()

    @staticmethod
    def of(for_executorch: bool = False, **chosen: Any) -> "Options":
        """From the keywords of `convert`."""
        if unknown := sorted(chosen.keys() - OPTIONS.keys()):
            raise PippinError(f"There is no option {unknown[0]}. See help(pippin.convert).")
        given = ConvertOptions(**chosen)
        compression = Compression.of(
            given.compress, max_size=given.max_size, calibration=given.calibration
        )
        chosen["target"] = parse_target(given.target)
        return Options(**chosen, compression=compression, for_executorch=for_executorch)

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
