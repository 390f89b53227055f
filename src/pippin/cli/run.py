"""`pippin run`: one prediction, with inputs from files."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pippin.cli import options
from pippin.cli.output import JsonFlag, emit, table


def run(
    package: Annotated[Path, typer.Argument(help="An .mlpackage, or its Hub id.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]FILE|TEXT...",
            help="A .npy or image file for each input, or a .npz of them by name. Files with no"
            " name go to the inputs in order. Text, for a package with a tokenizer, and an audio"
            " file, for one that takes samples.",
        ),
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="Text that might be taken for a file's name.")
    ] = None,
    pair: Annotated[
        str | None, typer.Option(help="The text's second segment, such as a question's context.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A new .npz for the outputs, or a .png or .jpg of the boxes, mask or depth.",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
    iou_threshold: options.IouThreshold = None,
    confidence_threshold: options.ConfidenceThreshold = None,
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
    from pippin.cli.inputs import Request, split_texts, text_logits
    from pippin.generation import load_generator
    from pippin.package import hub
    from pippin.package.language_model import TOKENIZER_FILE, LanguageModel
    from pippin.package.reader import read_parts
    from pippin.runtime import drawing, files, load

    if output is not None:
        output = files.destination(output, force)
    if backend == "auto" and (show or find_nan):
        backend = "portable"
    how: dict[str, Any] = {"backend": backend, "compute_units": compute_units, "device": device}
    how |= {"round_fp16": round_fp16, "emulate": emulate}
    path, (written, others) = hub.local(package), split_texts(inputs or [])
    first = next(iter(read_parts(path).values())) if written or text else None
    if first and TOKENIZER_FILE not in first.attachments:
        written, others = [], inputs or []
    written += text or []
    if written and first and LanguageModel.read(first):
        if others or pair or function or show or find_nan:
            raise typer.BadParameter(
                "With text, a language model takes no files, --pair, --function, --show or"
                " --find-nan."
            )
        _report(text_logits(load_generator(path, **how), written), [], output, as_json)
        return
    request = Request.of(load(path, function=function, **how), written, pair, others, not function)
    request.set_thresholds(iou_threshold, confidence_threshold)
    model, given = request.model, request.inputs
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
    if output is not None and files.is_picture(output):
        files.save_picture(drawing.draw(model, values, request.picture), output)
        output = None
    _report(values, request.tokens(values), output, as_json, request.objects(values))


def _report(
    values: dict[str, Any],
    tokens: list[list[dict[str, Any]]],
    output: Path | None,
    as_json: bool,
    objects: list[dict[str, Any]] | None = None,
) -> None:
    from pippin.runtime import files

    if output is not None:
        if files.is_picture(output):
            raise typer.BadParameter("A language model gives nothing to draw. Name a .npz.")
        files.save_outputs(values, output)
    summaries = {name: files.summarize(value) for name, value in values.items()}
    rows = [
        (name, "  ".join(f"{key}={fact}" for key, fact in summary.items()))
        for name, summary in summaries.items()
    ]
    labelled = (table((x["text"], x["label"], x["score"]) for x in text) for text in tokens)
    data: dict[str, Any] = {"outputs": summaries} | ({"tokens": tokens} if tokens else {})
    paragraphs = [table(rows), *labelled]
    if objects is not None:
        data["objects"] = objects
        found = [(str(x["label"]), f"{x['confidence']:.3f}", str(x["box"])) for x in objects]
        paragraphs.append(
            table([("label", "confidence", "left, top, right, bottom"), *found])
            if found
            else "Nothing found."
        )
    emit(data, "\n\n".join(paragraphs), as_json)
