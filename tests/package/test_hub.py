"""Packages by their Hub id."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from transformers.exporters import AutoHfExporter, ExportedModel

import pippin
from pippin.exporter import CoreMLConfig
from pippin.package import weights
from tests.support.compare import assert_same
from tests.support.language import assert_matches, byte_tokenizer, tiny
from tests.support.zoo import ZOO

X = torch.ones(1, 64)


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    torch.manual_seed(0)
    model, path = torch.nn.Linear(64, 64).eval(), tmp_path_factory.mktemp("hub") / "linear"
    return model, pippin.convert(model, (X,), path=path).path


@pytest.mark.parametrize("place", ["", "model.mlpackage", "in [a] folder/model.mlpackage"])
def test_load_finds_the_package_and_downloads_nothing_else(a_hub, linear, place, monkeypatch):
    model, path = linear
    shutil.copytree(path, a_hub.root / "me/model" / place)
    (a_hub.root / "me/model/model.safetensors").write_text("large")
    assert_same(pippin.load("me/model")(X), model(X), 1e-2)
    assert "model.safetensors" not in a_hub.served
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(a_hub.root)
    assert_same(pippin.load("me/model")(X), model(X), 1e-2)


def test_one_of_several_packages_is_named_by_its_path(a_hub, linear):
    model, path = linear
    for name in ("small", "large"):
        shutil.copytree(path, a_hub.root / f"me/model/{name}.mlpackage")
    with pytest.raises(pippin.PippinError, match=r"me/model/large.mlpackage, me/model/small"):
        pippin.load("me/model")
    for name in ("me/model/small.mlpackage", "me/model@v1/small"):
        assert_same(pippin.load(name)(X), model(X), 1e-2)
    assert {name for name in a_hub.served if "large" in name} == {"large.mlpackage/Manifest.json"}


def test_a_model_in_parts_and_several_weights_files(a_hub, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(weights, "LARGEST_FILE", 20_000)
    model, path = tiny(vocab_size=259), a_hub.root / "me/lm/lm.mlpackage"
    pippin.convert(model, path=path, layout="ane", parts=2, context=64, tokenizer=byte_tokenizer())
    assert_matches(lm := pippin.load_lm("me/lm"), model)
    assert any(name.endswith("weight_1.bin") for name in a_hub.served)
    assert cli("generate", "me/lm", "Hi", "-n", 3, "--json").json["text"] == lm.generate(
        "Hi", 3, chat=True
    )
    assert pippin.verify("me/lm", model).matches
    assert [cli(command, "me/lm").status for command in ("inspect", "check")] == [0, 0]


def test_compress(a_hub, linear, tmp_path):
    shutil.copytree(linear[1], a_hub.root / "me/model/model.mlpackage")
    smaller = pippin.compress("me/model", tmp_path / "small", "int8")
    assert_same(pippin.load(smaller.path)(X), linear[0](X), 3e-2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("me/nothing", "neither a folder nor a model"),
        ("me/source", "holds no .mlpackage. Make one"),
        ("me/source@v9", "Cannot get the package"),
        ("me/source.mlpackage", "does not exist"),
        ("hub/typo", "does not exist"),
    ],
)
def test_bad_names(a_hub, name, message, monkeypatch, tmp_path):
    (a_hub.root / "me/source").mkdir(parents=True)
    (a_hub.root / "me/source/config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pippin.PippinError, match=message):
        pippin.load(name)


def test_transformers_reloads_an_export_with_several_weights_files(a_hub, monkeypatch, tmp_path):
    monkeypatch.setattr(weights, "LARGEST_FILE", 20_000)
    (model, inputs), config = ZOO["distilbert"].build(), CoreMLConfig(precision="float32")
    exported = AutoHfExporter.from_config(config).export(model, inputs, config)
    exported.save_pretrained(a_hub.root / "me/export")
    loaded = ExportedModel.from_pretrained("me/export", cache_dir=tmp_path / "own")
    assert_same(loaded(**inputs), model(**inputs), 1e-4)
    assert any(name.endswith("weight_1.bin") for name in a_hub.served)
