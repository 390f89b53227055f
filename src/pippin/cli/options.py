"""The arguments that several commands share."""

from typing import Annotated, Literal

import typer

from pippin.errors import PippinError

Source = Annotated[str, typer.Argument(help="A Hub id, a checkpoint's folder or a .pt2 file.")]
Target = Annotated[
    Literal["ios17", "ios18", "ios26"], typer.Option(help="The oldest OS that must load it.")
]
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--sizes", metavar="NAME=16,32", help="The values of a flexible size. Repeat it for each."
    ),
]
Layout = Annotated[
    Literal["gpu", "swift", "ane"] | None,
    typer.Option(help="A language model's layout.  [default: gpu]"),
]
Context = Annotated[
    int | None, typer.Option(help="The most tokens in a language model's cache.  [default: 2048]")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python code.")
]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Load pickled weights, which can run code.")
]


def parse_sizes(given: list[str] | None) -> dict[str, list[int]] | None:
    sizes: dict[str, list[int]] = {}
    for item in given or ():
        name, _, values = item.partition("=")
        try:
            sizes.setdefault(name.strip(), []).extend(map(int, values.split(",")))
        except ValueError:
            raise PippinError(f"--sizes takes NAME=16,32, and was given {item!r}.") from None
    return sizes or None
