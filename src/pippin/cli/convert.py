"""`pippin convert`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from pippin.cli import options, startup
from pippin.cli.output import JsonFlag, emit
from pippin.errors import PippinError


@options.flags()
def convert(
    source: options.Source,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The .mlpackage or .pte to write. By default a new one, named after the source.",
        ),
    ] = None,
    *,
    box_format: options.Boxes = None,
    boxes_in_pixels: options.InPixels = None,
    iou_threshold: options.IouThreshold = None,
    confidence_threshold: options.ConfidenceThreshold = None,
    rules: options.Rules = None,
    method: options.Method = None,
    block_size: options.BlockSize = None,
    group_size: options.GroupSize = None,
    rotation: options.Rotation = None,
    as_json: JsonFlag = False,
    **chosen: Any,
) -> None:
    """Convert a model to a Core ML package, and verify it against PyTorch."""
    startup.import_coremltools_alone()
    output = output or _new_path(source)
    from pippin import conversion

    thresholds = {"iou_threshold": iou_threshold, "confidence_threshold": confidence_threshold}
    described = options.detector(box_format=box_format, in_pixels=boxes_in_pixels, **thresholds)
    chosen["detector"] = described or chosen["detector"]
    request = options.compression(chosen, rules, method, block_size, group_size, rotation)
    report = conversion.convert(source, path=output, compress=request, progress=True, **chosen)
    emit(report, str(report), as_json)


def _new_path(source: str) -> Path:
    name = re.sub(r"\.(py(:\w*)?|pt2?|pth|torchscript)$", "", Path(source).absolute().name)
    if (path := Path(f"{name}.mlpackage")).exists():
        raise PippinError(f"{path} exists. To replace it, or to write another, name it with -o.")
    return path
