"""`pippin verify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pippin.cli import options, startup
from pippin.cli.output import JsonFlag, emit
from pippin.errors import Mismatch


@options.flags("samples", "tolerance", "trust_remote_code", "allow_pickle")
def verify(
    package: Annotated[Path, typer.Argument(help="An .mlpackage.")],
    source: options.Source,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]FILE...", help="Your own inputs, as `pippin run` takes them."
        ),
    ] = None,
    *,
    as_json: JsonFlag = False,
    **chosen: Any,
) -> None:
    """Run a saved package against the model that it was converted from."""
    startup.import_coremltools_alone()
    from pippin import conversion
    from pippin.runtime import files, load

    given = (
        files.read_inputs(inputs, load(package, "portable").interface.inputs) if inputs else None
    )
    try:
        agreement = conversion.verify(package, source, inputs=given, **chosen)
    except Mismatch as mismatch:
        emit({"matches": False, "message": str(mismatch)}, str(mismatch), as_json)
        raise typer.Exit(1) from None
    emit({"matches": True, "verification": agreement}, f"Verified: {agreement}", as_json)
