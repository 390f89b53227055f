"""`pippin check`: the known Core ML faults of a package."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from pippin.cli.output import JsonFlag, emit, table

if TYPE_CHECKING:
    from pippin.checker import Eligibility, Report
    from pippin.package.metadata import ComputeUnits

_MOST_FUNCTIONS = 8
_MOST_EXITS = 8


def check(
    package: Annotated[Path, typer.Argument(help="An .mlpackage, a folder of parts or a Hub id.")],
    compute_units: Annotated[
        str | None,
        typer.Option(
            help="all, cpu_only, cpu_and_gpu or cpu_and_ne. By default, those that the package"
            " recommends, else all."
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on warnings too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find known Core ML faults in a package, without a Mac."""
    from pippin.checker import check_report

    report = check_report(package, cast("ComputeUnits | None", compute_units))
    emit(report, "\n\n".join(_paragraphs(report)), as_json)
    if any(strict or finding.level == "error" for finding in report.findings):
        raise typer.Exit(1)


def _paragraphs(report: "Report") -> Iterator[str]:
    for finding in report.findings:
        yield (
            f"{finding.level} {finding.rule}: {finding.summary}\n"
            f"  Symptom: {finding.symptom}\n"
            f"  Fix: {finding.fix}"
        )
    yield from map(_share, report.neural_engine[:_MOST_FUNCTIONS])
    if (more := len(report.neural_engine) - _MOST_FUNCTIONS) > 0:
        yield f"--json has the Neural Engine shares of {more} more functions."
    levels = Counter(finding.level for finding in report.findings)
    tally = ", ".join(f"{count} {level}{'s' * (count > 1)}" for level, count in levels.items())
    yield f"{tally or 'No known fault'} for compute units {report.compute_units}."


def _share(share: "Eligibility") -> str:
    name = " ".join(filter(None, (share.part, share.function)))
    lines = [
        f"{name}: {share.eligible_ops} of {share.ops} ops ({share.op_share:.1%}) and"
        f" {share.arithmetic_share:.1%} of the arithmetic are eligible for the Neural Engine."
    ]
    if share.exits:
        rows = [
            (
                "leaves it at" if each.splits else "outside it",
                f"{each.count} {each.op}",
                each.reason,
                each.source or each.name,
            )
            for each in share.exits[:_MOST_EXITS]
        ]
        lines.append(table(rows, indent="  "))
    if (more := len(share.exits) - _MOST_EXITS) > 0:
        lines.append(f"  and {more} more, which --json lists")
    return "\n".join(lines)
