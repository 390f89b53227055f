from dataclasses import replace

import pytest

from pippin.package.weights import WeightsFile
from tests.package import models
from tests.package.models import written
from tests.support.shared import shared


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.delattr(WeightsFile, "view")  # Nothing may read a weight.
    return written(models.varied(), tmp_path)


def test_text(cli, package):
    result = cli("inspect", package)
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert result.status == 0
    assert {
        "Lowest OS: iOS 18, macOS 15",
        "step (default) x [1, 8]",
        "batch x [16, 8]",
        "state cache fp16 [1, 4]",
        "1 op: linear=1",
        "int4 quantized 16 bytes",
        "tokenizer/tokenizer.json 2 bytes",
        "author Zoë",
        'loading {"compute_units": "cpu_only"}',
    } <= set(lines)


def test_json(cli, package):
    report = cli("inspect", package, "--json").json
    step = report["functions"][0]
    assert (report["target"], report["default_function"]) == ("ios18", "step")
    assert report["weight_bytes"] == {"fp32": 128, "int4 quantized": 16}
    assert report["pippin"]["loading"] == {"compute_units": "cpu_only"}
    assert (step["ops"]["mul"], step["states"][0]["dtype"]) == (2, "fp16")


def test_mil(cli, package):
    assert cli("inspect", package, "--mil", "--function", "batch").out.splitlines()[1:] == [
        "func batch<CoreML8>(x: fp32[16, 8]) {",
        "  y: fp32[16, 4] = linear(weight=<eye: fp32[4, 8]>, x=x)",
        "} -> (y)",
    ]
    text = cli("inspect", package, "--mil", "--json").json["mil"]
    assert "cache: state<fp16[1, 4]>" in text
    assert "      kept: fp16[1, 4] = mul(x=total, y=fp16(2.0))" in text


def test_an_unknown_function(cli, package):
    result = cli("inspect", package, "--function", "main")
    assert (result.status, "It has step, batch." in result.err) == (2, True)


def test_flexible_shapes(cli, tmp_path):
    model = models.linear()
    interface = model.functions["main"].interface
    (x,) = interface.inputs
    interface.inputs = [replace(x, ranges=((1, 9), (8, 8))), replace(x, enumerated=((1,), (2,)))]
    text = cli("inspect", written(model, tmp_path)).out
    assert "[1..9, 8]" in text
    assert "[1] | [2]" in text


def test_a_folder_of_parts(cli, tmp_path):
    for number in (1, 2):
        written(models.linear(number), tmp_path / "lm.mlpackage", f"part{number}.mlpackage")
    parts = cli("inspect", tmp_path / "lm", "--json").json["parts"]
    assert [part["metadata"]["version"] for part in parts] == ["1", "2"]


def test_text_from_a_package_stays_text(cli, tmp_path):
    model = replace(models.linear(), author="[/bold] \x1b[2J :smile:")
    assert r"[/bold] \x1b[2J :smile:" in cli("inspect", written(model, tmp_path)).out


@pytest.mark.parametrize(
    ("name", "largest"),
    [
        ("complete/silero-vad-palette-6bit.mlpackage", "6-bit palette"),
        ("complete/silero-vad-int8.mlpackage", "int8 quantized"),
        ("spec-only/bisenet.mlmodel", "fp16"),
    ],
)
def test_published_packages(name, largest, cli):
    assert next(iter(cli("inspect", shared("packages", name), "--json").json["weight_bytes"])) == (
        largest
    )
