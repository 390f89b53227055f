"""`pippin explain`."""

from typing import Any

import typer

from pippin.cli import options
from pippin.cli.output import JsonFlag, emit
from pippin.errors import PippinError, Refused


@options.flags(
    "target",
    "shapes",
    "sizes",
    "outputs",
    "labels",
    "detector",
    "layout",
    "context",
    "trust_remote_code",
    "allow_pickle",
)
def explain(source: options.Source, *, as_json: JsonFlag = False, **chosen: Any) -> None:
    """List the calls of a model that cannot be converted, and why. Writes nothing."""
    from pippin import conversion

    refusals, split = conversion.explain(source, **chosen), None
    text = str(Refused(refusals)) if refusals else "Every call converts."
    if refusals:
        try:
            split = conversion.split(source, **chosen)
        except PippinError as error:
            text += f"\n\n--fallback would not help. {error}"
    if split:
        text += f"\n\nWith --fallback: {split}.\n{split.listing()}"
    emit({"refusals": refusals, "split": split}, text, as_json)
    if refusals:
        raise typer.Exit(1)
