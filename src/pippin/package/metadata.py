"""Pippin's own metadata: one JSON object in the package's user-defined metadata.

Each top-level key is a section, whose schema is declared by the code that uses it.
"""

import json
from typing import Any, ClassVar, Literal, Self

import pydantic
import pydantic_core

from pippin.errors import PippinError
from pippin.package.program import Model

KEY = "pippin"
FORMAT = 3

PREVIEW_TYPE = "com.apple.coreml.model.preview.type"
PREVIEW_PARAMETERS = "com.apple.coreml.model.preview.params"
PREVIEW_TYPES = {"segmentation": "imageSegmenter", "depth": "depthEstimation"}
"""Xcode's own keys and values, in the same user-defined metadata."""

ComputeUnits = Literal["all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"]


class Section(pydantic.BaseModel):
    key: ClassVar[str]

    @classmethod
    def read(cls, model: Model) -> Self | None:
        """This section of a model's metadata, if it has one."""
        stored = stored_sections(model).get(cls.key)
        try:
            return None if stored is None else cls.model_validate(stored)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, (cls.key, *first["loc"])))
            raise damaged(f"{where}: {first['msg']}") from None

    def store(self, model: Model) -> None:
        sections = stored_sections(model) | {self.key: self.model_dump(mode="json")}
        model.user_metadata[KEY] = json.dumps(sections, separators=(",", ":"))


class Loading(Section):
    """How the package should be loaded."""

    key = "loading"
    compute_units: ComputeUnits = "all"

    @classmethod
    def units(cls, model: Model) -> ComputeUnits:
        """Those that a model recommends."""
        return (cls.read(model) or cls()).compute_units


def stored_sections(model: Model) -> dict[str, Any]:
    """Every section as plain JSON data, beside the format version."""
    if KEY not in model.user_metadata:
        return {"format": FORMAT}
    try:
        sections = pydantic_core.from_json(model.user_metadata[KEY])
    except ValueError:
        raise damaged("it is not JSON, or is nested too deeply") from None
    if not isinstance(sections, dict) or not isinstance(sections.get("format"), int):
        raise damaged("it has no format version")
    if sections["format"] > FORMAT:
        raise PippinError(
            f"This package has metadata format {sections['format']}, and this Pippin reads up to"
            f" {FORMAT}. Upgrade Pippin."
        )
    return sections


def damaged(detail: str) -> PippinError:
    return PippinError(f"Pippin's metadata in this package is damaged ({detail}). Convert again.")
