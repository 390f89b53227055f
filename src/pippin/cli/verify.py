"""`pippin verify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pippin.cli import options, startup
from pippin.cli.output import JsonFlag, emit
from pippin.errors import Mismatch


@options.flags("samples", "tolerance", "adapters", "report", "trust_remote_code", "allow_pickle")
def verify(
    package: Annotated[Path, typer.Argument(help="An .mlpackage, or its Hub id.")],
    source: Annotated[
        str, typer.Argument(help="A Hub id, a checkpoint's folder, a .pt2 file or a recording.")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]FILE...", help="Your own inputs, as `pippin run` takes them."
        ),
    ] = None,
    *,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Record the inputs and PyTorch's outputs, for a Mac."),
    ] = None,
    compute_units: Annotated[
        list[str] | None,
        typer.Option(
            metavar="UNITS",
            help="On a Mac, report on these too: all, cpu_only, cpu_and_gpu or cpu_and_ne."
            " Repeatable. With a recording, each by default.",
        ),
    ] = None,
    box_format: options.Boxes = None,
    boxes_in_pixels: options.InPixels = None,
    as_json: JsonFlag = False,
    **chosen: Any,
) -> None:
    """Run a saved package against the model that it was converted from, or a recording of it."""
    startup.import_coremltools_alone()
    from pippin import conversion
    from pippin.runtime import files, load

    given = (
        files.read_inputs(inputs, load(package, "portable").interface.inputs) if inputs else None
    )
    try:
        chosen |= {"save": save, "compute_units": compute_units}
        chosen["detector"] = options.detector(box_format=box_format, in_pixels=boxes_in_pixels)
        agreement = conversion.verify(package, source, inputs=given, **chosen)
    except Mismatch as mismatch:
        native = getattr(mismatch, "runs", [])
        emit({"matches": False, "message": str(mismatch), "native": native}, str(mismatch), as_json)
        raise typer.Exit(1) from None
    emit({"matches": True, "verification": agreement}, f"Verified: {agreement}", as_json)
