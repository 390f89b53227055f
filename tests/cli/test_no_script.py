"""From a file of the user's to a picture, with the command alone."""

import zipfile

import numpy as np
import PIL.Image
import pytest
import torch
from torch import nn

import pippin
from pippin.package.reader import read
from tests.support.compare import assert_same, needs_torchscript
from tests.support.detection import picture

NET = """
from __future__ import annotations
import argparse, dataclasses, torch
from torch import nn
from neighbour_of_net import CLASSES
from .neighbour_of_net import CLASSES

argparse.ArgumentParser().parse_args()

@dataclasses.dataclass
class Config:
    classes: int = CLASSES

def build():
    torch.manual_seed(0)
    conv = nn.Conv2d(3, Config().classes, 8, 8)
    return nn.Sequential(conv, nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def with_example():
    return build(), torch.rand(1, 3, 8, 8)

class Text(nn.Module):
    def forward(self, ids, mask, scale=2):
        return (ids * mask).sum(1) * scale

class Boxes(nn.Module):
    def forward(self, x):
        scores = torch.tensor([[0.9, 0.0], [0.8, 0.0], [0.0, 0.3]]) + x.mean() / 100
        boxes = torch.tensor([[8.0, 8, 24, 24], [9, 8, 24, 24], [24, 4, 44, 12]])
        return scores, boxes + x.mean() / 100

def classes():
    return lambda x: (x[:, 0] > 0.5).int()

def mask():
    return lambda x: x[:, 0] > 0.5

def scores():
    return lambda x: torch.cat([1 - x[:, :1], x[:, :1]], 1)

def depth():
    return lambda x: 5 + 10 * x[:, 0]

def broken():
    return nn.Linear(1)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets/net.py").write_text(NET)
    (tmp_path / "nets/neighbour_of_net.py").write_text("CLASSES = 2")
    (tmp_path / "labels.txt").write_bytes("\ufeffcat\r\nfüchsin\r\n\r\n".encode())
    halves = np.zeros((64, 96, 3), np.uint8)
    halves[:, 48:] = 200
    PIL.Image.fromarray(halves).save(tmp_path / "halves.png")
    monkeypatch.chdir(tmp_path)


def convert(cli, name, flags):
    done = cli("convert", f"nets/net.py:{name}", "-o", "m.mlpackage", *flags.split())
    assert done.status == 0, done.err
    return pippin.load("m.mlpackage")


def test_a_function_becomes_a_classifier_of_portraits_and_landscapes(cli):
    flags = (
        "--shape 1,3,32,48 --shape 1,3,48,32 --image photo:mean=0.5:std=1/4 --inputs input=photo"
    )
    flags += " --labels labels.txt --outputs output=logits --metadata a=b=c --sample halves.png"
    model = convert(cli, "build", f"{flags} --target ios17")
    image, x = picture(0, 48, 32)
    torch.manual_seed(0)
    expected = nn.Conv2d(3, 2, 8, 8)((x - 0.5) * 4).mean((2, 3))
    outputs = model.predict({"photo": image})
    np.testing.assert_allclose(outputs["logits"], expected.detach(), atol=1e-2)
    assert list(outputs["classLabel_probs"]) == ["cat", "füchsin"]
    assert model.user_defined_metadata["a"] == "b=c"
    assert cli("verify", "m.mlpackage", "nets/net.py:build").status == 0


def test_a_function_may_give_its_example(cli):
    assert convert(cli, "with_example", "").interface.inputs[0].shape == (1, 3, 8, 8)


def test_shapes_have_names_types_and_ranges(cli):
    model = convert(cli, "Text", "--shape mask=1,1..9:bool --shape 1,1..9:int64")
    assert model(torch.arange(9)[None], torch.arange(9)[None] > 6).tolist() == [30]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("nets/net.py", "", "as in nets/net.py:build"),
        ("nets/net.py:biuld", "", "It defines"),
        ("nets/net.py:broken", "", "at line 45 (TypeError"),
        ("nets/other.py:build", "", "does not exist"),
        ("other.pt", "", "does not exist"),
        ("nets/net.py:build", "", "--shape"),
        ("nets/net.py:build", "--shape 1,3,a", "A shape is like"),
        ("nets/net.py:build", "--shape y=1,3", "and not 'y'"),
        ("nets/net.py:build", "--shape 1,3,8,8 --shape 3,8,8", "one rank"),
        ("nets/net.py:build", "--shape 1,3,8,8 --image input:mean=1", "mean and std"),
        ("nets/net.py:build", "--shape 1,3,8,8 --labels none.txt", "none.txt"),
    ],
)
def test_mistakes_get_one_line(cli, source, flags, message):
    done = cli("convert", source, *flags.split())
    assert done.status == 2
    assert message in done.err


def test_a_pickled_module_is_loaded_only_on_request(cli):
    model = nn.Linear(4, 2).half()
    torch.save({"ema": None, "model": model}, "best.pt")
    torch.save(model.state_dict(), "weights.pt")
    assert "--allow-pickle" in cli("convert", "best.pt", "--shape", "1,4").err
    assert "only weights" in cli("convert", "weights.pt", "--shape", "1,4").err
    assert cli("convert", "best.pt", "--shape", "1,4", "--allow-pickle").status == 0
    x = torch.rand(1, 4)
    assert_same(pippin.load("best.mlpackage")(x), model.float()(x), 1e-2)


@needs_torchscript
def test_a_torchscript_file_needs_only_a_shape(cli):
    model, (image, x) = nn.Conv2d(3, 2, 3).eval(), picture(0)
    torch.jit.script(model).save("conv.torchscript")
    done = cli("convert", "conv.torchscript", "--shape", "input=1,3,32,48", "--image", "input")
    assert done.status == 0, done.err
    assert_same(pippin.load("conv.mlpackage")(image), model(x), 1e-2)
    assert cli("verify", "conv.mlpackage", "conv.torchscript").status == 0


def test_boxes_are_listed_and_drawn_on_the_whole_picture(cli):
    flags = "--shape 1,3,32,48 --labels labels.txt --box-format xyxy --boxes-in-pixels"
    convert(cli, "Boxes", f"{flags} --confidence-threshold 0.5")
    assert cli("verify", "m.mlpackage", "nets/net.py:Boxes", *flags.split()[-3:]).status == 0
    (found,) = cli("run", "m.mlpackage", "halves.png", "-o", "out.png", "--json").json["objects"]
    assert (found["label"], found["box"]) == ("cat", [16, 16, 48, 48])
    drawn = np.asarray(PIL.Image.open("out.png"))
    assert drawn.shape == (64, 96, 3)
    assert drawn[40, 15:18].any()
    assert not drawn[40, 20:44].any()
    assert "füchsin" in cli("run", "m.mlpackage", "halves.png", "--confidence-threshold", 0.2).out
    assert "exists" in cli("run", "m.mlpackage", "halves.png", "-o", "out.png").err


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("classes", ""),
        ("mask", "--image output:color=GRAYSCALE"),
        ("scores", "--labels labels.txt"),
    ],
)
def test_a_mask_is_drawn_over_the_picture(cli, name, flags):
    convert(cli, name, f"--shape 1,3,32,48 --image x {flags}")
    assert cli("run", "m.mlpackage", "halves.png", "-o", "out.png").status == 0
    drawn = np.asarray(PIL.Image.open("out.png"))
    assert not drawn[5, 5].any()
    assert np.ptp(drawn[5, -5]) > 50


def test_depth_is_drawn_from_black_to_white(cli):
    convert(cli, "depth", "--shape 1,3,32,32 --image x --preview depth")
    assert (
        read("m.mlpackage").user_metadata["com.apple.coreml.model.preview.type"]
        == "depthEstimation"
    )
    assert cli("run", "m.mlpackage", "halves.png", "-o", "out.png").status == 0
    drawn = np.asarray(PIL.Image.open("out.png"))
    assert (drawn.shape, drawn[5, 5], drawn[5, -5]) == ((64, 96), 0, 255)


def test_a_classifier_has_nothing_to_draw(cli):
    convert(cli, "with_example", "--image input")
    assert "nothing to draw" in cli("run", "m.mlpackage", "halves.png", "-o", "out.png").err


def test_a_torchscript_file_on_a_pytorch_without_torchscript(cli, monkeypatch):
    monkeypatch.delattr(torch.jit, "load", raising=False)
    with zipfile.ZipFile("net.pt", "w") as archive:
        archive.writestr("net/constants.pkl", b"")
    done = cli("convert", "net.pt", "--shape", "1,4")
    assert done.status != 0
    assert "torch<2.15" in done.err
