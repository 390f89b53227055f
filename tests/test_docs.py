"""Runs the Python examples of the README and of each page of the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([\w-]+) -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    text = page.read_text()
    for found in BLOCK.finditer(text):
        if found[1] != "not-run":
            # Padded, so that a traceback gives the line of the page.
            yield found[1], "\n" * text.count("\n", 0, found.start(2)) + found[2]


def with_marks(page):
    downloads = any(mark == "needs-hub" for mark, _ in examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.hub] * downloads)


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if any(examples(page))])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for _, source in examples(page):
        exec(compile(source, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = target.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, target
