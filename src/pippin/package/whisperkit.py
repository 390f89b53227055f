"""The folder that WhisperKit loads: three packages, and the tokenizer's files beside them."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from pippin.errors import PippinError
from pippin.package import layout
from pippin.package.atomic import FileKind, not_of_a_model
from pippin.package.language_model import LanguageModel
from pippin.package.layout import PathLike
from pippin.package.program import Model

LAYOUT = "whisperkit"
PARTS = ("AudioEncoder", "MelSpectrogram", "TextDecoder")
"""In the order of their names, in which a folder is read."""
ENCODER, MEL, DECODER = range(len(PARTS))

FEATURES = "melspectrogram_features"
EMBEDS = "encoder_output_embeds"
ALIGNMENT = "alignment_heads_weights"
UPDATES = {"key_cache": "key_cache_updates", "value_cache": "value_cache_updates"}
MASKED = -10_000
SHORTEST_CACHE = 224
"""WhisperKit's loop writes this many positions of the masks, whatever their length."""

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def is_whisperkit(model: Model) -> bool:
    about = LanguageModel.read(model)
    return about is not None and about.layout == LAYOUT


def part_path(folder: Path, number: int) -> Path:
    return folder / f"{PARTS[number - 1]}{layout.SUFFIX}"


def write_tokenizer(folder: Path, attachments: Mapping[str, bytes]) -> None:
    for name, content in attachments.items():
        if (file := PurePosixPath(name).name) in _TOKENIZER_FILES:
            (folder / file).write_bytes(content)


def folder_path(path: PathLike) -> Path:
    """Where a user means the folder to go. It needs no suffix."""
    if (given := layout.expand(path)).name in ("", ".."):
        raise PippinError(f"Give the folder a name, such as {given / 'whisper'}.")
    return given


def _is_replaceable(folder: Path) -> bool:
    """Whether it is empty, or holds the three packages and nothing but their tokenizer."""
    if not folder.is_dir():
        return False
    packages = {part_path(folder, number + 1) for number in range(len(PARTS))}
    found = set(layout.entries(folder))
    if not packages <= found:
        return not found
    others = (each for each in found - packages if each.name not in _TOKENIZER_FILES)
    return not any(others) and not any(any(not_of_a_model(each)) for each in packages)


FOLDER = FileKind("a folder for WhisperKit", _is_replaceable)
