import io
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from tests.support.compare import Fn, assert_same, rand


def export(module, path, *args, **options):
    torch.export.save(torch.export.export(module.eval(), args, **options), path)
    return path


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).eval()


@pytest.fixture
def source(model, tmp_path):
    return export(model, tmp_path / "model.pt2", rand(3, 4), dynamic_shapes=({0: Dim("n", max=8)},))


@pytest.fixture
def package(cli, source, tmp_path):
    assert cli("convert", source, "-o", tmp_path / "é model").status == 0
    return tmp_path / "é model.mlpackage"


def test_convert_takes_an_exported_program(cli, model, source, tmp_path):
    outcome = cli("convert", source, "-o", tmp_path / "out.mlpackage", "--json")

    assert outcome.status == 0
    assert outcome.json["verification"]["calls"] > 4
    x = rand(8, 4)
    assert_same(pippin.load(outcome.json["path"])(x), model(x), 1e-2)


def test_the_summary_says_when_nothing_was_verified(cli, source, tmp_path):
    outcome = cli("convert", source, "-o", tmp_path / "out", "--no-verify")

    assert "Verified:   no" in outcome.out


@pytest.mark.parametrize(
    ("contents", "message"), [(None, "does not exist"), (b"text", "not an exported program")]
)
def test_a_bad_source_is_explained(cli, tmp_path, contents, message):
    source = tmp_path / "model.pt2"
    if contents:
        source.write_bytes(contents)
    outcome = cli("convert", source, "-o", tmp_path / "out")

    assert outcome.status == 2
    assert message in outcome.err
    assert not (tmp_path / "out.mlpackage").exists()


def test_an_option_that_would_be_ignored_is_an_error(cli, source, tmp_path):
    outcome = cli("convert", source, "-o", tmp_path / "out", "--layout", "swift")

    assert outcome.status == 2
    assert "Leave out layout" in outcome.err


def test_explain_lists_every_refusal(cli, source, tmp_path):
    assert cli("explain", source).status == 0

    spectral = Fn(lambda x: torch.linalg.svdvals(x) + torch.linalg.eigvalsh(x))
    outcome = cli("explain", export(spectral, tmp_path / "svd.pt2", rand(4, 4)), "--json")

    assert outcome.status == 1
    ops = [refusal["op"] for refusal in outcome.json["refusals"]]
    assert ops == ["aten.linalg_svdvals", "aten.linalg_eigvalsh"]


def test_verify_takes_the_users_inputs(cli, package, source, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(5, 4)))

    assert cli("verify", package, source, "--json").json["verification"]["calls"] > 2
    assert cli("verify", package, source, tmp_path / "x.npy").status == 0


def test_verify_names_the_module_that_differs(cli, model, package, tmp_path):
    model[2].bias.data += 1

    with pytest.raises(pippin.Mismatch, match=r"first part in 2\."):
        pippin.verify(package, model, rand(2, 4))
    assert cli("verify", package, export(model, tmp_path / "other.pt2", rand(3, 4))).status == 1


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_exported_program_is_unpickled_only_when_asked(model, source, tmp_path):
    sign, hostile, path = tmp_path / "ran", tmp_path / "hostile.pt2", tmp_path / "out"
    example = rand(3, 4)
    example.extra = Touches(sign)
    torch.save(((example,), {}), payload := io.BytesIO())
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(hostile, "w") as new:
        for name in old.namelist():
            new.writestr(name, payload.getvalue() if "sample_inputs" in name else old.read(name))

    with pytest.raises(pippin.PippinError, match="--allow-pickle"):
        pippin.convert(hostile, path=path)
    assert not sign.exists()
    pippin.convert(hostile, path=path, allow_pickle=True)
    assert sign.exists()


def test_an_unknown_option_is_named(model):
    assert pippin.explain(model, rand(2, 4), compress="int8", target="ios26") == []
    with pytest.raises(pippin.PippinError, match="no option precison"):
        pippin.explain(model, rand(2, 4), precison="float32")


def test_a_pte_without_the_extra_says_what_to_install(tmp_path):
    code = "import sys; sys.modules['executorch'] = None; from pippin.cli import start; start()"
    command = [sys.executable, "-c", code, "convert", "model.pt2", "-o", tmp_path / "model.pte"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.endswith("pip install 'pippin[executorch]'\n")
