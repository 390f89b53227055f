"""The choices that a conversion takes, checked once."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

from pippin.compression import Compression
from pippin.conversion.images import as_image
from pippin.errors import PippinError, require_choice
from pippin.options import OPTIONS, ConvertOptions, Layout, Precision, Preview
from pippin.package.metadata import KEY, Section
from pippin.package.types import DType, Target, parse_target
from pippin.recipes.detectors import Detector

LANGUAGE_OPTIONS = ("layout", "context", "parts", "tokenizer", "processor", "text_only")
INTERFACE_OPTIONS = ("shapes", "inputs", "outputs", "images", "labels", "detector", "preview")


@dataclass(frozen=True, kw_only=True)
class Options(ConvertOptions):
    """The caller's options, parsed, and those that the path and the source imply."""

    target: Target = Target.IOS18  # type: ignore[assignment]
    compression: Compression | None = None
    """All that `compress`, `max_size` and `calibration` ask for."""
    for_executorch: bool = False
    attachments: Mapping[str, bytes] | None = None
    sections: Sequence[Section] = ()
    feature_types: Mapping[str, DType] | None = None

    @staticmethod
    def of(for_executorch: bool = False, **chosen: Any) -> "Options":
        """From the keywords of `convert`."""
        if unknown := sorted(chosen.keys() - OPTIONS.keys()):
            raise PippinError(f"There is no option {unknown[0]}. See help(pippin.convert).")
        given = ConvertOptions(**chosen)
        compression = Compression.of(
            given.compress, max_size=given.max_size, calibration=given.calibration
        )
        if given.detector is False:
            chosen["detector"] = None
        if isinstance(given.images, Mapping):
            chosen["images"] = {name: as_image(each) for name, each in given.images.items()}
        if given.metadata is not None:
            chosen["metadata"] = _as_text(given.metadata)
        chosen["target"] = parse_target(given.target)
        return Options(**chosen, compression=compression, for_executorch=for_executorch)

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, get_args(Precision))
        if self.layout is not None:
            require_choice("layout", self.layout, get_args(Layout))
        if self.preview is not None:
            require_choice("preview", self.preview, get_args(Preview))
        if not isinstance(self.detector, bool | Detector | None):
            raise PippinError("detector must be True or a pippin.Detector.")
        for name in ("inputs", "images"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise PippinError(f"{name} must be a dict, by the name of the model's own.")
        is_number = isinstance(self.tolerance, Real) and not isinstance(self.tolerance, bool)
        if self.tolerance is not None and not (is_number and 0 < self.tolerance < math.inf):
            raise PippinError(f"tolerance must be a number above 0, not {self.tolerance!r}.")
        if not self.verify:
            self.forbid(("samples", "tolerance"), "nothing is run with verify=False")
        if self.compression and self.layout in ("ane", "whisperkit"):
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


def _as_text(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise PippinError('metadata must be a dict by name, as in {"trained on": "COCO"}.')
    if KEY in metadata:
        raise PippinError(f"The metadata under {KEY!r} is Pippin's own. Choose another key.")
    try:
        return {k: x if isinstance(x, str) else json.dumps(x) for k, x in metadata.items()}
    except (TypeError, ValueError) as error:
        raise PippinError(f"A value of metadata must be text, or fit in JSON: {error}.") from None
