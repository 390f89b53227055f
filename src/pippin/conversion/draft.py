"""What every kind of source becomes: lowered functions, and how to check and store them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pippin.capture.quantized import Quantization
from pippin.checker import recommended_units
from pippin.compression.calls import Call, Sample
from pippin.conversion.options import Options
from pippin.errors import PippinError
from pippin.lowering import Caution, Lowered
from pippin.lowering.lowered import LoweredModel
from pippin.lowering.sharing import share_constants
from pippin.package import layout, origins, whisperkit
from pippin.package.layout import PathLike
from pippin.package.metadata import ComputeUnits, Loading
from pippin.package.program import Model
from pippin.package.reader import read_parts
from pippin.package.types import Target
from pippin.package.writer import write
from pippin.partition import Split
from pippin.progress import Steps
from pippin.verification.verifier import Verifier


def write_parts(models: Sequence[Model], folder: Path, steps: Steps) -> None:
    is_whisperkit = len(models) > 1 and whisperkit.is_whisperkit(models[0])
    part_path = whisperkit.part_path if is_whisperkit else layout.part_path
    for number, model in enumerate(models, 1):
        origins.attach(model)
        with steps.step("Writing weights") as advance:
            write(model, folder if len(models) == 1 else part_path(folder, number), advance)
    if is_whisperkit:
        whisperkit.write_tokenizer(folder, models[0].attachments)


def read_with_origins(folder: PathLike) -> list[Model]:
    models = list(read_parts(folder).values())
    for model in models:
        origins.restore(model)
    return models


@dataclass
class Draft:
    parts: list[LoweredModel]
    verifier: Callable[[Sequence[Model]], Verifier]
    """Makes the verifier, from the models in any precision."""
    caution: Caution = Caution.OUTSIDE_LAYERS
    """What `precision="auto"` starts from. At `CERTAIN`, it adds nothing to that."""
    decorate: Callable[[Model], None] = lambda _: None
    """Adds to each finished model."""
    write: Callable[[Sequence[Model], Path, Steps], None] = write_parts
    read: Callable[[Path], list[Model]] = read_with_origins
    needs_verifying: bool = False
    """Whether only a run can show that the package is right, so that it cannot be skipped."""
    examples: Callable[[], list[Call | Sample]] = list
    """For compression: a call of each entry point to make inputs like, and the user's samples."""
    quantized: Quantization | None = None
    """What is known of a quantized source, whose weights then keep their codes."""
    split: Split | None = None
    """How the model is shared with the CPU, if it is."""
    log: Callable[[], None] = lambda: None
    """Warns of what is left to the CPU."""
    reported: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the report that the models do not show."""


def one_package(functions: dict[str, Lowered], options: Options) -> LoweredModel:
    if len(functions) > 1 and options.target < Target.IOS18:
        raise PippinError(
            "Several entry points or varying sizes need several functions in the package, which"
            ' Core ML has only from ios18. Pass target="ios18".'
        )
    if len(functions) > 1:
        share_constants(each.function for each in functions.values())
    shell = Model(options.target, {}, next(iter(functions)))
    shell.attachments.update(options.attachments or {})
    for section in options.sections:
        section.store(shell)
    return LoweredModel(functions, shell)


def recommend_units(model: Model, preferred: ComputeUnits | None = None) -> None:
    if (units := recommended_units(model, preferred)) != "all":
        Loading(compute_units=units).store(model)
