"""Our side of the Core ML backend, with a stand-in for coremltools' compiled proxy.

coremltools' own Python layer runs, so its checks on what we pass apply. Apple's runtime does not:
for that, run `pytest --backend coreml` on a Mac.
"""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import pippin
from pippin import PippinError
from pippin.apple import coremltools
from pippin.package.metadata import Loading
from pippin.package.writer import write
from pippin.runtime import coreml
from tests.runtime.programs import apple_package, mb
from tests.support.sketch import Sketch


@pytest.fixture
def proxy(monkeypatch):
    class Proxy:
        loaded = None
        failure = None

        def __init__(self, path, units, function, *_):
            if self.failure:
                raise RuntimeError(self.failure)
            Proxy.loaded = (units, function)
            self.model = pippin.load(path, "portable", function or None)
            self.newState = self.model.make_state

        def predict(self, data, state):
            assert all(
                isinstance(each, Image.Image) or each.dtype in ("f4", "i4")
                for each in data.values()
            )
            return self.model.predict(data, state)

        @staticmethod
        def maximum_supported_specification_version():
            return 10

    models = coremltools.models.model
    monkeypatch.setattr(models, "_MLModelProxy", Proxy)
    monkeypatch.setattr(models, "_is_macos", lambda: True)
    monkeypatch.setattr(models, "_macos_version", lambda: (15, 0))
    monkeypatch.setattr(coreml, "sys", SimpleNamespace(platform="darwin"))
    return Proxy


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


def test_functions_state_and_compute_units(proxy, counter):
    model = pippin.load(counter, "coreml")
    assert [model([1]), model([2])] == [1, 3]
    assert proxy.loaded == ("CPU_AND_GPU", "")
    model.state.write_state("state0", [10])
    assert model.entry("other")([1]) == model.state.read_state("state0").item() == 11
    assert proxy.loaded == ("CPU_AND_GPU", "other")
    pippin.load(counter, "coreml", compute_units=coremltools.ComputeUnit.CPU_ONLY)([1])
    assert proxy.loaded == ("CPU_ONLY", "")


def test_images_reach_core_ml_unchanged(proxy, tmp_path):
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


def test_a_failure_to_load_is_an_error(proxy, counter):
    proxy.failure = "Failed to build the model execution plan"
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
