"""Read a package. Its weights are checked against the program and mapped, never read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError

from pippin.errors import PippinError
from pippin.package import layout
from pippin.package.decoding import Decoder
from pippin.package.layout import Contents, PathLike
from pippin.package.limits import Unreadable, damaged
from pippin.package.program import Model
from pippin.package.proto import Message, Model_pb2
from pippin.package.weights import WeightsFile

T = TypeVar("T")


def read(path: PathLike) -> Model:
    """Read an .mlpackage, or a bare .mlmodel, whose weights are then absent."""
    return _read_unmixed(path, _read)


def read_parts(path: PathLike) -> dict[Path, Model]:
    """Read each package of a folder of parts, in order, or else the one package at `path`."""
    return _read_unmixed(
        path, lambda found: {part: _read(part) for part in layout.packages_at(found)}
    )


def read_spec(path: PathLike) -> Message:
    """The `Model` protobuf of an .mlpackage or .mlmodel, as it is stored."""
    return _read_unmixed(path, _read_spec)


def _read_unmixed(path: PathLike, reader: Callable[[Path], T]) -> T:
    """Start again if a new package is swapped in meanwhile, so as never to mix the two."""
    with _naming(path):
        found = layout.locate(path)
        while True:
            identity = _identity(found)
            try:
                result = reader(found)
            except (PippinError, OSError):
                if _identity(found) == identity:
                    raise
            else:
                if _identity(found) == identity:
                    return result


def _read_spec(path: Path) -> Message:
    contents = _contents(path)
    return _parse(contents.specification() if contents else path)


def _read(path: Path) -> Model:
    with _naming(path):
        contents = _contents(path)
        if contents is None:
            return Decoder(open_weights=None).model(_parse(path))
        open_file = cache(WeightsFile)
        decoder = Decoder(cache(lambda file_name: open_file(contents.weights(file_name))))
        model = decoder.model(_parse(contents.specification()))
        model.attachments = contents.attachments()
        return model


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_ctime_ns


@contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise PippinError(f"Cannot read {path}: {error}") from None
    except OSError as error:
        raise PippinError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _contents(path: Path) -> Contents | None:
    """The files of a package; None for a bare specification."""
    if layout.is_package(path):
        return Contents(path)
    if path.is_file() and path.suffix == ".mlmodel":
        return None
    if path.suffix == ".mlmodelc" or (path / "coremldata.bin").exists():
        raise Unreadable(
            "it is a compiled model (.mlmodelc), which only Core ML itself can load. Use the"
            " .mlpackage that it was compiled from."
        )
    if parts := layout.parts(path):
        raise Unreadable(
            f"it is a folder of packages ({', '.join(part.name for part in parts)}). Name one of"
            " them, or use `pippin generate` or `pippin.load_lm` if it is a split language model."
        )
    if path.is_dir() and path.suffix == layout.SUFFIX:
        raise damaged(f"{layout.MANIFEST} is missing")
    raise Unreadable(f"it is not a Core ML package, which is a folder with a {layout.MANIFEST}.")


def _parse(file: Path) -> Message:
    layout.require_specification_size(file.stat().st_size)
    try:
        return Model_pb2.Model.FromString(file.read_bytes())
    except DecodeError:
        raise damaged("its specification is cut short, garbled or nested too deeply") from None
