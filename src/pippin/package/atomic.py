"""Replace an output all at once, so that a failure at any moment leaves the old one or the new."""

import ctypes
import errno
import gc
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from pippin.errors import PippinError
from pippin.package import layout, limits, weights
from pippin.package.encoding import WEIGHTS_FILE
from pippin.package.layout import PathLike

_STAGE_PREFIX = ".pippin-stage-"
_LOCK, _NEW, _OLD = "lock", "new", "old"
_DISK_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_SECONDS_TO_LOCK = 600
_FORMATS = (layout.SUFFIX, ".pte", ".mlmodel", ".mlmodelc")
# Windows neither deletes a file that is open or mapped, nor renames a folder that holds one.
_LOCKS_OPEN_FILES = sys.platform == "win32"


class FileKind(NamedTuple):
    """An output that is one file. It replaces only another of its kind."""

    name: str
    recognizes: Callable[[Path], bool]


def output_path(path: PathLike, suffix: str = layout.SUFFIX) -> Path:
    """Where a user means the output to go: `~`, a trailing slash and a missing suffix are fine."""
    given = layout.expand(path)
    if given.name in ("", ".."):
        raise PippinError(f"Give the output a name, such as {given / f'model{suffix}'}.")
    if given.suffix == suffix:
        return given
    if given.suffix.lower() in _FORMATS:
        raise PippinError(
            f"The output's name must end in {suffix}. Name it {given.with_suffix(suffix)}."
        )
    return given.with_name(given.name + suffix)


@contextmanager
def staged(
    path: PathLike, sources: Iterable[PathLike] = (), kind: FileKind | None = None
) -> Iterator[Path]:
    """Yield a path of the same name, not yet made, and move it to `path` if the block succeeds.

    The caller makes a package, a folder of parts, a .pte file or a file of `kind` there. `sources`
    are the files and folders that it is made from, which are never replaced.
    """
    name = Path(path).name
    if kind is None and name.endswith(".pte"):
        kind = FileKind("an ExecuTorch program", _is_executorch_program)
    with _explaining(path):
        destination = _real(path)
        _require_apart(destination, sources)
        _require_replaceable(destination, kind)
        destination.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(destination.parent)
        stage = Path(tempfile.mkdtemp(prefix=_STAGE_PREFIX, dir=destination.parent))
    try:
        # The caller's other errors may be about what it reads.
        with _explaining(path, only=_DISK_FULL), FileLock(stage / _LOCK):
            (stage / _NEW).mkdir()
            new = stage / _NEW / name
            yield new
            with _explaining(path):
                _sync_tree(new)
                _close_files(stage)
                _swap_in(new, destination, stage, kind)
                _sync(destination.parent)
    except BaseException as error:
        if _LOCKS_OPEN_FILES:
            traceback.clear_frames(error.__traceback__)
            _close_files(stage)
        raise
    finally:
        _clear(stage)


def discard(path: Path) -> None:
    """Removes a staged package, to write it again. Models read from it must not be used after."""
    if path.is_dir():
        _close_files(path)
        shutil.rmtree(path)


def _close_files(folder: Path) -> None:
    if _LOCKS_OPEN_FILES:
        gc.collect()  # A mapping cannot be closed while garbage holds a view of it.
        weights.close_within(folder)


@contextmanager
def _explaining(path: PathLike, only: Container[int | None] | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if only and error.errno not in only:
            raise
        cure = "Free some space, or choose" if error.errno in _DISK_FULL else "Choose"
        # Making a folder where a file is says only "File exists".
        cause = f"{error.filename} is a file" if error.errno == errno.EEXIST else error.strerror
        raise PippinError(f"Cannot write {path}: {cause}. {cure} another path.") from None


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(layout.expand(path)))


def _require_apart(destination: Path, sources: Iterable[PathLike]) -> None:
    existing = [found for found in map(_real, sources) if found.exists()]
    for outer in destination.parents:
        if _is_package(outer) or (outer.suffix == layout.SUFFIX and outer in existing):
            raise PippinError(f"{destination} is inside the package {outer}. Choose another path.")
    for source in existing if destination.exists() else ():
        if any(map(destination.samefile, (source, *source.parents))):
            raise PippinError(
                f"Writing to {destination} would replace the source {source}. Choose another path."
            )


def _require_replaceable(destination: Path, kind: FileKind | None) -> None:
    while True:
        try:
            identity = destination.stat().st_ino
            if kind:
                other = None if kind.recognizes(destination) else destination
            else:
                other = next(not_of_a_model(destination), None)
            # Otherwise another writer replaced it while it was being read.
            if destination.stat().st_ino == identity:
                break
        except (FileNotFoundError, NotADirectoryError):
            if not destination.exists():
                return
    if other:
        what = kind.name if kind else "a Core ML package"
        example = "" if other == destination else f" ({other.relative_to(destination)})"
        raise PippinError(
            f"{destination} holds something other than {what}{example}, so it is left alone. Move"
            " that away, or choose another path."
        )


def _is_package(folder: Path) -> bool:
    """True of a damaged one too, while its manifest or its specification tells what it was."""
    return layout.is_package(folder) and (
        b"rootModelIdentifier" in _manifest(folder)
        or any(folder.glob(f"{layout.DATA}/*/*.mlmodel"))
    )


def _manifest(package: Path) -> bytes:
    with (package / layout.MANIFEST).open("rb") as file:
        return file.read(limits.MANIFEST_BYTES)


def not_of_a_model(path: Path) -> Iterator[Path]:
    """What a path holds besides one package, or the numbered parts of one model."""
    if _is_package(path):
        yield from _not_of_the_package(path)
    elif not path.is_dir():
        yield path
    else:
        entries = layout.entries(path)
        numbers = range(1, len(entries) + 1) if path.suffix == layout.SUFFIX else ()
        parts = {layout.part_path(path, number) for number in numbers}
        for entry in entries:
            is_part = entry in parts and _is_package(entry)
            yield from _not_of_the_package(entry) if is_part else [entry]


def _not_of_the_package(package: Path) -> Iterator[Path]:
    """The files that neither its manifest nor its specification names."""
    data = package / layout.DATA
    try:
        manifest = layout.Manifest.model_validate_json(_manifest(package))
        own = {data / item.path for item in manifest.itemInfoEntries.values()}
    except ValueError:
        own = {*data.glob("*/*.mlmodel"), *(data / layout.PIPPIN).rglob("*")}
    own |= {package / layout.MANIFEST, data / layout.APPLE / WEIGHTS_FILE}
    specifications = [file for file in own if file.suffix == ".mlmodel" and file.is_file()]
    for file in _files(package):
        if file not in own and not any(_refers(each, file) for each in specifications):
            yield file


def _refers(specification: Path, file: Path) -> bool:
    """Whether a program takes weights from this file. Other tools write several."""
    name = Path(os.path.relpath(file, specification.parent)).as_posix()
    reference = os.fsencode(layout.MODEL_PATH + name)
    # In protobuf, a string follows its length.
    return bytes([len(reference) % 128]) + reference in specification.read_bytes()


def _files(folder: Path) -> Iterator[Path]:
    for entry in layout.entries(folder):
        yield from _files(entry) if entry.is_dir() and not entry.is_symlink() else [entry]


def _is_executorch_program(path: Path) -> bool:
    """True of an empty file too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(8)
    return not start or start[4:6] == b"ET"


def _swap_in(new: Path, destination: Path, stage: Path, kind: FileKind | None) -> None:
    while True:
        # Asked again, because converting takes long and others may have written meanwhile.
        _require_replaceable(destination, kind)
        if new.is_dir() and destination.exists():
            if _exchange(new, destination):
                return
            # This file system cannot swap. `_clear` puts the old one back if we get no further.
            shutil.rmtree(stage / _OLD, ignore_errors=True)
            (stage / _OLD).mkdir()
            with suppress(FileNotFoundError), _explaining_use(destination):
                destination.rename(stage / _OLD / destination.name)
        try:
            new.replace(destination)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        else:
            return


@contextmanager
def _explaining_use(package: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        if not _LOCKS_OPEN_FILES:
            raise
        raise PippinError(
            f"Windows cannot replace {package} while it is in use. Delete any model that was loaded"
            " from it and close other programs that have it open, or choose another path."
        ) from None


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, if the system and the file system can."""
    one, other = os.fsencode(first), os.fsencode(second)
    swap, working_directory = 2, -100  # RENAME_EXCHANGE or RENAME_SWAP, and AT_FDCWD
    if sys.platform == "darwin":
        return ctypes.CDLL(None).renamex_np(one, other, swap) == 0
    if sys.platform == "linux" and (rename := getattr(ctypes.CDLL(None), "renameat2", None)):
        return rename(working_directory, one, working_directory, other, swap) == 0
    return False


def _sync_tree(root: Path) -> None:
    for path in [*root.rglob("*"), root]:
        _sync(path)


def _sync(path: Path) -> None:
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _clear_abandoned(folder: Path) -> None:
    """Remove what killed writers left. A live one locks its stage before it puts anything there."""
    for stage in folder.glob(f"{_STAGE_PREFIX}*"):
        with suppress(OSError):
            was_locked = any(entry.name != _LOCK for entry in stage.iterdir())
            if was_locked or time.time() - stage.stat().st_mtime > _SECONDS_TO_LOCK:
                with FileLock(stage / _LOCK, timeout=0):
                    _clear(stage)
                stage.rmdir()  # On Windows, its lock could not be deleted while it was held.


def _clear(stage: Path) -> None:
    for old in stage.glob(f"{_OLD}/*"):
        if not (stage.parent / old.name).exists():
            old.rename(stage.parent / old.name)
    shutil.rmtree(stage, ignore_errors=True)
