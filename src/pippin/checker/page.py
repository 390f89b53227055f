"""The rules page. Write it with `python -m pippin.checker.page > docs/rules.md`."""

import re
import textwrap
from importlib.resources import files
from string import Template

from pippin.checker.rules import RULES, SCOPES, SECTIONS, Rule

_EVIDENCE = {
    "apple": "documented by Apple",
    "several": "several reports",
    "one": "one report",
    "derived": "derived from code",
}
_HOMES = {
    "anemll": ("Anemll/Anemll", ""),
    "chromium": ("chromium/chromium", "services/webnn/coreml/"),
    "coreai": ("apple/coreai-models", "skills/skills/model-authoring/references/"),
    "coreml-llm": ("john-rocky/CoreML-LLM", ""),
    "coremlmodels": ("0seba/coremlmodels", ""),
    "ct": ("apple/coremltools", ""),
    "et": ("pytorch/executorch", ""),
    "gemma-chat": ("kasper0406/gemma-coreml-chat", ""),
    "guide": ("apple/coremltools", "docs-guides/source/"),
    "mil": ("apple/coremltools", "coremltools/converters/mil/"),
    "ort": ("microsoft/onnxruntime", "onnxruntime/core/providers/coreml/builders/"),
    "sidekick": ("ironblock/sidekick", ""),
    "stablehlo": ("kasper0406/stablehlo-coreml", ""),
    "swift": ("huggingface/swift-transformers", ""),
}
"""Short names for the repositories and folders that sources are cited from."""


def page() -> str:
    prose = (files("pippin.checker") / "catalog" / "page.md").read_text("utf-8")
    linked = re.sub(r"\{\{(.+?)\}\}", lambda cited: _link(cited[1]), prose)
    checked = [rule for rule in RULES.values() if not rule.unchecked]
    lists = {name: [rule for rule in checked if rule.section == name] for name in SECTIONS}
    lists["unchecked"] = [rule for rule in RULES.values() if rule.unchecked]
    return Template(linked).substitute(
        {name: "\n\n".join(map(_entry, rules)) for name, rules in lists.items()}
    )


def _entry(rule: Rule) -> str:
    units = "any" if rule.units == "any" else ", ".join(f"`{each}`" for each in SCOPES[rule.units])
    level = rule.unchecked or f"{rule.level}, for {units} compute units."
    rows = {
        "Symptom": rule.symptom,
        "Fix": rule.fix,
        "Not checked" if rule.unchecked else "Level": f"{level} {rule.caveat}",
        "Note": rule.note,
        f"Evidence ({_EVIDENCE[rule.evidence]})": ", ".join(map(_link, rule.sources)),
    }
    items = [f"- **{label}:** {text.strip()}" for label, text in rows.items() if text]
    return "\n".join([f"### {rule.id}", "", textwrap.fill(rule.when, 100), "", *items])


def _link(source: str) -> str:
    """A source is `home#issue`, `home:path`, a repository, or a bug number that has no page."""
    if " " in source:
        return source
    home, mark, rest = source.partition("#" if "#" in source else ":")
    repository, folder = _HOMES.get(home, (home, ""))
    address = f"https://github.com/{repository}"
    if mark == "#":
        return f"[{repository}#{rest}]({address}/issues/{rest})"
    if not rest:
        return f"[{repository}]({address})"
    return f"[{repository.partition('/')[2]}: {rest}]({address}/blob/HEAD/{folder}{rest})"


if __name__ == "__main__":
    print(page(), end="")
