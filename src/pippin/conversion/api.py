"""`convert` and `explain`."""

import time
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pippin.checker import checked
from pippin.compression import Compression
from pippin.conversion.compressing import Request, save_compressed, verify_compressed
from pippin.conversion.images import Image
from pippin.conversion.options import Labels, Options, Precision, SizeChoices
from pippin.conversion.report import Report, size_on_disk
from pippin.conversion.saving import planner_for, save
from pippin.conversion.sources import draft_for, local_paths
from pippin.errors import Refusal, Refused
from pippin.isolation import isolated
from pippin.package.atomic import output_path, staged
from pippin.package.language_model import Layout
from pippin.package.layout import PathLike
from pippin.package.types import TargetName
from pippin.partition import Split
from pippin.progress import Steps


@isolated()
def convert(
    model: Any,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    *,
    path: PathLike,
    dynamic_shapes: Any = None,
    sizes: SizeChoices | None = None,
    precision: Precision = "auto",
    target: TargetName = "ios18",
    fallback: bool | None = None,
    verify: bool = True,
    samples: Any = None,
    tolerance: float | None = None,
    compress: Request = None,
    max_size: int | str | None = None,
    calibration: Any = None,
    layout: Layout | None = None,
    context: int | None = None,
    parts: int | None = None,
    tokenizer: Any = None,
    images: Mapping[str, Image] | None = None,
    labels: Labels | None = None,
    author: str = "",
    license: str = "",
    description: str = "",
    version: str = "",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: bool = False,
) -> Report:
    """Converts a model to a Core ML package at `path`, which changes only if all goes well.

    Args:
        model: A module, an exported program or its .pt2 file, a Hub id or a checkpoint's folder,
            or a dict of `Entry` by name.
        args, kwargs: An example call. A causal language model given none gets a cache as state.
        dynamic_shapes: The flexible sizes, as `torch.export.export` takes them.
        sizes: The values of those Dims by name: lists to combine, or a list of combinations.
        precision: "auto" is float16 wherever that is safe.
        target: The oldest OS that must load the package.
        fallback: Whether calls that Core ML cannot run go to the CPU. By default they do only for
            a `path` that ends in .pte, which gets an ExecuTorch program.
        verify: Whether to run the saved package against PyTorch.
        samples: More real calls to verify with, in the forms that `calibration` takes.
        tolerance: The relative error allowed, by default 0.01; for a language model the mean KL
            divergence, by default 0.005. If it is given, a compressed package is held to it too.
        compress: A weight format such as "int4", or a `Compression` for rules and more.
        max_size: The most that the package may take, such as "80MB". Formats are chosen to fit.
        calibration: For compression, texts for a language model, or the inputs of some calls.
        layout: For a language model, "gpu" (the default), "swift" or "ane".
        context: The most tokens that its cache holds. By default 2048, or the model's own limit.
        parts: Into how many packages to cut the "ane" layout. By default, as few as fit.
        tokenizer: A tokenizer, Hub id or folder, if not the checkpoint's own.
        images: The inputs and outputs that an app sees as images, by name.
        labels: The classes of the first output. They make the package a Core ML classifier.
        author, license, description, version: What Xcode shows of the package.
        trust_remote_code: Whether to run a checkpoint's own Python code.
        allow_pickle: Whether to load pickled weights, which can run code.
        progress: Whether to show each step on standard error.

    Raises:
        Refused: With every call that cannot be converted.
        Mismatch: If the package differs from PyTorch, or collapses when compressed.
    """
    started, steps = time.perf_counter(), Steps(progress)
    options = Options.of(
        dynamic_shapes=dynamic_shapes,
        sizes=sizes,
        precision=precision,
        target=target,
        fallback=fallback,
        verify=verify,
        samples=samples,
        tolerance=tolerance,
        compress=compress,
        max_size=max_size,
        calibration=calibration,
        layout=layout,
        context=context,
        parts=parts,
        tokenizer=tokenizer,
        images=images,
        labels=labels,
        author=author,
        license=license,
        description=description,
        version=version,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        for_executorch=Path(path).suffix == ".pte",
    )
    if options.for_executorch:
        import_module("pippin.executorch")  # It says how to install the extra, if need be.
    destination = output_path(path, ".pte" if options.for_executorch else ".mlpackage")
    with staged(destination, local_paths(model)) as file:
        with steps.step("Capturing and lowering"):
            draft, options = draft_for(model, args, kwargs, options)
        draft.log()
        compression = None
        if draft.quantized and not options.compression:
            options = replace(options, compression=Compression("none"))
        saved = save(draft, None if options.compression else file, options, steps)
        models = saved.models
        if request := options.compression:
            models, compression = save_compressed(models, request, file, verify, steps, draft)
            if saved.verifier:
                verify_compressed(saved.verifier, file, options, steps)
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
