"""Core ML as a format of `transformers.exporters`. Importing this module registers it."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.exporters.auto import register_backend
from transformers.exporters.base import (
    EXPORT_MANIFEST_FILE,
    ExportedComponent,
    ExportedModel,
    HfExporter,
)
from transformers.exporters.configs import ExportConfigMixin
from transformers.exporters.metadata import ExportMetadata
from transformers.exporters.runners.base import ModelRunner

from pippin.conversion import convert
from pippin.errors import PippinError
from pippin.generation import Generator, load_generator
from pippin.options import Precision, SizeChoices, TargetName
from pippin.package import hub, layout, origins
from pippin.package.atomic import staged
from pippin.package.language_model import LanguageModel
from pippin.package.reader import read
from pippin.recipes.source import is_language_model
from pippin.runtime import Record, load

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


def _converted(model: Any, config: Any, **options: Any) -> Package:
    folder = tempfile.mkdtemp(prefix="pippin-")
    package = Package(Path(folder, f"model{layout.SUFFIX}"))
    weakref.finalize(package, shutil.rmtree, folder, ignore_errors=True)
    options |= {name: value for name, value in config if name != "export_format"}
    convert(model, path=package.path, **options)
    return package


def _metadata(model: Any, inputs: Iterable[str]) -> ExportMetadata:
    return ExportMetadata(
        architecture=type(model).__name__,
        export_dtype=str(next(model.parameters()).dtype).removeprefix("torch."),
        export_device="cpu",
        kwargs={name: {} for name in inputs},
    )


class CoreMLExporter(HfExporter):
    export_format = FORMAT
    config_class = CoreMLConfig
    program_suffix = layout.SUFFIX

    def export_program(
        self, model: Any, sample_inputs: MutableMapping[str, Any], config: Any
    ) -> tuple[Package, ExportMetadata]:
        return _converted(model, config, kwargs=dict(sample_inputs)), _metadata(
            model, sample_inputs
        )

    def export_for_generation(
        self, model: Any, sample_inputs: MutableMapping[str, Any], config: Any, **stages: Any
    ) -> ExportedModel:
        """One package that `pippin.load_lm` opens. Its cache is state, so it needs no stages."""
        if not is_language_model(model) or not isinstance(config, CoreMLConfig):
            raise PippinError(
                "Give export_for_generation a causal language model and one CoreMLConfig. For"
                " another model, use pippin.convert."
            )
        # transformers keeps a tokenizer beside an export, and would not download one inside it.
        package = _converted(model, config, tokenizer=False)
        component = ExportedComponent(package, _metadata(model, ["input_ids", "attention_mask"]))
        settings = stages.get("generation_config")
        return ExportedModel({"model": component}, FORMAT, model.config, settings)

    @classmethod
    def save_program(cls, program: Package, path: str | Path) -> None:
        path = Path(path)
        # `save_pretrained` saves to a temporary folder and renames from there, which cannot
        # replace a folder. So a package that it saved before is replaced here.
        earlier, is_aside = path.parent.parent / path.name, path.parent.name.startswith("tmp")
        if is_aside and earlier.is_dir() and earlier.with_name(EXPORT_MANIFEST_FILE).is_file():
            if earlier.samefile(program.path):
                return
            path = earlier
        with staged(path, [program.path]) as copy:
            shutil.copytree(program.path, copy)

    @classmethod
    def load_program(cls, path: str | Path) -> Package:
        # `program_files` is asked before any is read, so it cannot know of further weights files.
        try:
            read(path)
        except PippinError:
            hub.complete(Path(path))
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
        is_language = LanguageModel.read(read(program.path)) is not None
        self._model: Any = (load_generator if is_language else load)(
            program.path, device=self._device
        )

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
        if not isinstance(self._model, Generator):
            return self._model(**kwargs)
        if not torch.as_tensor(kwargs.get("attention_mask", True)).all():
            raise PippinError("A language model's package takes no padding. Give each text alone.")
        texts = kwargs["input_ids"].tolist()
        rows = [torch.from_numpy(self._model.session().feed(text)) for text in texts]
        return Record({"logits": torch.stack(rows)})


register_backend(CoreMLExporter, CoreMLRunner)
