"""`pippin inspect`: what a package holds."""

import json
from collections.abc import Iterable, Iterator
from itertools import starmap
from pathlib import Path
from textwrap import fill, indent
from typing import TYPE_CHECKING, Annotated

import typer

from pippin.cli.output import JsonFlag, emit, table
from pippin.errors import PippinError

if TYPE_CHECKING:
    from pippin.package.interface import Feature
    from pippin.package.plan import Route
    from pippin.package.program import Model
    from pippin.package.summary import FunctionSummary, Summary

_INDENT = "  "
_WIDTH = 100
_MOST_FUNCTIONS_IN_FULL = 4


def inspect(
    package: Annotated[Path, typer.Argument(help="An .mlpackage, a folder of parts or a Hub id.")],
    function: Annotated[str | None, typer.Option(help="Show only this function.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Count a call with this shape of an input, such as x=1,128. Repeatable."),
    ] = None,
    mil: Annotated[bool, typer.Option("--mil", help="Print the program, one op a line.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page that charts each layer.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a package's functions, ops, weight formats and metadata, and what a call moves."""
    from pippin.checker import all_traffic
    from pippin.package import hub
    from pippin.package.plan import Plan
    from pippin.package.reader import read_parts
    from pippin.package.summary import summarize
    from pippin.package.text import program_text

    models = read_parts(hub.local(package))
    if function is not None:
        models = _keep_only(function, models)
    shapes = dict(map(_parse_shape, shape or ()))
    inputs = {each.name for model in models.values() for each in _inputs(model)}
    if unknown := shapes.keys() - inputs:
        raise PippinError(f"There is no input {min(unknown)!r}. Use {', '.join(sorted(inputs))}.")
    reports, texts = [], []
    for path, model in models.items():
        summary, calls = summarize(model), list(all_traffic(model, shapes))
        reports.append({"path": path, **vars(summary), "traffic": calls})
        if mil:
            reports[-1]["mil"] = program_text(model)
            texts.append(f"// {path}\n{reports[-1]['mil']}")
        else:
            routes = plan.routes.items() if (plan := Plan.read(model)) else ()
            sections = [str(path), *starmap(_route, routes), *_sections(summary)]
            sections.append("\n".join(["One call", *(f"{_INDENT}{c.function} {c}" for c in calls)]))
            texts.append("\n\n".join(sections))
    if html is not None:
        _write_page(html, package, list(models.values()))
    emit(reports[0] if len(reports) == 1 else {"parts": reports}, "\n\n".join(texts), as_json)


def _write_page(path: Path, package: Path, models: list["Model"]) -> None:
    from pippin.charts.page import PAGE, write_page
    from pippin.package import atomic, layout, origins

    for model in models:
        origins.restore(model)
    package = layout.locate(package)
    with atomic.staged(path, [package], PAGE) as file:
        write_page(file, package.resolve().name, models)


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.partition("=")
    try:
        return name, tuple(map(int, sizes.split(",")))
    except ValueError:
        raise PippinError(f"--shape must be like x=1,128, not {text!r}.") from None


def _inputs(model: "Model") -> Iterator["Feature"]:
    return (each for function in model.functions.values() for each in function.interface.inputs)


def _keep_only(function: str, models: dict[Path, "Model"]) -> dict[Path, "Model"]:
    kept = {path: model for path, model in models.items() if function in model.functions}
    if not kept:
        names = dict.fromkeys(name for model in models.values() for name in model.functions)
        raise PippinError(f"This package has no function {function!r}. It has {', '.join(names)}.")
    for model in kept.values():
        model.functions = {function: model.functions[function]}
    return kept


def _sections(summary: "Summary") -> Iterator[str]:
    yield f"Lowest OS: {summary.lowest_os}"
    functions = summary.functions
    if len(functions) > 1:
        yield _titled("Function to load, by input shapes", _choices(summary))
    if len(functions) > _MOST_FUNCTIONS_IN_FULL:
        yield "Only the default function follows. For another, use --function."
        functions = [each for each in functions if each.name == summary.default_function]
    yield from map(_function, functions)
    if nms := summary.suppression:
        rows = {
            "IoU threshold": f"{nms.iou_threshold:g}",
            "Confidence threshold": f"{nms.confidence_threshold:g}",
            "Boxes compete": "within a class" if nms.per_class else "across classes",
            "Labels": _shortened(", ".join(map(str, nms.labels))) or "none",
        }
        yield _titled("Non-maximum suppression", rows.items())
    for number, stage in enumerate(summary.stages, 1):
        yield f"Pipeline stage {number}\n" + indent("\n\n".join(_sections(stage)), _INDENT)
    pippin = {key: json.dumps(value, ensure_ascii=False) for key, value in summary.pippin.items()}
    for title, entries in {
        f"Weights: {_size(sum(summary.weight_bytes.values()))}": _sizes(summary.weight_bytes),
        "Attachments": _sizes(summary.attachment_bytes),
        "Metadata": summary.metadata,
        "Pippin's metadata": pippin,
    }.items():
        if entries:
            yield _titled(title, ((key, _shortened(value)) for key, value in entries.items()))


def _route(name: str, route: "Route") -> str:
    lines = [f"Plan of {name}: this package is not the whole model"]
    for number, step in enumerate(route.steps, 1):
        roles = {"input": step.inputs, "output": step.outputs}
        rows = [(role, each, str(route.values[each])) for role in roles for each in roles[role]]
        title = f"Function {step.function}" if step.kind == "segment" else "Gap, on the CPU"
        lines.append(indent(_titled(f"{number}. {title}", rows), _INDENT))
        for call in step.calls if step.kind == "gap" else ():
            lines.append(f"{_INDENT * 2}{call}" + (f"  # {call.reason}" if call.reason else ""))
    return "\n".join(lines)


def _choices(summary: "Summary") -> Iterator[tuple[str, str]]:
    for function in summary.functions:
        mark = " (default)" if function.name == summary.default_function else ""
        shapes = (f"{feature.name} {_shapes(feature)}" for feature in function.inputs)
        yield function.name + mark, ", ".join(shapes)


def _function(function: "FunctionSummary") -> str:
    roles = {"input": function.inputs, "state": function.states, "output": function.outputs}
    rows = [
        (role, feature.name, _kind(feature), _shapes(feature), _remarks(feature))
        for role, features in roles.items()
        for feature in features
    ]
    lines = [_titled(f"Function {function.name}", rows)]
    if sum(len(feature.enumerated or ()) > 1 for feature in function.inputs) > 1:
        lines.append(f"{_INDENT}Shapes go together by their place in these lists.")
    if function.ops:
        counts = ", ".join(f"{kind}={count}" for kind, count in function.ops.items())
        total = sum(function.ops.values())
        text = f"{total:,} {'op' if total == 1 else 'ops'}: {counts}"
        lines.append(fill(text, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT * 2))
    return "\n".join(lines)


def _kind(feature: "Feature") -> str:
    if feature.kind == "image":
        return f"{feature.color} image"
    return f"dictionary by {feature.dtype}" if feature.kind == "dictionary" else str(feature.dtype)


def _shapes(feature: "Feature") -> str:
    if feature.enumerated:
        return " | ".join(map(_shape, feature.enumerated))
    if feature.ranges:
        return _shape(
            lower if lower == upper else f"{lower}..{upper if upper >= 0 else ''}"
            for lower, upper in feature.ranges
        )
    if feature.shape:
        return _shape(feature.shape)
    return "[?]" if feature.kind == "array" else ""


def _remarks(feature: "Feature") -> str:
    is_flexible = feature.ranges or feature.enumerated
    remarks = [
        f"default {_shape(feature.shape)}" if is_flexible and feature.shape else "",
        "optional" if feature.may_be_omitted else "",
        _shortened(feature.description),
    ]
    return "; ".join(filter(None, remarks))


def _shape(sizes: Iterable[object]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def _sizes(counts: dict[str, int]) -> dict[str, str]:
    return {name: _size(count) for name, count in counts.items()}


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _WIDTH else f"{line[:_WIDTH]}... (--json shows all)"


def _titled(title: str, rows: Iterable[tuple[str, ...]]) -> str:
    return f"{title}\n{table(rows, _INDENT)}"
