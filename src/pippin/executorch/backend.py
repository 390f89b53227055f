"""Compiles a segment into the blob that ExecuTorch's Core ML delegate reads."""

import hashlib
import json
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

import torch
from executorch.backends.apple.coreml import executorchcoreml
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from pippin.checker import checked
from pippin.compression import Compressed
from pippin.errors import PippinError
from pippin.executorch.edge import read_program
from pippin.executorch.specs import Settings
from pippin.lowering import Caution, finish, lower, static_plan
from pippin.lowering.lowered import LoweredModel
from pippin.package import origins
from pippin.package.metadata import Loading
from pippin.package.program import Model
from pippin.package.reader import read
from pippin.package.writer import write
from pippin.runtime import from_model
from pippin.runtime.ops.control import EndlessLoop

DELEGATE = "CoreMLBackend"
_ROOT, _PACKAGE, _METADATA = "lowered_module", "model.mlpackage", "metadata.json"
_DEFERRED: ContextVar[list[LoweredModel] | None] = ContextVar("deferred", default=None)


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
        settings = Settings.of(compile_specs)
        segment = _lower(edge_program, settings)
        if (deferred := _DEFERRED.get()) is not None:
            deferred.append(segment)
            return PreprocessResult(str(len(deferred) - 1).encode())
        caution = Caution.OUTSIDE_LAYERS if settings.is_half else Caution.EVERYTHING
        lowered = segment.functions["main"]
        model = segment.assemble({"main": finish(lowered, static_plan(lowered, caution))})
        if settings.compression:
            (model,) = Compressed([model], settings.compression).models
        checked([model])
        predict_on_zeros(model)
        return PreprocessResult(pack(model))

    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        """Nothing here changes the program, so its weights need no copy."""
        return edge_program


Backend.__name__ = _BackendName(DELEGATE)


@contextmanager
def deferring() -> Iterator[list[LoweredModel]]:
    """Collects each segment unfinished, and leaves its number in the program in place of it."""
    segments: list[LoweredModel] = []
    token = _DEFERRED.set(segments)
    try:
        yield segments
    finally:
        _DEFERRED.reset(token)


def _lower(program: ExportedProgram, settings: Settings) -> LoweredModel:
    lowered = lower(read_program(program), settings.target, precise=not settings.is_half)
    features = lowered.function.interface.inputs
    for index, feature in enumerate(features):
        if shapes := settings.listed_shapes.get(feature.name):
            features[index] = replace(feature, shape=shapes[0], ranges=None, enumerated=shapes)
    shell = Model(settings.target, {})
    Loading(compute_units=settings.compute_units).store(shell)
    return LoweredModel({"main": lowered}, shell)


def predict_on_zeros(segment: Model) -> None:
    """Does as the delegate does while it loads a segment, and raises if that would never end.

    The delegate ignores an error and then clears the state, so nothing else can come of it.
    """
    function = segment.functions["main"]
    if any(op.type == "while_loop" for op in function.block.walk()):
        model = from_model(segment)
        zeros = {each.name: torch.zeros(each.shape) for each in function.interface.inputs}
        try:
            model.run(zeros, model.make_state())
        except PippinError as error:
            if isinstance(error.__context__, EndlessLoop):
                raise PippinError(
                    "The Core ML delegate would hang as it loads this program: it predicts once on"
                    " zeros, and a loop does not end on those. Limit the loop's trips in its"
                    " condition, or write an .mlpackage."
                ) from None


def feature_names(model: Model) -> tuple[list[str], list[str]]:
    interface = model.functions["main"].interface
    return [each.name for each in interface.inputs], [each.name for each in interface.outputs]


def pack(model: Model) -> bytes:
    """The delegate pairs its arguments with the names in the metadata, by position."""
    inputs, outputs = feature_names(model)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve() / _ROOT
        origins.attach(model)
        write(model, folder / _PACKAGE)
        metadata = {
            "inputNames": inputs,
            "outputNames": outputs,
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
