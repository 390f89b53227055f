"""`pippin run`: one prediction, with inputs from files."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pippin.cli.output import JsonFlag, emit, table


def run(
    package: Annotated[Path, typer.Argument(help="An .mlpackage.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]FILE...",
            help="A .npy or image file for each input, or a .npz of them by name. Files with no"
            " name go to the inputs in order.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the outputs in this new .npz.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing .npz.")] = False,
    function: Annotated[str | None, typer.Option(help="The entry point or function.")] = None,
    show: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also give this intermediate value.")
    ] = None,
    find_nan: Annotated[
        bool, typer.Option("--find-nan", help="Name the op whose inf or NaN reaches an output.")
    ] = False,
    round_fp16: Annotated[
        bool, typer.Option(help="Round each fp16 result. A device may keep it in fp32 instead.")
    ] = True,
    emulate: Annotated[
        Literal["ane"] | None, typer.Option(help="Use the Neural Engine's reported numerics.")
    ] = None,
    backend: Literal["auto", "portable", "coreml"] = "auto",
    compute_units: Literal["all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"] | None = None,
    device: Annotated[str, typer.Option(help="The portable runtime's PyTorch device.")] = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Run a package once, from a new state, and describe or save its outputs."""
    from pippin.runtime import files, load

    if output is not None:
        output = files.destination(output, force)
    if backend == "auto" and (show or find_nan):
        backend = "portable"
    model = load(
        package, backend, function, compute_units, device, round_fp16=round_fp16, emulate=emulate
    )
    given = files.read_inputs(inputs or [], model.interface.inputs)
    state = model.make_state if model.interface.states else lambda: None
    if find_nan and (found := model.first_non_finite(given, state())):
        emit(
            {"op": found.operation.type, "name": found.name, "message": str(found)},
            str(found),
            as_json,
        )
        raise typer.Exit(1)
    values = model.run(given, state())
    if show:
        values |= model.intermediates(given, state(), show)
    if output is not None:
        files.save_outputs(values, output)
    summaries = {name: files.summarize(value) for name, value in values.items()}
    rows = [
        (name, "  ".join(f"{key}={fact}" for key, fact in summary.items()))
        for name, summary in summaries.items()
    ]
    emit({"outputs": summaries}, table(rows), as_json)
