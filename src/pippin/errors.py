"""The errors that a user can cause. Each message names the cause and the cure."""

import linecache
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pydantic import ValidationError

RefusalCode = Literal[
    "unsupported",
    "integer-range",
    "flexible-size",
    "data-dependent",
    "untraceable",
    "mutation",
    "state",
    "python-state",
    "device-fault",
    "uncacheable",
]
"""The kinds of refusal. Programs may rely on them: docs/converting.md has their meanings."""


class PippinError(Exception):
    """Bad usage or input; also the base of Pippin's other errors."""


class Mismatch(PippinError):
    """A package does not compute what its source does."""


@dataclass(frozen=True)
class Refusal:
    """One call that cannot be converted."""

    op: str
    reason: str
    source: str = ""
    """The user's file and line."""
    module: str = ""
    """The path of the module that made the call."""
    cure: str = ""
    call: str = field(default="", compare=False)
    """The name of the node in the captured graph."""
    code: RefusalCode = "unsupported"
    site: str = field(default="", compare=False)
    """The whole path and line of the code that makes the call, which may be a library's."""

    @property
    def place(self) -> str:
        if self.module and self.source:
            return f"{self.module} ({self.source})"
        return self.module or self.source

    def __str__(self) -> str:
        return _describe([self])


class Refused(PippinError):
    """A model cannot be converted. `refusals` lists every reason."""

    def __init__(self, refusals: Iterable[Refusal], advice: str = "") -> None:
        self.refusals = list(refusals)
        self.advice = advice
        super().__init__(self.refusals, advice)

    def __str__(self) -> str:
        by_cause = defaultdict(list)
        for refusal in self.refusals:
            by_cause[refusal.op, refusal.reason].append(refusal)
        lines = ["This model cannot be converted:"]
        for group in by_cause.values():
            lines.append(f"- {_describe(group)} [{group[0].code}]")
            lines += map(_quoted, dict.fromkeys(each.site for each in group if each.site))
        return "\n".join([*lines, self.advice]).rstrip()


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise PippinError(f"{option} is {value!r}, and must be one of {', '.join(choices)}.")


def summary(error: BaseException) -> str:
    """Its type and its first line."""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


def explain_invalid(error: "ValidationError") -> str:
    """The first of pydantic's complaints, as a sentence."""
    first = error.errors()[0]
    return f"{first['loc'][0]} cannot be {first['input']!r:.60}. {first['msg']}."


def _quoted(site: str) -> str:
    file, _, line = site.rpartition(":")
    code = linecache.getline(file, int(line)).strip()
    return f"    {site}: {code}" if code else f"    {site}"


def _describe(alike: list[Refusal], most_places: int = 3) -> str:
    first = alike[0]
    places = list(dict.fromkeys(refusal.place for refusal in alike if refusal.place))
    if len(places) > most_places:
        places[most_places:] = [f"and {len(places) - most_places} more"]
    where = f" in {', '.join(places)}" if places else ""
    return f"{first.op}{where}: {first.reason}. {first.cure}".rstrip()
