"""Core ML as a format of `transformers.exporters`. Importing this module registers it."""

import shutil
import tempfile
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.exporters.auto import register_backend
from transformers.exporters.base import HfExporter
from transformers.exporters.configs import ExportConfigMixin
from transformers.exporters.metadata import ExportMetadata
from transformers.exporters.runners.base import ModelRunner

from pippin.conversion import convert
from pippin.options import Precision, SizeChoices, TargetName
from pippin.package import layout, origins
from pippin.package.atomic import staged
from pippin.runtime import load

FORMAT = "coreml"


@dataclass
class CoreMLConfig(ExportConfigMixin):
    """The fields are those of `pippin.convert`."""

    export_format: str = FORMAT
    dynamic_shapes: Any = None
    sizes: SizeChoices | None = None
    precision: Precision = "auto"
    compress: Any = None
    target: TargetName = "ios18"
    verify: bool = True

    # transformers asks every configuration for one. `compress` takes its place.
    quantizer = None


@dataclass(eq=False)
class Package:
    """An exported program: a package on disk."""

    path: Path


class CoreMLExporter(HfExporter):
    export_format = FORMAT
    config_class = CoreMLConfig
    program_suffix = layout.SUFFIX

    def export_program(
        self, model: Any, sample_inputs: MutableMapping[str, Any], config: Any
    ) -> tuple[Package, ExportMetadata]:
        folder = tempfile.mkdtemp(prefix="pippin-")
        package = Package(Path(folder, f"model{layout.SUFFIX}"))
        weakref.finalize(package, shutil.rmtree, folder, ignore_errors=True)
        options = {name: value for name, value in config if name != "export_format"}
        convert(model, kwargs=dict(sample_inputs), path=package.path, **options)
        return package, ExportMetadata(
            architecture=type(model).__name__,
            export_dtype=str(next(model.parameters()).dtype).removeprefix("torch."),
            export_device="cpu",
            kwargs={name: {} for name in sample_inputs},
        )

    @classmethod
    def save_program(cls, program: Package, path: str | Path) -> None:
        with staged(path, [program.path]) as copy:
            shutil.copytree(program.path, copy)

    @classmethod
    def load_program(cls, path: str | Path) -> Package:
        return Package(Path(path))

    @classmethod
    def program_files(cls, filename: str) -> list[str]:
        apple = [f"{layout.APPLE}/{name}" for name in ("model.mlmodel", "weights/weight.bin")]
        data = [*apple, f"{layout.PIPPIN}/{origins.ATTACHMENT}"]
        return [
            f"{filename}/{layout.MANIFEST}",
            *(f"{filename}/{layout.DATA}/{name}" for name in data),
        ]


class CoreMLRunner(ModelRunner):
    def __init__(self, program: Package, metadata: ExportMetadata, device: Any) -> None:
        self.metadata = metadata
        self._program = program
        self._device = torch.device(device or "cpu")
        self._model = load(program.path, device=self._device)

    @property
    def device(self) -> torch.device:
        return self._device

    @classmethod
    def from_program(
        cls, program: Package, metadata: ExportMetadata, device: Any = None
    ) -> "CoreMLRunner":
        return cls(program, metadata, device)

    def __call__(
        self, share_inputs: bool = True, share_outputs: bool = False, **kwargs: Any
    ) -> Any:
        return self._model(**kwargs)


register_backend(CoreMLExporter, CoreMLRunner)
