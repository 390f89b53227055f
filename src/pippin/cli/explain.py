"""`pippin explain`."""

from typing import Any

import typer

from pippin.cli import options
from pippin.cli.output import JsonFlag, emit
from pippin.cli.startup import import_coremltools_alone
from pippin.errors import PippinError, Refused


def explain(
    source: options.Source,
    target: options.Target = "ios18",
    sizes: options.Sizes = None,
    layout: options.Layout = None,
    context: options.Context = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow_pickle: options.AllowPickle = False,
    as_json: JsonFlag = False,
) -> None:
    """List the calls of a model that cannot be converted, and why. Writes nothing."""
    import_coremltools_alone()
    from pippin import conversion

    choices: dict[str, Any] = {
        "target": target,
        "sizes": options.parse_sizes(sizes),
        "layout": layout,
        "context": context,
        "trust_remote_code": trust_remote_code,
        "allow_pickle": allow_pickle,
    }
    refusals, split = conversion.explain(source, **choices), None
    text = str(Refused(refusals)) if refusals else "Every call converts."
    if refusals:
        try:
            split = conversion.split(source, **choices)
        except PippinError as error:
            text += f"\n\n--fallback would not help. {error}"
    if split:
        text += f"\n\nWith --fallback: {split}.\n{split.listing()}"
    emit({"refusals": refusals, "split": split}, text, as_json)
    if refusals:
        raise typer.Exit(1)
