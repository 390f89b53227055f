"""Where things are on disk: a package's manifest and files, and folders of several packages.

A model that is split in parts is a folder with the name that the user gave, holding only packages:
`model.mlpackage/part1.mlpackage`, `model.mlpackage/part2.mlpackage` and so on.
"""

import os
import re
import uuid
from pathlib import Path, PurePosixPath

import pydantic

from pippin.errors import PippinError
from pippin.package import limits
from pippin.package.limits import Unreadable, damaged

SUFFIX = ".mlpackage"
MANIFEST = "Manifest.json"
DATA = "Data"
APPLE = "com.apple.CoreML"
PIPPIN = "pippin"
"""The author of the manifest items that are attachments."""
MODEL_PATH = "@model_path/"
"""How a program names the folder of its specification."""

PathLike = str | os.PathLike[str]

_FORMAT = "1.0.0"
_LFS_POINTER = b"version https://git-lfs."


class Item(pydantic.BaseModel):
    author: str
    description: str
    name: str
    path: str


class Manifest(pydantic.BaseModel):
    fileFormatVersion: str
    itemInfoEntries: dict[str, Item]
    rootModelIdentifier: str

    @classmethod
    def listing(cls, root: Item, *others: Item) -> "Manifest":
        # Identifiers come from paths, so that equal models give equal files.
        items = {
            str(uuid.uuid5(uuid.NAMESPACE_URL, item.path)).upper(): item for item in (root, *others)
        }
        return cls(
            fileFormatVersion=_FORMAT, itemInfoEntries=items, rootModelIdentifier=next(iter(items))
        )


class Contents:
    """The files of a package. None of them may lead outside it."""

    def __init__(self, package: Path) -> None:
        self._package = package.resolve()
        manifest = self._manifest()
        self._items = list(manifest.itemInfoEntries.values())
        self._root = PurePosixPath(manifest.itemInfoEntries[manifest.rootModelIdentifier].path)
        for item in self._items:
            # Git and the Hub drop empty folders, which is what a model without weights has.
            self._resolve(PurePosixPath(DATA, item.path), optional=item.name == "weights")

    def specification(self) -> Path:
        return self._file(DATA / self._root)

    def weights(self, file_name: str) -> Path:
        """The file that a program's blob reference names."""
        return self._file(DATA / self._root.parent / file_name.removeprefix(MODEL_PATH))

    def attachments(self) -> dict[str, bytes]:
        names = [item.name for item in self._items if item.author == PIPPIN]
        files = {name: self._file(PurePosixPath(DATA, PIPPIN, name)) for name in names}
        require_attachable({name: file.stat().st_size for name, file in files.items()})
        return {name: file.read_bytes() for name, file in files.items()}

    def _manifest(self) -> Manifest:
        file = self._file(PurePosixPath(MANIFEST))
        limits.require_within(file.stat().st_size, limits.MANIFEST_BYTES, f"the size of {MANIFEST}")
        try:
            manifest = Manifest.model_validate_json(file.read_bytes())
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = [MANIFEST, *map(str, first["loc"]), first["msg"]]
            raise damaged(": ".join(where)) from None
        if manifest.fileFormatVersion != _FORMAT:
            raise Unreadable(
                f"its file format is {manifest.fileFormatVersion!r}, and Pippin reads {_FORMAT}."
            )
        if manifest.rootModelIdentifier not in manifest.itemInfoEntries:
            raise damaged(f"{MANIFEST} lists no root model")
        return manifest

    def _file(self, relative: PurePosixPath) -> Path:
        path = self._resolve(relative)
        if not path.is_file():
            raise damaged(f"{str(relative)!r} is not a file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise Unreadable(f"{str(relative)!r} is a Git LFS pointer. Run `git lfs pull`.")
        return path

    def _resolve(self, relative: PurePosixPath, optional: bool = False) -> Path:
        _require_inside(relative)
        path = Path(os.path.realpath(self._package / relative))
        if not path.is_relative_to(self._package) and not self._is_hub_blob(path):
            raise Unreadable(
                f"{str(relative)!r} is a link that leads out of the package. If you trust it, copy"
                " the package with `cp -RL`."
            )
        if not optional and not path.exists():
            raise damaged(f"{str(relative)!r} is missing")
        return path

    def _is_hub_blob(self, path: Path) -> bool:
        """Files in `CACHE/REPO/snapshots` are links into `CACHE/REPO/blobs` or `CACHE/blobs`."""
        return any(
            path.is_relative_to(owner / "blobs")
            for folder in self._package.parents
            if folder.name == "snapshots"
            for owner in folder.parents[:2]
        )


def require_attachable(sizes: dict[str, int]) -> None:
    total = sum(sizes.values())
    limits.require_within(total, limits.ATTACHMENT_BYTES, "the attachments' size in bytes")
    for name in sizes:
        _require_inside(PurePosixPath(name))


def require_specification_size(size: int) -> None:
    limits.require_within(size, limits.SPECIFICATION_BYTES, "the specification's size in bytes")


def _require_inside(relative: PurePosixPath) -> None:
    text = str(relative)
    if relative.is_absolute() or ".." in relative.parts or re.search(r"[\\\0]", text):
        raise Unreadable(f"the path {text!r} leads out of the package, which is not allowed.")


def expand(path: PathLike) -> Path:
    # `Path.expanduser` raises for a name like "~draft", which is a fine name for a file.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def locate(path: PathLike) -> Path:
    """The package, folder of parts or file that a user means: `~` and a missing suffix are fine."""
    given = expand(path)
    completed = Path(f"{given}{SUFFIX}")
    if completed.is_dir() and not is_package(given):
        return completed
    if not given.exists():
        raise PippinError(f"{given} does not exist. Give the path of an {SUFFIX}.")
    return given


def is_package(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def entries(folder: Path) -> list[Path]:
    """What a folder holds, apart from what file browsers leave behind."""
    strays = (".DS_Store", ".localized", "Icon\r", "__MACOSX", "Thumbs.db", "desktop.ini")
    return [
        entry
        for entry in folder.iterdir()
        if entry.name not in strays and not entry.name.startswith("._")
    ]


def part_path(folder: Path, number: int) -> Path:
    """Where a split model keeps its part of this number, counting from 1."""
    return folder / f"part{number}{SUFFIX}"


def parts(folder: Path) -> list[Path]:
    """The packages in a folder of parts, in order. Empty for anything else."""
    if not folder.is_dir() or is_package(folder):
        return []
    found = [entry for entry in entries(folder) if entry.suffix == SUFFIX and entry.is_dir()]
    return sorted(found, key=lambda part: re.sub(r"\d+", lambda run: run[0].zfill(9), part.name))


def packages_at(path: PathLike) -> list[Path]:
    """Each package that a user's path stands for: its parts, or else itself."""
    found = locate(path)
    return parts(found) or [found]
