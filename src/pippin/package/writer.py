"""Write a package, streaming its weights. Equal models give equal files."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from pippin.errors import PippinError
from pippin.package import layout
from pippin.package.encoding import WEIGHTS_FILE, Blobs, encode_model
from pippin.package.layout import APPLE, PIPPIN, Item, Manifest, PathLike
from pippin.package.limits import Unreadable
from pippin.package.program import Model
from pippin.package.proto import Model_pb2
from pippin.package.weights import WeightsWriter

Progress = Callable[[int, int], object]
"""Told the bytes of weights done so far, and their total."""


def write(model: Model, folder: PathLike, progress: Progress | None = None) -> None:
    """Write into a new or empty folder. To replace a package, write within `atomic.staged`."""
    package = Path(folder)
    if package.exists() and (package.is_file() or layout.entries(package)):
        raise PippinError(f"{package} already exists.")
    spec = Model_pb2.Model()
    blobs: Blobs = defaultdict(list)
    encode_model(model, spec, blobs)
    try:
        layout.require_specification_size(spec.ByteSize())
        layout.require_attachable({name: len(data) for name, data in model.attachments.items()})
    except Unreadable as error:
        raise PippinError(f"Cannot write this model: {error}") from None

    data = package / layout.DATA
    root = _item(APPLE, "model.mlmodel", "CoreML Model Specification")
    weights = _item(APPLE, "weights", "CoreML Model Weights")
    (data / weights.path).mkdir(parents=True)
    _write_weights(blobs, data / APPLE / WEIGHTS_FILE, progress)
    (data / root.path).write_bytes(spec.SerializeToString(deterministic=True))

    attachments = [_item(PIPPIN, name, "Pippin attachment") for name in sorted(model.attachments)]
    for item in attachments:
        (data / item.path).parent.mkdir(parents=True, exist_ok=True)
        (data / item.path).write_bytes(model.attachments[item.name])
    manifest = Manifest.listing(root, weights, *attachments)
    (package / layout.MANIFEST).write_bytes(manifest.model_dump_json(indent=4).encode() + b"\n")


def _item(author: str, name: str, description: str) -> Item:
    return Item(author=author, description=description, name=name, path=f"{author}/{name}")


def _write_weights(blobs: Blobs, path: Path, progress: Progress | None) -> None:
    done, total = 0, sum(constant.nbytes for constant in blobs)

    def advance(written: int) -> None:
        nonlocal done
        done += written
        if progress:
            progress(done, total)

    def numbered(number: int) -> Path:
        return path.with_stem(f"{path.stem}_{number}") if number else path

    # Written even with no blobs: Git and the Hub drop an empty folder, and Core ML then refuses
    # the manifest.
    with ExitStack() as files:
        writer = WeightsWriter(lambda n: files.enter_context(numbered(n).open("x+b")), advance)
        last = 0
        for constant, references in blobs.items():
            number, offset = writer.add(constant)
            last = max(last, number)
            for reference in references:
                reference.fileName = reference.fileName.replace(path.name, numbered(number).name)
                reference.offset = offset
        writer.finish()
    numbered(last + 1).unlink(missing_ok=True)
