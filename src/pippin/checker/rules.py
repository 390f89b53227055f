"""The rules: their wording and evidence, read from `catalog/`, and how detectors join them."""

import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Generic, Literal, NamedTuple, TypeVar

from pippin.package.metadata import ComputeUnits
from pippin.package.program import Operation

Level = Literal["error", "warning"]

SECTIONS = ("format", "hard", "wrong", "placement")
SCOPES: dict[str, tuple[ComputeUnits, ...]] = {
    "any": ("all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"),
    "ane": ("all", "cpu_and_ne"),
    "ane_chosen": ("cpu_and_ne",),
    "gpu": ("all", "cpu_and_gpu"),
    "gpu_chosen": ("cpu_and_gpu",),
    "cpu_chosen": ("cpu_only",),
    "accelerated": ("all", "cpu_and_gpu", "cpu_and_ne"),
    "off_gpu": ("all", "cpu_only", "cpu_and_ne"),
}


@dataclass(frozen=True)
class Rule:
    id: str
    section: str
    when: str
    symptom: str
    fix: str
    evidence: Literal["apple", "several", "one", "derived"]
    sources: tuple[str, ...] = ()
    units: str = "any"
    """A key of `SCOPES`."""
    note: str = ""
    caveat: str = ""
    """Why even strong evidence gives only a warning."""
    unchecked: str = ""
    """Why the rule cannot be decided from a package."""

    @property
    def level(self) -> Level:
        # A model that misses the Neural Engine still works.
        is_harmful = self.section != "placement" and not self.caveat
        return "error" if is_harmful and self.evidence in ("apple", "several") else "warning"


def _read_section(section: str) -> Iterator[Rule]:
    text = (files("pippin.checker") / "catalog" / f"{section}.toml").read_text("utf-8")
    for rule_id, fields in tomllib.loads(text).items():
        yield Rule(rule_id, section, sources=tuple(fields.pop("sources", ())), **fields)


RULES = {rule.id: rule for section in SECTIONS for rule in _read_section(section)}


class Hit(NamedTuple):
    """One place where a rule applies."""

    detail: str
    """What is there, with the actual values."""
    op: Operation | None = None
    certain: bool = True
    """False where only part of the known trigger shows, which makes it at most a warning."""


Hits = Iterator[Hit]
Subject = TypeVar("Subject")
Detector = Callable[[Subject], Hits]


class Detectors(Generic[Subject]):
    """The detectors that look at one kind of thing. As a decorator, it adds one for a rule."""

    def __init__(self) -> None:
        self.registered: list[tuple[Rule, Detector[Subject]]] = []

    def __call__(self, rule_id: str) -> Callable[[Detector[Subject]], Detector[Subject]]:
        def register(detector: Detector[Subject]) -> Detector[Subject]:
            self.registered.append((RULES[rule_id], detector))
            return detector

        return register

    def run(self, subject: Subject, units: ComputeUnits) -> Iterator[tuple[Rule, Hit]]:
        for rule, detector in self.registered:
            if units in SCOPES[rule.units]:
                yield from ((rule, hit) for hit in detector(subject))
