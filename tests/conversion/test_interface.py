"""What an app sees: names, images of every rank and type, metadata and sizes."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.package.reader import read
from tests.support.apple import read_back
from tests.support.compare import assert_same
from tests.support.detection import picture

GRAY = pippin.Image(color="GRAYSCALE")


def several(x, gain):
    return {"sum": x + gain, "rank": torch.linalg.svdvals(x), "logits": x[:1] * gain}


def names(features):
    return [each.name for each in features]


def test_features_are_renamed_and_dropped(path):
    x, gain = torch.rand(3, 3), torch.rand(3)
    options = {"inputs": {"x": "gain", "gain": "x"}, "outputs": {"logits": "scores", "sum": "sum"}}
    pippin.convert(several, (x, gain), path=path, labels=["a", "b", "c"], **options)
    read_back(path)

    model, expected = pippin.load(path), several(x, gain)
    assert names(model.interface.inputs) == ["gain", "x"]
    assert names(model.interface.outputs)[2:] == ["scores", "sum"]
    assert_same(model(x, gain=gain), expected | {"rank": None}, 1e-2)
    assert pippin.verify(path, several, (x, gain)).matches


def test_a_list_only_keeps_and_serves_a_fallback_and_an_exported_program(path):
    program = torch.export.export(Several(), (x := torch.rand(3, 3), gain := torch.rand(3)))
    pippin.convert(program, path=path, outputs=["rank"], inputs={"x": "matrix"}, fallback=True)
    (found,) = pippin.load(path).predict({"matrix": x, "gain": gain}).values()
    np.testing.assert_allclose(found, torch.linalg.svdvals(x), atol=1e-2)
    assert pippin.verify(path, program).matches


class Several(nn.Module):
    forward = staticmethod(several)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["logit"]}, "Did you mean 'logits'"),
        ({"outputs": []}, "must map some"),
        ({"outputs": {"sum": "x"}}, "would be named 'x'"),
        ({"inputs": {"x": "my image"}}, "Use 'my_image'"),
        ({"inputs": ["x"]}, "must be a dict"),
        ({"metadata": {"pippin": "1"}}, "Pippin's own"),
        ({"metadata": {"when": object()}}, "must be text"),
        ({"outputs": ["sum"], "preview": "depth"}, "takes an image"),
    ],
)
def test_edits_that_cannot_be_made_are_explained(path, options, message):
    with pytest.raises(pippin.PippinError, match=message):
        pippin.convert(several, (torch.rand(3, 3), torch.rand(3)), path=path, **options)


MAPS = {
    "classes": (lambda x: x.argmax(1, keepdim=True), GRAY, 1),
    "classes of rank 2": (lambda x: x[0].argmax(0), GRAY, 1),
    "mask": (lambda x: x[:, :1] > 0.3, GRAY, 255),
    "mask of ones": (lambda x: x[:, 0] > 0.3, pippin.Image(1, color="GRAYSCALE"), 1),
    "depth": (lambda x: 9 * x.sum(1), pippin.Image(1, color="GRAYSCALE_FLOAT16"), 1),
}


@pytest.mark.parametrize("kind", MAPS)
def test_masks_classes_and_depth_are_images(path, kind):
    model, image, level = MAPS[kind]
    pippin.convert(model, (torch.rand(1, 3, 8, 12),), path=path, images={"output": image})
    read_back(path)

    x, converted = torch.rand(1, 3, 8, 12), pippin.load(path)
    found = converted.predict({"x": x})["output"]
    np.testing.assert_allclose(found, model(x).reshape(8, 12) * level, rtol=2e-3)
    assert_same(converted(x), model(x), 1e-2)


@pytest.mark.parametrize("model", [lambda x: 9 * x.sum(1), lambda x: x.argmax(1) * 200])
def test_a_map_that_8_bits_would_clip_is_refused(path, model):
    with pytest.raises(pippin.PippinError, match="GRAYSCALE_FLOAT16"):
        pippin.convert(model, (torch.rand(1, 3, 8, 8),), path=path, images={"output": GRAY})


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_an_image_may_have_no_batch_axis(path, dtype):
    def model(x):
        return x.flip(0).float() / level

    (image, x), level = picture(0), 1 if dtype is torch.float32 else 255
    x = (x[0] * level).round().to(dtype) if level > 1 else x[0]
    images = {"photo": pippin.Image(), "output": pippin.Image()}
    pippin.convert(
        model, (x,), path=path, images=images, inputs={"x": "photo"}, samples=[x.flip(1)]
    )
    read_back(path)

    found = pippin.load(path).predict({"photo": image})["output"]
    np.testing.assert_array_equal(np.asarray(found)[..., 2::-1], image)
    assert_same(pippin.load(path)(x), model(x), 1e-2)
    assert pippin.verify(path, model, samples=[x], args=(x,)).matches


@pytest.mark.parametrize("target", ["ios17", "ios18"])
@pytest.mark.parametrize("batch", [(), (1,)])
def test_portrait_and_landscape_are_sizes_of_one_function(path, target, batch):
    model, h, w = nn.Conv2d(3, 2, 3, 2).eval(), Dim("h", min=8, max=64), Dim("w", min=8, max=64)
    options = {"images": {"input": pippin.Image()}, "dynamic_shapes": ({-2: h, -1: w},)}
    sizes = [{"h": 32, "w": 48}, {"h": 48, "w": 32}]
    pippin.convert(
        model, torch.rand(*batch, 3, 32, 48), path=path, sizes=sizes, target=target, **options
    )
    read_back(path)

    (function,) = read(path).functions.values()
    assert function.interface.inputs[0].enumerated == ((1, 3, 32, 48), (1, 3, 48, 32))
    image, x = picture(1, 48, 32)
    assert_same(pippin.load(path)(image), model(x.view(*batch, 3, 48, 32)), 1e-2)


@pytest.mark.parametrize("last", [lambda x: x, lambda x: x.argmax(1)[0]])
def test_labels_for_each_pixel_make_a_segmenter(path, last):
    options = {"images": {"x": pippin.Image()}, "metadata": {"set": "pets", "size": [1, 2]}}
    pippin.convert(last, picture(0)[1], path=path, labels=["no", "cat", "dog"], **options)
    metadata = pippin.load(path).user_defined_metadata
    assert (metadata["set"], metadata["size"]) == ("pets", "[1, 2]")
    assert metadata["com.apple.coreml.model.preview.type"] == "imageSegmenter"
    assert json.loads(metadata["com.apple.coreml.model.preview.params"]) == {
        "labels": ["no", "cat", "dog"]
    }
