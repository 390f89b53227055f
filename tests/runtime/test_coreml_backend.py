"""Our side of the Core ML backend, over a stand-in for coremltools' compiled binding."""

import gc
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pippin
from pippin import PippinError
from pippin.apple import coremltools
from pippin.package.metadata import Loading
from pippin.package.writer import write
from tests.runtime.programs import apple_package, mb
from tests.support.sketch import Sketch


@pytest.fixture
def counter(tmp_path):
    sketch = Sketch()
    state = sketch.state("fp16[1]")
    total = sketch.add("fp16[1]", x=sketch.read_state("fp16[1]", input=state), y="fp16[1]")
    sketch.write_state(input=state, data=total)
    model = sketch.returning(sketch.abs("fp16[1]", x=total))
    model.functions["other"] = sketch.function
    Loading(compute_units="cpu_and_gpu").store(model)
    write(model, tmp_path / "counter.mlpackage")
    return tmp_path / "counter.mlpackage"


def test_functions_state_and_compute_units(a_mac, counter):
    model = pippin.load(counter, "coreml")
    assert [model([1]), model([2])] == [1, 3]
    assert a_mac.loaded[-1] == ("CPU_AND_GPU", "")
    model.state.write_state("state0", [10])
    assert model.entry("other")([1]) == model.state.read_state("state0").item() == 11
    assert a_mac.loaded[-1] == ("CPU_AND_GPU", "other")
    pippin.load(counter, "coreml", compute_units=coremltools.ComputeUnit.CPU_ONLY)([1])
    assert a_mac.loaded[-1] == ("CPU_ONLY", "")


def test_a_package_is_compiled_once_and_its_copy_removed(a_mac, counter):
    model = pippin.load(counter)
    assert [model([1]), model.entry("other")([1])] == [1, 2]
    assert (model.backend, len(a_mac.compiled), len(a_mac.loaded)) == ("coreml", 1, 2)
    compiled = Path(model._engine.compiled.path)
    del model
    gc.collect()
    assert not compiled.exists()


def test_inputs_last_until_core_ml_lets_go_and_no_longer(a_mac, counter):
    model = pippin.load(counter)
    model.state.write_state("state0", [10])
    assert [model([1]), model([2])] == [11, 13]
    given = [weakref.ref(each) for each in a_mac.bound]
    del model
    gc.collect()
    a_mac.go_idle()
    pippin.load(counter)([1])
    assert [each() for each in given] == [None] * 3


def test_the_links_of_a_hub_cache_are_followed(a_mac, counter, tmp_path):
    blobs, package = tmp_path / "repo/blobs", tmp_path / "repo/snapshots/0/model.mlpackage"
    blobs.mkdir(parents=True)
    package.parent.mkdir(parents=True)
    for number, file in enumerate([x for x in counter.rename(package).rglob("*") if x.is_file()]):
        file.symlink_to(os.path.relpath(file.rename(blobs / str(number)), file.parent))
    assert pippin.load(package, "coreml")([4]) == 4


def test_one_state_serves_functions_that_declare_different_ones(a_mac, tmp_path):
    def counting(*which):
        sketch = Sketch()
        states = [sketch.state("fp16[1]") for _ in range(2)]
        total = None
        for state in (states[at] for at in which):
            old = sketch.read_state("fp16[1]", input=state)
            total = sketch.add("fp16[1]", x=old, y=total or "fp16[1]")
            sketch.write_state(input=state, data=total)
        model = sketch.returning(sketch.abs("fp16[1]", x=total))
        for at in {0, 1} - set(which):
            sketch.function.inputs.remove(states[at])
            del sketch.function.interface.states[at]
        return model

    package = counting(0)
    package.functions |= {"second": counting(1).functions["main"]}
    package.functions |= {"both": counting(0, 1).functions["main"]}
    write(package, tmp_path / "m.mlpackage")
    results = []
    for backend in ("coreml", "portable"):
        model = pippin.load(tmp_path / "m.mlpackage", backend)
        model.state.write_state("state1", [100])
        calls = [model.entry(name)([1]).item() for name in ("main", "both", "second", "main")]
        results.append([*calls, model.state.read_state("state1").item()])
    assert results == [[1, 102, 103, 3, 103]] * 2


@pytest.mark.parametrize("lack", ["binding", "macOS 15"])
def test_auto_is_portable_where_core_ml_cannot_work(lack, a_mac, counter, monkeypatch):
    if lack == "binding":
        monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", None)
    else:
        a_mac.version = (14, 7)
    assert pippin.load(counter).backend == "portable"
    with pytest.raises(PippinError, match=lack):
        pippin.load(counter, "coreml")


def test_images_reach_core_ml_unchanged(a_mac, tmp_path):
    def same(x):
        return mb.add(x=x, y=0.0, name="y")

    color = {"color_layout": coremltools.colorlayout.BGR}
    how = {
        "inputs": [coremltools.ImageType("x", (1, 3, 2, 2), **color)],
        "outputs": [coremltools.ImageType(**color)],
    }
    model = pippin.load(apple_package(tmp_path, same, (1, 3, 2, 2), **how), "coreml")
    result = model.predict({"x": Image.new("RGB", (2, 2), (1, 2, 3))})["y"]
    assert np.asarray(result)[0, 0].tolist() == [1, 2, 3, 255]


def test_a_failure_to_load_is_an_error(a_mac, counter):
    a_mac.refuses = {"CPU_AND_GPU"}
    with pytest.raises(PippinError, match=r"Core ML could not load .* execution plan"):
        pippin.load(counter, "coreml")


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has Core ML")
def test_elsewhere_it_says_that_it_needs_a_mac(counter):
    with pytest.raises(PippinError, match="only on a Mac"):
        pippin.load(counter, "coreml")


@pytest.mark.parametrize("option", ["backend", "compute_units", "device"])
def test_an_unknown_option_is_refused(option, counter):
    with pytest.raises(PippinError, match="'fastest'"):
        pippin.load(counter, **{"backend": "portable", option: "fastest"})
