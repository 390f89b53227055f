"""Opens a language model's package, or its folder of parts."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from pippin import runtime
from pippin.errors import PippinError
from pippin.generation.audio_language import AudioGenerator
from pippin.generation.ctc import CtcModel
from pippin.generation.drivers import Driver
from pippin.generation.generator import Generator
from pippin.generation.pictures import PictureGenerator
from pippin.generation.speech import SpeechGenerator
from pippin.generation.text import Text
from pippin.generation.whisperkit import WhisperKitDriver
from pippin.package import hub
from pippin.package.adapters import with_adapter
from pippin.package.generation import GenerationSettings
from pippin.package.language_model import LanguageModel
from pippin.package.layout import PathLike, packages_at
from pippin.package.media import PROCESSOR_FILE, Media
from pippin.package.program import Model
from pippin.package.speech import Audio, Ctc


def load_lm(path: PathLike, adapter: str | None = None, **options: Any) -> Generator | CtcModel:
    """Load a language or speech model that `pippin.convert` wrote, by its path or Hub id.

    `adapter` names one of the package's adapters. With none, it is the base model.
    `options` are those of `pippin.load`, such as `backend` and `compute_units`.
    """
    parts = [runtime.load(package, **options) for package in packages_at(hub.local(path))]
    parts = _adapted(parts, adapter)
    if about := Ctc.read(parts[0].package):
        return CtcModel(parts[0], about)
    return _assemble(parts, str(path))


def load_generator(path: PathLike, **options: Any) -> Generator:
    """Like `load_lm`, for a model that must take a prompt."""
    if isinstance(model := load_lm(path, **options), CtcModel | SpeechGenerator):
        raise PippinError(f"{path} takes sound, and no prompt. Use `pippin transcribe`.")
    return model


def load_transcriber(path: PathLike, **options: Any) -> CtcModel | SpeechGenerator | AudioGenerator:
    """Like `load_lm`, for a model that must take sound."""
    model = load_lm(path, **options)
    if not isinstance(model, CtcModel | SpeechGenerator | AudioGenerator):
        raise PippinError(f"{path} takes no sound. Convert a speech model, such as Whisper.")
    return model


def from_models(
    models: Sequence[Model], observer: runtime.Observer | None = None, **options: Any
) -> Generator:
    """Like `load_lm`, for parts in memory. `observer` is told the results of every op that runs.

    `options` are those of `runtime.from_model`.
    """
    parts = [runtime.from_model(model, **options) for model in models]
    return _assemble(parts, "This model", observer)


def adapted(model: Generator, adapter: str | None) -> Generator:
    """A base model with one of its package's adapters, over the weights that it has loaded."""
    if adapter is None:
        return model
    return _assemble(_adapted(model.driver.parts, adapter), "This model", model.observer)


def _adapted(parts: Sequence[runtime.LoadedModel], name: str | None) -> list[runtime.LoadedModel]:
    views = list(map(copy, parts))
    for view in views if name is not None else ():
        view.package = with_adapter(view.package, name)
    return views


def _assemble(
    parts: Sequence[runtime.LoadedModel], name: str, observer: runtime.Observer | None = None
) -> Generator:
    sections = [section for part in parts if (section := LanguageModel.read(part.package))]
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
    contracts = [each.contract_of(part.package) for each, part in zip(sections, parts, strict=True)]
    text = Text(parts[0].package.attachments, about.special_tokens)
    settings = GenerationSettings.read(parts[0].package) or GenerationSettings()
    kind: type[Generator] = SpeechGenerator if Audio.read(parts[0].package) else Generator
    if about.start_tokens and PROCESSOR_FILE in parts[0].package.attachments:
        kind = PictureGenerator
    if (media := Media.read(parts[0].package)) and media.hearing:
        kind = AudioGenerator
    driver = WhisperKitDriver if about.layout == "whisperkit" else Driver
    return kind(driver(parts, contracts, about.context), about, text, settings, observer)
