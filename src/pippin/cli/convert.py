"""`pippin convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pippin.cli import options, startup
from pippin.cli.output import JsonFlag, emit


def convert(
    source: options.Source,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .mlpackage or .pte to write.")
    ],
    precision: Annotated[
        Literal["auto", "float16", "float32"],
        typer.Option(help="auto is float16 wherever that is safe."),
    ] = "auto",
    target: options.Target = "ios18",
    sizes: options.Sizes = None,
    layout: options.Layout = None,
    context: options.Context = None,
    parts: Annotated[int | None, typer.Option(help="Cut the ane layout into this many.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Another Hub id or folder.")] = None,
    author: Annotated[str, typer.Option(help="Shown in Xcode.")] = "",
    license: Annotated[str, typer.Option(help="Shown in Xcode.")] = "",
    description: Annotated[str, typer.Option(help="Shown in Xcode.")] = "",
    fallback: Annotated[
        bool | None,
        typer.Option(help="Run on the CPU what Core ML cannot. The default only for a .pte."),
    ] = None,
    verify: Annotated[bool, typer.Option(help="Run the saved package against PyTorch.")] = True,
    samples: options.Samples = None,
    tolerance: options.Tolerance = None,
    compress: options.Compress = None,
    rules: options.Rules = None,
    method: options.Method = None,
    block_size: options.BlockSize = None,
    group_size: options.GroupSize = None,
    max_size: options.MaxSize = None,
    calibration: options.Calibration = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow_pickle: options.AllowPickle = False,
    as_json: JsonFlag = False,
) -> None:
    """Convert a model to a Core ML package, and verify it against PyTorch."""
    chosen_sizes = options.parse_sizes(sizes)
    startup.import_coremltools_alone()
    from pippin import conversion

    report = conversion.convert(
        source,
        path=output,
        sizes=chosen_sizes,
        precision=precision,
        target=target,
        fallback=fallback,
        verify=verify,
        samples=samples or None,
        tolerance=tolerance,
        compress=options.compression(
            compress, rules, method, block_size, group_size, max_size, calibration
        ),
        layout=layout,
        context=context,
        parts=parts,
        tokenizer=tokenizer,
        author=author,
        license=license,
        description=description,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        progress=True,
    )
    emit(report, str(report), as_json)
