"""Compiles a segment into the blob that ExecuTorch's Core ML delegate reads."""

import hashlib
import json
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

from executorch.backends.apple.coreml import executorchcoreml
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from pippin.checker import checked
from pippin.compression import Compressed
from pippin.errors import PippinError
from pippin.executorch.edge import read_program
from pippin.executorch.specs import Settings
from pippin.lowering import finish, lower
from pippin.package import origins
from pippin.package.metadata import Loading
from pippin.package.program import Model
from pippin.package.reader import read
from pippin.package.writer import write

DELEGATE = "CoreMLBackend"
_ROOT, _PACKAGE, _METADATA = "lowered_module", "model.mlpackage", "metadata.json"


class _BackendName(str):
    """Reads as the stock backend's name, and equals only its own kind.

    ExecuTorch uses one name both to find a backend's class and, in the saved program, to find the
    delegate that runs it. Ours must be another class, for the same delegate.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BackendName)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_BackendName)


class Backend(BackendDetails):
    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        return PreprocessResult(pack(_compile(edge_program, Settings.of(compile_specs))))

    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        """Nothing here changes the program, so its weights need no copy."""
        return edge_program


Backend.__name__ = _BackendName(DELEGATE)


def _compile(program: ExportedProgram, settings: Settings) -> Model:
    lowered = lower(read_program(program), settings.target, precise=not settings.is_half)
    function = finish(lowered, half=settings.is_half)
    features = function.interface.inputs
    for index, feature in enumerate(features):
        if shapes := settings.listed_shapes.get(feature.name):
            features[index] = replace(feature, shape=shapes[0], ranges=None, enumerated=shapes)
    model = Model(settings.target, {"main": function})
    Loading(compute_units=settings.compute_units).store(model)
    if settings.compression:
        (model,) = Compressed([model], settings.compression).models
    checked([model])
    return model


def pack(model: Model) -> bytes:
    """The delegate pairs its arguments with the names in the metadata, by position."""
    interface = model.functions["main"].interface
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve() / _ROOT
        origins.attach(model)
        write(model, folder / _PACKAGE)
        metadata = {
            "inputNames": [feature.name for feature in interface.inputs],
            "outputNames": [feature.name for feature in interface.outputs],
            "identifier": f"executorch_{_identity(folder)}",
        }
        (folder / _METADATA).write_text(json.dumps(metadata))
        if not (blob := executorchcoreml.flatten_directory_contents(str(folder))):
            raise PippinError(f"ExecuTorch could not read back the segment in {folder}.")
        return blob


def unpack(blob: bytes, folder: Path) -> tuple[Model, list[str], list[str]]:
    """The package, which is read from `folder`, and the names of its inputs and outputs."""
    if not executorchcoreml.unflatten_directory_contents(blob, str(folder)):
        raise PippinError("ExecuTorch cannot unpack a Core ML segment of this program.")
    metadata = json.loads((folder / _ROOT / _METADATA).read_bytes())
    model = read(folder / _ROOT / _PACKAGE)
    origins.restore(model)
    return model, metadata["inputNames"], metadata["outputNames"]


def _identity(folder: Path) -> uuid.UUID:
    """Devices cache compiled models by identifier, so it has to change with the contents."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return uuid.UUID(bytes=digest.digest()[:16])
