"""With `detector=True`, a package finds the objects that the model's own library finds."""

from itertools import pairwise
from pathlib import Path

import PIL.Image
import pytest
import torch
import transformers
from torch import nn

import pippin
from pippin.apple import coremltools
from tests.support.apple import read_back
from tests.support.detection import assert_same_objects, found_in, picture
from tests.wild.registry import with_statistics

pytestmark = pytest.mark.wild
HEIGHT, WIDTH = 64, 96


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.mlpackage"


def pictures():
    return torch.cat([picture(seed, HEIGHT, WIDTH)[1] for seed in range(10, 14)])


def assert_same_best(path, image, wanted, clips=False):
    """Compares the objects above the widest gap in the scores of the best dozen."""
    scores = sorted((score for _, score, _ in wanted), reverse=True)[1:12]
    above, below = max(pairwise(scores), key=lambda pair: pair[0] - pair[1])
    threshold = (above + below) / 2
    found = found_in(path, image, confidenceThreshold=threshold)
    found = [(*x[:2], [min(max(edge, 0), 1) for edge in x.box]) if clips else x for x in found]
    assert_same_objects(found, [each for each in wanted if each[1] > threshold])


def objects(labels, classes, scores, boxes, size=(1, 1)):
    boxes = boxes / torch.tensor(size * 2)
    rows = zip(classes.int().tolist(), scores.tolist(), boxes.tolist(), strict=True)
    return [(labels[number], score, box) for number, score, box in rows]


def yolo(name):
    import ultralytics

    model = (ultralytics.RTDETR if "rtdetr" in name else ultralytics.YOLO)(f"{name}.yaml")
    with_statistics(model.model, pictures())
    for layer in model.model.model[-1].modules():
        if isinstance(layer, nn.Conv2d) and layer.out_channels == 80 and layer.bias is not None:
            nn.init.normal_(layer.weight, std=0.5)
        elif isinstance(layer, nn.Conv2d) and layer.out_channels == 64 and layer.bias is not None:
            # Each side's distance is a distribution over 16 steps. This makes boxes small.
            layer.bias.data = -torch.arange(16.0).repeat(4)
    return model


def predicted(model, x):
    (found,) = model.predict(
        x, conf=1e-4, verbose=False, nms=False if model.model.end2end else None
    )
    return objects(found.names, found.boxes.cls, found.boxes.conf, found.boxes.xyxyn)


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n-pose", "yolo26n", "yolov10n", "rtdetr-l"])
def test_ultralytics(name, path):
    model, (image, x) = yolo(name), picture(1, HEIGHT, WIDTH)
    if name == "yolov10n":
        model.model.end2end = True
    pippin.convert(model, x, path=path, detector=True, precision="float32")
    read_back(path)
    image, x = picture(2, HEIGHT, WIDTH)
    assert_same_best(path, image, predicted(model, x), clips="rtdetr" not in name)


def test_an_ultralytics_checkpoint_in_portrait_and_landscape(path, cli):
    model, file = yolo("yolo11n"), path.with_name("best.pt")
    model.save(file)
    model.model.half().float()
    flags = ["--detector", "--shape", "1,3,64,96", "--shape", "1,3,96,64", "--target", "ios17"]
    assert "--allow-pickle" in cli("convert", file, "-o", path, *flags).err
    done = cli("convert", file, "-o", path, "--allow-pickle", *flags)
    assert done.status == 0, done.err
    read_back(path)
    assert cli("verify", path, file, "--allow-pickle").status == 0
    for size in (64, 96), (96, 64):
        image, x = picture(2, *size)
        assert_same_best(path, image, predicted(model, x), clips=True)


def test_a_pipeline_that_ultralytics_assembled(path, cli):
    from ultralytics.utils.export.coreml import IOSDetectModel, pipeline_coreml

    model, (image, x) = yolo("yolov8n"), picture(2, HEIGHT, WIDTH)
    options = {"inputs": {"x": "image"}, "images": {"x": pippin.Image()}, "precision": "float32"}
    model.model.model[-1].export = True
    pippin.convert(IOSDetectModel(model.model, x).eval(), x, path=path, **options)
    model.model.model[-1].export = False
    network, theirs = (
        coremltools.models.MLModel(str(path), skip_model_load=True),
        path.with_stem("theirs"),
    )
    about = {"names": model.names}
    pipeline_coreml(network, (), about, iou=0.7, weights_dir=network.weights_dir).save(str(theirs))

    assert cli("inspect", theirs).status == cli("check", theirs).status == 0
    assert_same_best(theirs, image, predicted(model, x), clips=True)
    done = cli("compress", theirs, "-o", path, "--method", "round")
    assert done.status == 0, done.err
    image.save(photo := path.with_name("photo.png"))
    assert cli("run", path, photo, "--confidence-threshold", 1e-4, "--json").json["objects"]


@pytest.mark.parametrize(("name", "outputs"), [("yolo11n-seg", 2), ("yolo11n-cls", 3)])
def test_other_ultralytics_models_take_an_image(name, outputs, path):
    model = yolo(name)
    pippin.convert(model, path=path, shapes=["1,3,64,96"])
    image, x = picture(2, HEIGHT, WIDTH)
    assert len(pippin.load(path).predict({"image": image})) == outputs
    torch.testing.assert_close(pippin.load(path)(x), model.model(x)[0], atol=0.05, rtol=0.03)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("ssdlite320_mobilenet_v3_large", "auto"),
        ("retinanet_resnet50_fpn", "float32"),
        ("fcos_resnet50_fpn", "float32"),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", "auto"),
        ("maskrcnn_resnet50_fpn", "float32"),
    ],
)
def test_torchvision(name, precision, path):
    from torchvision.models import detection

    options = {} if "ssd" in name else {"min_size": 80, "max_size": 128}
    options |= {"rpn_post_nms_top_n_test": 30} if "rcnn" in name else {"score_thresh": 0.0}
    model = getattr(detection, name)(weights_backbone=None, num_classes=4, **options)
    with_statistics(model, list(pictures()))
    for key, weight in model.named_parameters():
        if key.endswith(("cls_logits.weight", "cls_score.weight")):
            weight.data *= 4
    labels = ["nothing", "cat", "dog", "bird"]
    example = [picture(1, HEIGHT, WIDTH)[1][0]]
    pippin.convert(model, (example,), path=path, detector=True, labels=labels, precision=precision)
    read_back(path)
    image, x = picture(2, HEIGHT, WIDTH)
    (found,) = model(x)
    wanted = objects(labels, found["labels"], found["scores"], found["boxes"], (WIDTH, HEIGHT))
    assert_same_best(path, image, wanted)


@pytest.mark.hub
def test_detr_finds_in_photographs_what_transformers_finds(path, cli):
    import skimage

    name = "facebook/detr-resnet-50"
    assert cli("convert", name, "--detector", "-o", path).status == 0
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    for file in ("astronaut.png", "coffee.png", "chelsea.png"):
        photo = Path(skimage.data_dir, file)
        image = PIL.Image.open(photo)
        inputs = processor(images=image, size={"height": 800, "width": 800}, return_tensors="pt")
        with torch.no_grad():
            (theirs,) = processor.post_process_object_detection(model(**inputs))
        wanted = objects(model.config.id2label, *map(theirs.get, ("labels", "scores", "boxes")))
        found = [
            (
                x["label"],
                x["confidence"],
                (torch.tensor(x["box"]) / torch.tensor(image.size * 2)).tolist(),
            )
            for x in cli("run", path, photo, "--json").json["objects"]
        ]
        assert_same_objects(found, wanted)
