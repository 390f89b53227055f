"""`convert` and `explain`."""

import time
from importlib import import_module
from pathlib import Path
from typing import Any

from pippin.checker import checked
from pippin.conversion.compressing import save_compressed, save_quantized, verify_compressed
from pippin.conversion.options import Options
from pippin.conversion.report import Report, size_on_disk
from pippin.conversion.reporting import reporting
from pippin.conversion.saving import Saved, planner_for, save
from pippin.conversion.sources import draft_for, local_paths
from pippin.errors import Refusal, Refused
from pippin.isolation import isolated
from pippin.options import takes_options
from pippin.package import whisperkit
from pippin.package.atomic import output_path, staged
from pippin.package.layout import PathLike
from pippin.package.reader import read_parts
from pippin.partition import Split
from pippin.progress import Steps
from pippin.runtime import mac
from pippin.runtime.noise import fixed_noise
from pippin.verification.agreement import Kind
from pippin.verification.native import also_natively


@isolated()
@fixed_noise()
@takes_options
def convert(
    model: Any,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    *,
    path: PathLike,
    progress: bool = False,
    **chosen: Any,
) -> Report:
    """Converts a model to a Core ML package at `path`, which changes only if all goes well.

    Args:
        model: A module, an exported program or its .pt2 file, a Hub id or a checkpoint's folder,
            or a dict of `Entry` by name.
        args, kwargs: An example call. A causal language model given none gets a cache as state.
        progress: Whether to show each step on standard error.
        {options}

    Raises:
        Refused: With every call that cannot be converted.
        Mismatch: If the package differs from PyTorch, or collapses when compressed.
    """
    started, steps = time.perf_counter(), Steps(progress)
    options = Options.of(**chosen, for_executorch=Path(path).suffix == ".pte")
    if options.for_executorch:
        import_module("pippin.executorch")  # It says how to install the extra, if need be.
    if options.layout == whisperkit.LAYOUT:
        destination, kind = whisperkit.folder_path(path), whisperkit.FOLDER
    else:
        destination = output_path(path, ".pte" if options.for_executorch else ".mlpackage")
        kind = None
    sources = local_paths(model)
    with (
        staged(destination, sources, kind) as file,
        reporting(options.report, destination, sources, steps) as evidence,
    ):
        with steps.step("Capturing and lowering"):
            draft, options = draft_for(model, args, kwargs, options)
        draft.log()
        draft = evidence.watching(draft, file)
        compression = None
        if draft.quantized and not options.compression:
            saved, compression = save_quantized(draft, file, options, steps)
        else:
            saved = save(draft, None if options.compression else file, options, steps)
        models, evidence.agreement = saved.models, saved.agreement
        if request := options.compression:
            models, compression = save_compressed(
                models, request, file, options.verify, steps, evidence, draft
            )
            if saved.verifier:
                verify_compressed(saved.verifier, file, options, steps)
        if options.verify and not options.for_executorch:
            _verify_on_a_mac(saved, file, options, steps)
        findings = checked(models)
        size = size_on_disk(file)
    results = {
        "compression": compression,
        "verification": saved.agreement,
        "split": draft.split,
        "kept_in_float32": saved.kept_in_float32,
        "findings": findings,
    }
    return Report.of(models, destination, size, started, **results, **draft.reported)


def _verify_on_a_mac(saved: Saved, file: Path, options: Options, steps: Steps) -> None:
    verifier, trials = saved.verifier, None
    if not (mac.is_mac() and verifier and saved.agreement):
        return
    if options.compression:
        verifier.tolerance = options.tolerance or verifier.collapse
        trials = [x for x in verifier.trials if x.kind is Kind.GIVEN] or verifier.trials[:1]
    with steps.step("Verifying on Core ML"):
        also_natively(saved.agreement, verifier, read_parts(file), trials)


@isolated()
def explain(
    model: Any, args: Any = (), kwargs: dict[str, Any] | None = None, **options: Any
) -> list[Refusal]:
    """Every call that `convert` would refuse, given the same options. Nothing is written."""
    options["fallback"] = False
    try:
        checked(planner_for(*draft_for(model, args, kwargs, Options.of(**options))).models())
    except Refused as refused:
        return refused.refusals
    return []


@isolated()
def split(
    model: Any, args: Any = (), kwargs: dict[str, Any] | None = None, **options: Any
) -> Split | None:
    """How `fallback=True` would share a model with the CPU. None if it converts whole."""
    options["fallback"] = True
    return draft_for(model, args, kwargs, Options.of(**options))[0].split
