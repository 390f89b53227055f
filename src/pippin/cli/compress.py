"""`pippin compress`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pippin.cli import options, startup
from pippin.cli.output import JsonFlag, emit


@options.flags("compress", "max_size", "calibration", "report")
def compress(
    package: Annotated[Path, typer.Argument(help="An .mlpackage, a folder of parts or a Hub id.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .mlpackage to write.")],
    *,
    rules: options.Rules = None,
    method: options.Method = None,
    block_size: options.BlockSize = None,
    group_size: options.GroupSize = None,
    rotation: options.Rotation = None,
    verify: Annotated[bool, typer.Option(help="Measure the loss, and run the result.")] = True,
    as_json: JsonFlag = False,
    **chosen: Any,
) -> None:
    """Compress any package's weights, by default to int8, and measure the loss."""
    startup.import_coremltools_alone()
    from pippin import conversion

    if chosen["compress"] is None and chosen["max_size"] is None:
        chosen["compress"] = "int8"
    request = options.compression(chosen, rules, method, block_size, group_size, rotation)
    report = conversion.compress(
        package, output, request, verify=verify, report=chosen["report"], progress=True
    )
    emit(report, str(report), as_json)
