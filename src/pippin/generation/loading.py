"""Opens a language model's package, or its folder of parts."""

from collections.abc import Callable, Sequence
from typing import Any

from pippin import runtime
from pippin.errors import PippinError
from pippin.generation.drivers import DRIVERS, Loaded
from pippin.generation.generator import Generator
from pippin.generation.text import Text
from pippin.package.language_model import LanguageModel
from pippin.package.layout import PathLike, packages_at
from pippin.package.program import Model
from pippin.package.reader import read


def load_lm(path: PathLike, **options: Any) -> Generator:
    """Load a language model that `pippin.convert` wrote.

    `options` are those of `pippin.load`, such as `backend` and `compute_units`.
    """
    packages = packages_at(path)
    return _assemble(
        [read(package) for package in packages],
        lambda part, function: runtime.load(packages[part], function=function, **options),
        str(path),
    )


def from_models(parts: Sequence[Model], **options: Any) -> Generator:
    """Like `load_lm`, for parts in memory. `options` are those of `runtime.from_model`."""
    return _assemble(
        parts,
        lambda part, function: runtime.from_model(parts[part], function=function, **options),
        "This model",
    )


def _assemble(parts: Sequence[Model], load: Callable[[int, str], Loaded], name: str) -> Generator:
    sections = [section for part in parts if (section := LanguageModel.read(part))]
    if len(sections) < len(parts):
        raise PippinError(
            f"{name} is not a language model that Pippin converted. Make one with `pippin convert"
            " HUB_ID`, or run this package with `pippin.load`."
        )
    about = sections[0]
    found = [(section.part, section.parts) for section in sections]
    if found != [(number + 1, len(parts)) for number in range(len(parts))]:
        raise PippinError(
            f"{name} is a model in {about.parts} parts, of which it holds"
            f" {', '.join(str(part) for part, _ in found)}. Give the folder that holds them all."
        )
    driver = DRIVERS[about.layout](parts, load, about.context)
    return Generator(driver, about, Text(parts[0].attachments, about.special_tokens))
