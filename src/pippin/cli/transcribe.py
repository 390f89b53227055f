"""`pippin transcribe`: text from sound."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pippin.cli.generate import Adapter, Backend
from pippin.cli.output import emit


def transcribe(
    package: Annotated[str, typer.Argument(help="A speech model made by `pippin convert`.")],
    audio: Annotated[Path, typer.Argument(help="An audio or video file, of any length.")],
    language: Annotated[
        str | None, typer.Option(help="Such as de or German. By default, it is detected.")
    ] = None,
    task: Annotated[
        Literal["transcribe", "translate"] | None,
        typer.Option(help="translate writes English, whatever is spoken."),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="Text that might have come before, such as names to spell.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with timestamps.")] = False,
    srt: Annotated[bool, typer.Option("--srt", help="Print subtitles.")] = False,
    adapter: Adapter = None,
    backend: Backend = "auto",
) -> None:
    """Write down what is said in a recording."""
    if as_json and srt:
        raise typer.BadParameter("Give --json or --srt, and not both.")
    from pippin.generation.loading import load_transcriber

    transcript = load_transcriber(package, adapter=adapter, backend=backend).transcribe(
        audio, language=language, task=task, prompt=prompt, timestamps=as_json or srt, progress=True
    )
    emit(transcript, transcript.srt().removesuffix("\n") if srt else transcript.text, as_json)
