import numpy as np
import pytest
from PIL import Image

from pippin.apple import coremltools
from pippin.package.writer import write
from tests.runtime.programs import apple_package, mb
from tests.support.sketch import Sketch


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sketch = Sketch()
    top, bottom = sketch.input("fp16[2]", "top"), sketch.input("fp16[2]", "bottom")
    result = sketch.abs("fp16[2]", x=sketch.real_div("fp16[2]", x=top, y=bottom))
    result.name = "file"
    write(sketch.returning(result), "divide.mlpackage")
    np.save("a.npy", [-6, 8])
    np.save("b=2.npy", [2.0, 2.0])
    np.save("zeros.npy", [0, 0])
    np.save("objects.npy", np.array([{}, {}]))
    np.savez("both.npz", top=[-6, 8], bottom=[2, 2])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "both.npz").read_bytes()[:99])
    (tmp_path / "notes.txt").write_text("1 2")


@pytest.mark.parametrize(
    "inputs",
    [["a.npy", "b=2.npy"], ["bottom=b=2.npy", "a.npy"], ["both.npz"], ["a.npy", "bottom=both.npz"]],
)
def test_inputs_by_order_by_name_and_from_an_archive(cli, inputs):
    outcome = cli("run", "divide.mlpackage", *inputs, "--json")
    assert outcome.json == {"outputs": {"file": {"dtype": "fp16", "shape": [2], "values": [3, 4]}}}


def test_outputs_and_intermediates_are_saved_without_losing_a_file(cli):
    command = ("run", "divide.mlpackage", "both.npz", "--show", "real_div0", "-o", "out.npz")
    assert "real_div0" in cli(*command).out
    with np.load("out.npz") as saved:
        assert (saved["file"].tolist(), saved["real_div0"].tolist()) == ([3, 4], [-3, 4])
    assert "--force" in cli(*command).err
    assert cli(*command, "--force").status == 0


def test_find_nan(cli):
    assert cli("run", "divide.mlpackage", "both.npz", "--find-nan").status == 0
    outcome = cli("run", "divide.mlpackage", "a.npy", "zeros.npy", "--find-nan", "--json")
    assert (outcome.status, outcome.json["op"]) == (1, "real_div")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "Missing input 'top', 'bottom'"),
        (["a.npy", "botom=a.npy"], "Did you mean 'bottom'"),
        (["a.npy"] * 3, "more files than inputs"),
        (["both.npz", "top=a.npy"], "given twice"),
        (["absent.npy"], "No such file"),
        (["objects.npy"], "Cannot read objects.npy"),
        (["cut.npz"], "Cannot read cut.npz"),
        (["notes.txt"], "Cannot read notes.txt"),
        (["both.npz", "-o", "out.txt"], "must end in .npz"),
    ],
)
def test_bad_input_is_one_clear_error(cli, inputs, message):
    outcome = cli("run", "divide.mlpackage", *inputs)
    assert outcome.status == 2
    assert message in outcome.err


def test_an_image_classifier(cli, tmp_path):
    def strongest(x):
        return mb.reduce_mean(x=x, axes=[2, 3])

    labels = coremltools.ClassifierConfig(["red", "green", "blue"])
    inputs = [coremltools.ImageType("x", (1, 3, 4, 4))]
    path = apple_package(tmp_path, strongest, (1, 3, 4, 4), inputs=inputs, classifier_config=labels)
    Image.new("RGBA", (4, 4), "green").save("leaf.png")
    outputs = cli("run", path, "leaf.png", "--json", "-o", "out.npz").json["outputs"]
    assert outputs["classLabel"] == {"value": "green"}
    with np.load("out.npz") as saved:
        assert saved["classLabel"] == "green"


@pytest.mark.parametrize("mode", ["L", "P", "I;16"])
@pytest.mark.parametrize("size", [(4, 4), (90, 10)])
def test_a_photo_of_any_size_and_depth(cli, tmp_path, caplog, mode, size):
    inputs = [coremltools.ImageType("x", (1, 3, 4, 4))]
    path = apple_package(tmp_path, lambda x: mb.reduce_mean(x=x), (1, 3, 4, 4), inputs=inputs)
    width, height = size
    pixels = np.zeros((height, width), np.uint16)
    pixels[:, width // 3 * (width > 4) : width - width // 3 * (width > 4)] = 100
    deep = mode == "I;16"
    photo = Image.fromarray(pixels * 257 if deep else pixels.astype(np.uint8))
    photo.convert(mode).save("photo.png")

    (mean,) = cli("run", path, "photo.png", "--json").json["outputs"].values()
    assert mean["values"] == [pytest.approx(100, abs=0.1)]
    assert ("scaled to 4 x 4" in caplog.text) == (size != (4, 4))
