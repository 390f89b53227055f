"""The page that charts each layer, as its text and in a browser."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import pippin
from pippin.charts.bars import charts_of
from pippin.charts.layers import Layer
from pippin.cli import main
from pippin.package import origins
from pippin.package.reader import read
from pippin.package.writer import write

MARKUP = "<img src=x onerror=\"document.title='ran'\"></td>&amp;"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.text, self.tags, self.ids, self.bars, self._cells = text, set(), {}, {}, []
        self._section = self._cell = None
        self.feed(text)
        self.rows = {cells[0][0]: [" ".join(x) for x in cells] for cells in self._cells if cells}

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        if tag == "section":
            self._section = self.bars.setdefault(attributes["id"], [])
        elif tag == "a" and "aria-label" in attributes:
            self._section.append(attributes)
        elif tag == "tr":
            self._cells.append(self.ids.setdefault(attributes.get("id"), []))
        elif tag == "td":
            self._cells[-1].append(cell := [])
            self._cell = cell

    def handle_endtag(self, tag):
        self._cell = None if tag == "td" else self._cell

    def handle_data(self, data):
        if self._cell is not None and data.strip():
            self._cell.append(data.strip())

    def peak(self, name):
        return float(re.search(r"peak ([\d.]+)", self.rows[name][2])[1])

    def error(self, name):
        return float(self.rows[name][1].split()[0])


def opened(path):
    return Page(path.read_text("utf-8"))


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        return self.third(self.second(self.first(x)).sort().values)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("page"), Net().eval()
    x, package = torch.randn(4, 64), folder / "net.mlpackage"
    pippin.convert(model, (x,), path=package, precision="float16", report=folder / "net.html")
    return package, x, opened(folder / "net.html")


def test_each_layer_has_its_error_room_bytes_and_source(converted, tmp_path):
    package, x, page = converted
    model = Net()
    exact = model.first(x)
    rounded = model.half().first(x.half()).float()
    assert page.error("first") == pytest.approx(
        ((rounded - exact).norm() / exact.norm()).item(), 0.1
    )
    pippin.verify(package, Net().eval(), (x,), report=tmp_path / "a.html")
    assert opened(tmp_path / "a.html").peak("first") == pytest.approx(
        exact.abs().max().item(), 2e-3
    )
    # Converting has tried louder inputs too.
    assert page.peak("first") > 4 * exact.abs().max()
    assert page.rows["first"][3] == "8.3 kB fp16"
    line = f"test_page.py:{Net.forward.__code__.co_firstlineno + 1}"
    assert page.rows["first"][0] == f"first {line}"
    assert "an op for the CPU (N-OPS), and comes back" in page.rows[line][4]
    assert "Passed." in page.text


def test_each_bar_leads_to_its_own_row(converted):
    page = converted[2]
    assert page.bars.keys() == {"error", "room", "weights", "exits"} and all(page.bars.values())
    for bar in (bar for bars in page.bars.values() for bar in bars):
        assert bar["aria-label"].startswith(page.ids[bar["href"][1:]][0][0] + ": ")


def test_a_failed_verification_shows_where_the_error_starts(converted, tmp_path):
    package, x, _ = converted
    other = Net().eval()
    other.second.weight.data *= 1.5
    with pytest.raises(pippin.Mismatch, match="first part in second"):
        pippin.verify(package, other, (x,), report=tmp_path / "a.html")
    page = opened(tmp_path / "a.html")
    assert page.error("first") < 1e-3 and page.error("second") > 0.2
    assert "Failed." in page.text and "first part in second" in page.text


def test_a_failed_conversion_writes_the_page_and_no_package(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)).eval()
    model[0].weight.data.fill_(100)
    model[1].weight.data.fill_(100)
    where = {"path": tmp_path / "a.mlpackage", "report": tmp_path / "a.html"}
    with pytest.raises(pippin.Mismatch):
        pippin.convert(model, (torch.ones(1, 8),), precision="float16", **where)
    assert [each.name for each in tmp_path.iterdir()] == ["a.html"]
    rows = opened(tmp_path / "a.html").rows
    assert "times" in rows["0"][2] and rows["1"][1:3] == ["inf or NaN", "overflows"]


def test_a_folded_batch_norm_is_not_taken_for_an_error(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    model[1].running_var.fill_(0.1)
    where = {"path": tmp_path / "a.mlpackage", "report": tmp_path / "a.html"}
    pippin.convert(model.eval(), (torch.randn(1, 3, 8, 8),), **where)
    assert opened(tmp_path / "a.html").error("0") < 2e-3


@pytest.mark.parametrize("has_origins", [True, False])
def test_compression_is_charted_against_the_float_package(converted, tmp_path, has_origins):
    model = read(converted[0])
    if not has_origins:
        del model.attachments[origins.ATTACHMENT]
    write(model, source := tmp_path / "a.mlpackage")
    flags = "--compress", "int4", "--report", tmp_path / "a.html"
    assert command("compress", source, "-o", tmp_path / "b.mlpackage", *flags) == 0
    page = opened(tmp_path / "a.html")
    compressed = [name for name, row in page.rows.items() if "int4 quantized" in row[3]]
    assert len(compressed) == 3 and all(0.02 < page.error(name) < 0.3 for name in compressed)
    assert "against the package before compression" in page.text


@pytest.fixture(scope="module")
def marked_up(converted):
    model = read(converted[0])
    origins.restore(model)
    for op in model.functions["main"].block.walk():
        op.origin = type(op.origin)(MARKUP + op.origin.module, MARKUP)
    origins.attach(model)
    write(model, package := converted[0].with_name("a&b.mlpackage"))
    page = package.with_name("marked.html")
    assert command("inspect", package, "--html", page) == 0
    return page


def test_names_from_a_package_stay_text(marked_up):
    page = opened(marked_up)
    assert page.rows[f"{MARKUP}first"][0] == f"{MARKUP}first {MARKUP}"
    assert page.tags.isdisjoint({"img", "script", "link"}) and "Not measured" in page.text


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_draws_the_bars_and_follows_them(marked_up, tmp_path):
    """A page of the test's own frames it, since the report lets no script run."""
    (tmp_path / "report.html").write_bytes(marked_up.read_bytes())
    (tmp_path / "test.html").write_text(
        """<iframe src="report.html" width="1000" height="400"></iframe><output></output><script>
        onload = () => {
          const page = frames[0].document, bar = page.querySelector("#weights .plot a");
          const box = bar.getBoundingClientRect();
          bar.click();
          document.querySelector("output").textContent = [
            page.title, page.images.length, box.width > 100 && box.height > 50,
            frames[0].getComputedStyle(bar).backgroundImage.includes("gradient"),
            page.querySelector("tr:target td").innerText.includes("</td>&amp;first"),
          ].join(" ");
        };</script>"""
    )
    flags = [
        *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--allow-file-access-from-files"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"),
    ]
    done = subprocess.run(
        [BROWSER, *flags, (tmp_path / "test.html").as_uri()], capture_output=True, timeout=120
    )
    assert b"<output>a&amp;b.mlpackage 0 true true true</output>" in done.stdout


def test_the_page_replaces_only_another_report(converted, tmp_path, capsys):
    package, x, _ = converted
    (own := tmp_path / "index.html").write_text("<p>Mine</p>")
    assert command("inspect", package, "--html", own) == 2
    assert own.read_text() == "<p>Mine</p>" and "left alone" in capsys.readouterr().err
    for _ in range(2):
        assert command("inspect", package, "--html", tmp_path / "a.html") == 0
    output = tmp_path / "a.mlpackage"
    with pytest.raises(pippin.PippinError, match="cannot go in the package"):
        pippin.convert(Net().eval(), (x,), path=output, report=output / "a.html")
    assert not output.exists()


def test_thousands_of_layers_share_bars_and_keep_the_worst():
    layers = [Layer(str(n), str(n), error=0.02 if n == 4321 else 1e-3) for n in range(9000)]
    bars = charts_of(layers, "PyTorch")[0].bars
    assert len(bars) <= 700 and max(bars, key=lambda bar: bar.height).row == 4321
