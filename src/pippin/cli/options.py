"""The arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pippin.errors import PippinError

if TYPE_CHECKING:
    from pippin.compression import Compression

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
Samples = Annotated[
    list[Path] | None,
    typer.Option(
        "--samples",
        "--sample",
        metavar="FILE",
        help="A text, or one call's inputs, to verify with too. Repeatable.",
    ),
]
Tolerance = Annotated[
    float | None,
    typer.Option(help="The relative error allowed, or the mean KL.  [default: 0.01, or 0.005]"),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python code.")
]
AllowPickle = Annotated[
    bool, typer.Option("--allow-pickle", help="Load pickled weights, which can run code.")
]
Compress = Annotated[
    str | None,
    typer.Option(
        "--compress",
        metavar="FORMAT",
        help="int8, int4, palette4, palette6, palette8 or w8a8; also palette2 and palette3.",
    ),
]
Rules = Annotated[
    list[str] | None,
    typer.Option("--rule", metavar="MODULE=FORMAT", help="Another format, or none, for a module."),
]
Method = Annotated[
    Literal["calibrated", "round"] | None,
    typer.Option(help="round is quick, and loses more.  [default: calibrated]"),
]
BlockSize = Annotated[
    int | None, typer.Option(help="Inputs per int4 scale; 0 is per channel.  [default: 32]")
]
GroupSize = Annotated[
    int | None, typer.Option(help="Channels per palette; 0 is per weight.  [default: 16]")
]
MaxSize = Annotated[
    str | None, typer.Option(metavar="80MB", help="Choose each layer's bits to fit this size.")
]
Calibration = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A text, or one call's inputs, to calibrate on. Repeatable."),
]


def compression(
    format: str | None,
    rules: list[str] | None,
    method: str | None,
    block_size: int | None,
    group_size: int | None,
    max_size: str | None,
    calibration: list[Path] | None,
) -> "Compression | None":
    from pippin.compression import Compression

    by_module = {}
    for rule in rules or ():
        module, _, name = rule.rpartition("=")
        if not module:
            raise PippinError(f"--rule takes MODULE=FORMAT, and was given {rule!r}.")
        by_module[module] = name
    return Compression.of(
        format,
        rules=by_module or None,
        method=method,
        block_size=block_size,
        group_size=group_size,
        max_size=max_size,
        calibration=calibration or None,
    )


def parse_sizes(given: list[str] | None) -> dict[str, list[int]] | None:
    sizes: dict[str, list[int]] = {}
    for item in given or ():
        name, _, values = item.partition("=")
        try:
            sizes.setdefault(name.strip(), []).extend(map(int, values.split(",")))
        except ValueError:
            raise PippinError(f"--sizes takes NAME=16,32, and was given {item!r}.") from None
    return sizes or None
