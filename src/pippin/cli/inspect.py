"""`pippin inspect`: what a package holds."""

from pathlib import Path
from typing import Annotated

import typer

from pippin.cli.output import JsonFlag, emit


def inspect(
    package: Annotated[Path, typer.Argument(help="An .mlpackage.")], as_json: JsonFlag = False
) -> None:
    """Show what a package holds."""
    from pippin.package.reader import read

    functions = list(read(package).functions)
    emit({"functions": functions}, "\n".join(functions), as_json)
