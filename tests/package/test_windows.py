"""Saving where an open or mapped file can be neither deleted nor moved, as on Windows."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from torch import nn

import pippin
from pippin.package import atomic

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's mappings")


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    def refusing(action):
        def act(path, *args, **kwargs):
            me = psutil.Process()
            held = (Path(each.path) for each in (*me.open_files(), *me.memory_maps()))
            if not any(file.is_relative_to(path) for file in held):
                action(path, *args, **kwargs)
            elif not kwargs.get("ignore_errors"):
                raise PermissionError(13, "Access is denied", str(path))

        return act

    monkeypatch.setattr(atomic, "_LOCKS_OPEN_FILES", True)
    monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    for module, name in ((os, "rename"), (os, "replace"), (shutil, "rmtree")):
        monkeypatch.setattr(module, name, refusing(getattr(module, name)))


def layers(gain=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.LayerNorm(64)).eval()
    model[0].weight.data *= gain
    model[2].weight.data *= gain
    return model, torch.randn(2, 64)


@pytest.mark.parametrize(("gain", "compress"), [(1, None), (1, "int8"), (1000, None)])
def test_a_verified_package_is_moved_into_place(gain, compress, tmp_path):
    """At the large gain it overflows, and is written a second time."""
    model, x = layers(gain)
    for _ in range(2):
        report = pippin.convert(model, x, path=tmp_path / "m.mlpackage", compress=compress)
    assert list(tmp_path.iterdir()) == [report.path]
    torch.testing.assert_close(pippin.load(report.path)(x), model(x), atol=0.05, rtol=0.05)


def test_a_language_model_and_its_compressed_copy(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, **sizes)
    first = pippin.convert(transformers.LlamaForCausalLM(config), path=tmp_path / "a", context=16)
    second = pippin.compress(first.path, tmp_path / "b")
    assert sorted(tmp_path.iterdir()) == [first.path, second.path]


def test_a_mismatch_leaves_nothing(tmp_path):
    with pytest.raises(pippin.Mismatch):
        pippin.convert(*layers(1000), path=tmp_path / "m.mlpackage", precision="float16")
    assert list(tmp_path.iterdir()) == []


def test_a_package_in_use_is_kept(tmp_path):
    model, x = layers()
    path = pippin.convert(model, x, path=tmp_path / "m.mlpackage").path
    loaded = pippin.load(path)
    with pytest.raises(pippin.PippinError, match="in use"):
        pippin.convert(model, x, path=path)
    assert loaded(x).shape == (2, 64)
    del loaded
    assert pippin.convert(model, x, path=path).path == path
