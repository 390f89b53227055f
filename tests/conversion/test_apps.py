import numpy as np
import PIL.Image
import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.apple import coremltools
from pippin.package.reader import read
from tests.support.apple import read_back
from tests.support.compare import Fn, assert_same, rand

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def picture(side=8):
    return np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)


def normalized(pixels):
    tensor = (torch.tensor(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    return tensor.permute(2, 0, 1)[None]


def classifier(*last):
    return nn.Sequential(nn.Conv2d(3, 3, 8), nn.Flatten(), *last).eval()


@pytest.mark.parametrize("color", ["RGB", "BGR"])
def test_an_image_input_is_normalized_inside_the_package(path, color):
    model = nn.Conv2d(3, 2, 3).eval()
    images = {"input": pippin.Image.normalized(MEAN, STD, color)}
    pippin.convert(model, (rand(1, 3, 8, 8),), path=path, images=images)
    read_back(path)

    x = normalized(picture() if color == "RGB" else picture()[..., ::-1].copy())
    converted, image = pippin.load(path), PIL.Image.fromarray(picture())
    assert_same(torch.tensor(converted.predict({"input": image})["output"]).float(), model(x), 1e-2)
    assert_same(converted(image), model(x), 1e-2)
    assert_same(converted(x), model(x), 1e-2)


def test_an_image_output_is_scaled_back_and_clipped(path):
    image = pippin.Image(scale=2 / 255, bias=-1)
    side = Dim("side", min=4, max=16)
    pippin.convert(
        Fn(lambda x: -2 * x).eval(),
        (rand(1, 3, 8, 8),),
        path=path,
        images={"x": image, "output": image},
        dynamic_shapes=({2: side, 3: side},),
    )
    read_back(path)

    result = pippin.load(path).predict({"x": PIL.Image.fromarray(picture(16))})["output"]
    expected = np.clip(382.5 - 2 * picture(16).astype(float), 0, 255)
    np.testing.assert_allclose(np.asarray(result)[..., :3], expected, atol=1)


@pytest.mark.parametrize("sizes", [None, {"side": [16, 32]}])
def test_a_flexible_image_output_has_a_size_and_a_range(path, sizes):
    side, images = Dim("side", max=64), {"x": pippin.Image(), "output": pippin.Image()}
    options = {"dynamic_shapes": ({2: side, 3: side},), "sizes": sizes, "images": images}
    pippin.convert(lambda x: 1 - x, (torch.rand(1, 3, 16, 16),), path=path, **options)

    (output,) = read(path).functions["main"].interface.outputs
    assert (output.shape[2:], output.ranges[2:]) == ((1, 1), ((1, -1), (1, -1)))


@pytest.mark.parametrize("last", [(), (nn.Softmax(-1),), (nn.LogSoftmax(-1),)])
def test_labels_make_a_classifier_that_gives_probabilities(path, last):
    model, x = classifier(*last), rand(1, 3, 8, 8)
    pippin.convert(model, (x,), path=path, labels=["crane", "né", "crane"])
    read_back(path)

    outputs = pippin.load(path).predict({"input": x})
    expected = dict(
        zip(["crane", "né", "crane (2)"], model[:2](x).softmax(-1)[0].tolist(), strict=True)
    )
    assert outputs["classLabel_probs"] == pytest.approx(expected, abs=2e-3)
    assert outputs["classLabel"] == max(expected, key=expected.get)
    assert_same(pippin.load(path)(x), model(x), 1e-2)


def test_xcode_is_shown_the_author_and_licence(path):
    about = {"author": "An author", "license": "MIT", "description": "[b]Tells", "version": "2"}
    pippin.convert(classifier(), (rand(1, 3, 8, 8),), path=path, labels=[7, 8, 9], **about)

    loaded = coremltools.models.MLModel(str(path), skip_model_load=True)
    assert [loaded.author, loaded.license, loaded.short_description, loaded.version] == [
        *about.values()
    ]
    assert read(path).functions["main"].interface.predicted_label == "classLabel"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["one", "two"]}, "There are 2 labels"),
        ({"labels": "labels.txt"}, "must be a list"),
        ({"images": {"x": pippin.Image()}}, r"some of \['input', 'output'\]"),
        ({"images": {"output": pippin.Image()}}, r"must have shape \(1, 3,"),
        ({"images": {"input": pippin.Image(color="GRAYSCALE")}}, 'Pass color="RGB"'),
    ],
)
def test_options_that_do_not_fit_the_model_are_explained(path, options, message):
    with pytest.raises(pippin.PippinError, match=message):
        pippin.convert(classifier(), (rand(1, 3, 8, 8),), path=path, **options)
