"""`pippin compress`."""

from pathlib import Path
from typing import Annotated

import typer

from pippin.cli import options, startup
from pippin.cli.output import JsonFlag, emit


def compress(
    package: Annotated[Path, typer.Argument(help="An .mlpackage, or a folder of its parts.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .mlpackage to write.")],
    format: options.Compress = None,
    rules: options.Rules = None,
    method: options.Method = None,
    block_size: options.BlockSize = None,
    group_size: options.GroupSize = None,
    max_size: options.MaxSize = None,
    calibration: options.Calibration = None,
    verify: Annotated[bool, typer.Option(help="Measure the loss, and run the result.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Compress any package's weights, by default to int8, and measure the loss."""
    startup.import_coremltools_alone()
    from pippin import conversion

    if format is None and max_size is None:
        format = "int8"
    request = options.compression(
        format, rules, method, block_size, group_size, max_size, calibration
    )
    report = conversion.compress(package, output, request, verify=verify, progress=True)
    emit(report, str(report), as_json)
