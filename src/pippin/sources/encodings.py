"""Text files that were saved with a byte order mark, which transformers cannot read."""

import codecs
import shutil
from pathlib import Path

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TEXT = {".json", ".jinja", ".txt"}
# What else a configuration, tokenizer or processor may read.
_OTHERS = {".py", ".model", ".spm", ".tiktoken", ".codes"}


def has_marks(folder: Path) -> bool:
    return any(map(_marked_encoding, _files(folder)))


def copy_without_marks(folder: Path, copy: Path) -> None:
    """Copies all but the weights."""
    for file in _files(folder):
        (target := copy / file.relative_to(folder)).parent.mkdir(exist_ok=True)
        if encoding := _marked_encoding(file):
            target.write_bytes(file.read_bytes().decode(encoding).encode())
        else:
            shutil.copyfile(file, target)


def _files(folder: Path) -> list[Path]:
    found = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    return [file for file in found if file.suffix in _TEXT | _OTHERS and file.is_file()]


def _marked_encoding(file: Path) -> str | None:
    with file.open("rb") as opened:
        start = opened.read(3) if file.suffix in _TEXT else b""
    return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)
