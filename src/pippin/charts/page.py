"""Writes the page. It has no script and fetches nothing, and every name in it is escaped."""

from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from pippin.charts import bars
from pippin.charts.layers import Measurements, common_obstacle, layers_of
from pippin.package.atomic import FileKind
from pippin.package.metadata import Loading
from pippin.package.program import Model

_MARK = b'<meta name="generator" content="Pippin">'


def _is_page(path: Path) -> bool:
    """Whether it is one of ours, or an empty file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or _MARK in start


PAGE = FileKind("a report of Pippin's", _is_page)


def write_page(
    path: Path,
    title: str,
    models: Sequence[Model],
    measured: Measurements | None = None,
    outcome: str = "",
    has_failed: bool = False,
) -> None:
    """The models' ops should have their origins. `outcome` is what verification found."""
    measured = measured or Measurements()
    layers = layers_of(models, measured)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    text = template.render(
        title=title,
        outcome=outcome,
        has_failed=has_failed,
        measured=measured,
        layers=layers,
        charts=bars.charts_of(layers, measured.against),
        weights=sum((layer.weight_bytes for layer in layers), Counter[str]()),
        target=models[0].target.systems if models else "",
        units=Loading.units(models[0]) if models else "",
        obstacle=common_obstacle(layers),
        bars=bars,
    )
    path.write_text(text, "utf-8", errors="backslashreplace")
