"""The arguments that several commands share."""

from collections.abc import Callable
from dataclasses import Field
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast, get_origin

import typer

from pippin.errors import PippinError
from pippin.options import OPTIONS, BoxFormat, Function, signature_with

if TYPE_CHECKING:
    from pippin.compression import Compression
    from pippin.recipes.detectors import Detector

Source = Annotated[
    str,
    typer.Argument(
        help="A Hub id, a folder, net.py:build, or a .pt2, TorchScript or Ultralytics file."
    ),
]
Rules = Annotated[
    list[str] | None,
    typer.Option("--rule", metavar="MODULE=FORMAT", help="Another format, or none, for a module."),
]
Boxes = Annotated[
    BoxFormat | None,
    typer.Option(help="Your detector's boxes: centre and size, corners, or corner and size."),
]
InPixels = Annotated[
    bool | None, typer.Option("--boxes-in-pixels", help="They are not fractions of the image.")
]
IouThreshold = Annotated[
    float | None, typer.Option(help="A detector drops a box that overlaps a better one by more.")
]
ConfidenceThreshold = Annotated[
    float | None, typer.Option(help="A detector drops a box with a lower score.")
]
Method = Annotated[
    Literal["calibrated", "round"] | None,
    typer.Option(help="round is quick, and loses more.  [default: calibrated]"),
]
Rotation = Annotated[
    Literal["all", "folded", "none"] | None,
    typer.Option(help="Rewrites to try; folded add no op to a layer.  [default: all]"),
]
BlockSize = Annotated[
    int | None, typer.Option(help="Inputs per int4 scale; 0 is per channel.  [default: 32]")
]
GroupSize = Annotated[
    int | None, typer.Option(help="Channels per palette; 0 is per weight.  [default: 16]")
]


def flags(*names: str) -> Callable[[Function], Function]:
    """Gives a command's `**chosen` these options of `convert` as flags; by default, all."""
    wanted = names or [name for name, each in OPTIONS.items() if each.metadata["flag"]]

    def decorate(command: Function) -> Function:
        @wraps(command)
        def parsed(**given: Any) -> Any:
            for name in wanted:
                if given[name] and (parse := OPTIONS[name].metadata["flag"].parse):
                    given[name] = parse(given[name])
            return command(**given)

        types = {name: _annotation(OPTIONS[name]) for name in wanted}
        parsed.__signature__ = signature_with(command, types)  # type: ignore[attr-defined]
        return cast(Function, parsed)

    return decorate


def _annotation(option: Field[Any]) -> Any:
    flag, help = option.metadata["flag"], option.metadata["help"]
    name = "--" + option.name.replace("_", "-")
    # A switch that is not off by default needs its opposite.
    if option.type in (bool, bool | None) and option.default is not False:
        name += f"/--no-{name[2:]}"
    if get_origin(flag.type) is list:
        help += " Repeatable."
    shown = option.default != ""
    info = typer.Option(name, *flag.aliases, help=help, metavar=flag.metavar, show_default=shown)
    return Annotated[flag.type or option.type, info]


def detector(**settings: Any) -> "Detector | None":
    """One with these settings, unless none was given."""
    from pippin.recipes.detectors import Detector

    return Detector(**settings) if any(each is not None for each in settings.values()) else None


def compression(
    chosen: dict[str, Any],
    rules: list[str] | None,
    method: str | None,
    block_size: int | None,
    group_size: int | None,
    rotation: str | None,
) -> "Compression | None":
    """Takes the options that are about compression out of `chosen`."""
    from pippin.compression import Compression

    by_module = {}
    for rule in rules or ():
        module, _, name = rule.rpartition("=")
        if not module:
            raise PippinError(f"--rule takes MODULE=FORMAT, and was given {rule!r}.")
        by_module[module] = name
    return Compression.of(
        chosen.pop("compress"),
        rules=by_module or None,
        method=method,
        block_size=block_size,
        group_size=group_size,
        rotation=rotation,
        max_size=chosen.pop("max_size"),
        calibration=chosen.pop("calibration"),
    )
