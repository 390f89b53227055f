"""`pippin convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pippin.cli import options, startup
from pippin.cli.output import JsonFlag, emit


@options.flags()
def convert(
    source: options.Source,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .mlpackage or .pte to write.")
    ],
    *,
    rules: options.Rules = None,
    method: options.Method = None,
    block_size: options.BlockSize = None,
    group_size: options.GroupSize = None,
    as_json: JsonFlag = False,
    **chosen: Any,
) -> None:
    """Convert a model to a Core ML package, and verify it against PyTorch."""
    startup.import_coremltools_alone()
    from pippin import conversion

    request = options.compression(chosen, rules, method, block_size, group_size)
    report = conversion.convert(source, path=output, compress=request, progress=True, **chosen)
    emit(report, str(report), as_json)
