"""`convert` and `explain`."""

from typing import Any

from pippin.capture.export import capture
from pippin.errors import Refusal, Refused
from pippin.lowering import finish, lower
from pippin.package.atomic import output_path, staged
from pippin.package.program import Model
from pippin.package.signature import Signatures
from pippin.package.types import Target
from pippin.package.writer import write


def convert(
    model: Any,
    args: Any = (),
    kwargs: Any = None,
    *,
    path: Any,
    dynamic_shapes: Any = None,
    precision: str = "auto",
    target: str = "ios18",
    verify: bool = True,
) -> None:
    captured = capture(model, args, kwargs, dynamic_shapes)
    lowest = Target[target.upper()]
    converted = Model(
        lowest, {"main": finish(lower(captured, lowest), half=precision != "float32")}
    )
    Signatures(functions={"main": captured.signature}).store(converted)
    with staged(output_path(path)) as stage:
        write(converted, stage)


def explain(
    model: Any,
    args: Any = (),
    kwargs: Any = None,
    *,
    dynamic_shapes: Any = None,
    target: str = "ios18",
) -> list[Refusal]:
    try:
        lower(capture(model, args, kwargs, dynamic_shapes), Target[target.upper()])
    except Refused as refused:
        return refused.refusals
    return []
