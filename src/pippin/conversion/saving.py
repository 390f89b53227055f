"""The steps that every conversion ends with: write, and verify what was written."""

import shutil
from pathlib import Path

from pippin.conversion.job import Job, Verification
from pippin.conversion.options import Options
from pippin.errors import Mismatch
from pippin.package import layout, origins
from pippin.package.layout import PathLike
from pippin.package.program import Model
from pippin.package.reader import read_parts
from pippin.package.writer import write
from pippin.progress import Steps


def save(
    job: Job, folder: Path | None, options: Options, steps: Steps
) -> tuple[list[Model], Verification | None]:
    """Writes the job's package to a staged path. Verification runs the bytes that were written.

    With no folder, the models are verified in memory, to be compressed and written later.
    """
    verifies = options.verify or job.needs_verifying()

    def attempt() -> tuple[list[Model], Verification | None]:
        models = job.models()
        for model in models:
            model.author, model.license = options.author, options.license
            model.description, model.version = options.description, options.version
        if folder:
            write_parts(models, folder, steps)
        if not verifies:
            return models, None
        with steps.step("Verifying against PyTorch"):
            return models, job.verify(read_with_origins(folder) if folder else models)

    try:
        return attempt()
    except Mismatch:
        with steps.step("Finding what needs float32"):
            if not verifies or not job.mend():
                raise
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return attempt()


def write_parts(models: list[Model], folder: Path, steps: Steps) -> None:
    for number, model in enumerate(models, 1):
        origins.attach(model)
        with steps.step("Writing weights") as advance:
            write(model, folder if len(models) == 1 else layout.part_path(folder, number), advance)


def read_with_origins(folder: PathLike) -> list[Model]:
    models = list(read_parts(folder).values())
    for model in models:
        origins.restore(model)
    return models
