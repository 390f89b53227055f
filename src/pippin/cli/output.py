"""What commands share for printing. Text from users and packages always stays text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def emit(data: Any, text: str, as_json: bool) -> None:
    """Print a report as `text`, or `data` as JSON. Dataclasses, enums and paths are fine in it."""
    if as_json:
        from pydantic_core import to_jsonable_python

        loose = json.dumps(to_jsonable_python(data, fallback=str))
        # JSON has no numbers for infinity and NaN, so they become strings.
        print(json.dumps(json.loads(loose, parse_constant=str), indent=2))
    else:
        print(printable(text))


def printable(text: str) -> str:
    """Text with control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Rows as aligned columns. Nothing is wrapped or cut, so that names can be searched for."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def console(stderr: bool = False) -> "Console":
    """A Rich console, for progress and styles, that never reads text as markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
