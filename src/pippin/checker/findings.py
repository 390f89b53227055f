"""Findings: the hits of the rules, with repeats of one cause folded together."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pippin.checker.rules import RULES, Hit, Level, Rule
from pippin.package.program import Origin

_PARTICULARS = re.compile(r"`.*?`|'.*?'|\[.*?\]|\d+")
"""The names, shapes and numbers in a hit's detail."""
_RULE_ORDER = {rule_id: index for index, rule_id in enumerate(RULES)}


@dataclass(frozen=True)
class Finding:
    """One cause of trouble. Where it repeats, the fields describe its first place."""

    rule: str
    level: Level
    message: str
    """The place, what is wrong there, the symptom and the fix, as one paragraph."""
    summary: str
    """The place and what is wrong there."""
    symptom: str
    fix: str
    op: str = ""
    """The op's type. Empty for a finding about the interface or the whole package."""
    name: str = ""
    """The name of the op's result."""
    source: str = ""
    """The user's file and line, in a package that Pippin wrote."""
    module: str = ""
    function: str = ""
    part: str = ""
    """The package of a split model, or the stage of a pipeline."""
    count: int = 1

    def __str__(self) -> str:
        return f"{self.level} {self.rule}: {self.message}"


class Sighting(NamedTuple):
    rule: Rule
    hit: Hit
    part: str = ""
    function: str = ""

    @property
    def level(self) -> Level:
        return self.rule.level if self.hit.certain else "warning"

    @property
    def cause(self) -> tuple[str, ...]:
        """What repeats have in common."""
        detail, op, _ = self.hit
        if op and self.rule.section == "placement":
            return ()  # One choice, such as fp32, keeps ops of every type off the Neural Engine.
        return _PARTICULARS.sub("", detail), op.type if op else ""


def fold(sightings: Iterable[Sighting]) -> list[Finding]:
    """One finding for each cause: errors first, then in the order of the rules."""
    alike = defaultdict(list)
    for sighting in sightings:
        alike[sighting.rule.id, sighting.level, sighting.cause].append(sighting)
    findings = [_finding(group[0], len(group)) for group in alike.values()]
    return sorted(findings, key=lambda found: (found.level != "error", _RULE_ORDER[found.rule]))


def _finding(first: Sighting, count: int) -> Finding:
    rule, (detail, op, _), part, function = first
    origin = op.origin if op else Origin()
    places = [part, f"function `{function}`" if function not in ("", "main") else ""]
    if op:
        places.append(f"{op.type} `{op.name}`" if op.outputs else op.type)
    where = ", ".join(filter(None, places))
    if origin.module or origin.source:
        where += f" ({', '.join(filter(None, (origin.module, origin.source)))})"
    repeats = f" (and {count - 1} more like it)" if count > 1 else ""
    summary = f"{where}: {detail}{repeats}.".removeprefix(": ")
    return Finding(
        rule=rule.id,
        level=first.level,
        message=f"{summary} Symptom: {rule.symptom} Fix: {rule.fix}",
        summary=summary,
        symptom=rule.symptom,
        fix=rule.fix,
        op=op.type if op else "",
        name=op.name if op and op.outputs else "",
        source=origin.source,
        module=origin.module,
        function=function,
        part=part,
        count=count,
    )
