"""`pippin explain`."""

import typer

from pippin.cli import options
from pippin.cli.output import JsonFlag, emit
from pippin.errors import Refused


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
    from pippin import conversion

    refusals = conversion.explain(
        source,
        target=target,
        sizes=options.parse_sizes(sizes),
        layout=layout,
        context=context,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
    )
    emit(
        {"refusals": refusals},
        str(Refused(refusals)) if refusals else "Every call converts.",
        as_json,
    )
    if refusals:
        raise typer.Exit(1)
