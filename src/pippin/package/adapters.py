"""A language model's adapters. Each has functions of its own over the package's weights."""

import json
from dataclasses import replace

import pydantic

from pippin.errors import PippinError
from pippin.package.language_model import LanguageModel
from pippin.package.media import Media
from pippin.package.metadata import KEY, Section, stored_sections
from pippin.package.program import Model


class AdapterInfo(pydantic.BaseModel):
    language_model: LanguageModel
    """What stands for the package's own section. Its contract names the adapter's functions."""
    media: Media | None = None
    """Likewise, with its own image encoders."""
    attachments: dict[str, str | None] = {}
    """For each of the tokenizer's files that differs, the attachment in its place, if any."""


class Adapters(Section):
    key = "adapters"

    adapters: dict[str, AdapterInfo]


def adapter_names(model: Model) -> list[str]:
    return list(stored.adapters) if (stored := Adapters.read(model)) else []


def with_adapter(model: Model, name: str | None) -> Model:
    """The same functions, described as if one adapter, or with None the base, were all it had."""
    if not (stored := Adapters.read(model)) and name is None:
        return model
    if name is not None and name not in (names := adapter_names(model)):
        known = f"It has {', '.join(names)}." if names else "It has none: convert with adapters=."
        raise PippinError(f"The package has no adapter {name!r}. {known}")
    sections = {key: each for key, each in stored_sections(model).items() if key != Adapters.key}
    view = replace(model, user_metadata=model.user_metadata | {KEY: json.dumps(sections)})
    if stored and name is not None:
        (own := stored.adapters[name]).language_model.store(view)
        if own.media:
            own.media.store(view)
        places = {file: file for file in model.attachments} | own.attachments
        files = model.attachments
        view.attachments = {file: files[place] for file, place in places.items() if place in files}
    return view
