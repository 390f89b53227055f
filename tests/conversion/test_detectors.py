import numpy as np
import pytest
import torch
import transformers
from torch import nn

import pippin
from pippin.package.reader import read_spec
from tests.support.apple import read_back
from tests.support.compare import needs_torchscript
from tests.support.detection import assert_same_objects, found_in, picture, suppressed

LABELS = ["cat", "dog", "bird"]


class Grid(nn.Module):
    """A box and three scores for each cell."""

    def __init__(self, form=lambda scores, boxes, x: (scores, boxes)):
        super().__init__()
        self.conv, self.form = nn.Conv2d(3, 7, 8, 8), form
        nn.init.normal_(self.conv.weight, std=0.15)
        self.eval()

    def cells(self, x):
        found = self.conv(x * 2 - 1).flatten(2).mT.sigmoid()
        return found[..., :3], found[..., 3:]

    def forward(self, x):
        return self.form(*self.cells(x), x)


def corners(boxes):
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def in_pixels(boxes, x):
    return boxes * torch.tensor([x.shape[-1], x.shape[-2]] * 2)


def wanted_in(model, x, iou=0.45, confidence=0.25):
    scores, boxes = (each[0] for each in model.cells(x))
    return suppressed(scores, corners(boxes), LABELS, iou, confidence)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Grid(), tmp_path_factory.mktemp("detector") / "m.mlpackage"
    pippin.convert(model, (picture(0)[1],), path=path, detector=pippin.Detector(LABELS))
    return model, path


def test_it_finds_what_suppression_in_pytorch_finds(converted):
    (model, path), (image, x) = converted, picture(1)
    assert_same_objects(found_in(path, image), wanted_in(model, x))
    found = found_in(path, image, iouThreshold=0.2, confidenceThreshold=0.6)
    assert_same_objects(found, wanted_in(model, x, 0.2, 0.6))
    assert len(pippin.load(path)(x)["confidence"]) == len(wanted_in(model, x))


def test_the_pipeline_is_as_vision_takes_it(converted):
    _, path = converted
    read_back(path)
    spec = read_spec(path)
    inputs = {each.name: each.type.WhichOneof("Type") for each in spec.description.input}
    assert inputs == {
        "image": "imageType",
        "iouThreshold": "doubleType",
        "confidenceThreshold": "doubleType",
    }
    assert [each.name for each in spec.description.output] == ["confidence", "coordinates"]
    network, stage = spec.pipeline.models
    arrays = [each.type.multiArrayType for each in network.description.output]
    assert [(list(x.shape), x.dataType) for x in arrays] == [
        ([24, 80], arrays[0].FLOAT32),
        ([24, 4], arrays[0].FLOAT32),
    ]
    assert stage.nonMaximumSuppression.stringClassLabels.vector[:4] == [*LABELS, "3"]
    assert spec.description.metadata.userDefined["classes"] == "cat,dog,bird"
    assert not [each for each in pippin.check(path) if not each.rule.startswith("N-")]

    scores = pippin.load(path).predict({"image": picture(1)[0]})["confidence"]
    np.testing.assert_array_equal(scores.sum(1), scores.max(1))


def test_it_is_compressed_as_it_is_converted_or_later(path, tmp_path):
    model, options = Grid(), {"labels": LABELS, "detector": True, "inputs": {"x": "photo"}}
    model.conv = nn.Sequential(nn.Conv2d(3, 64, 8, 8), nn.Conv2d(64, 7, 1)).eval()
    samples = [picture(seed)[1] for seed in range(3)]
    whole = pippin.convert(model, samples[0], path=path, **options)
    options |= {"compress": "int8", "samples": samples, "calibration": samples}
    for report in (
        pippin.convert(model, samples[0], path=tmp_path / "a.mlpackage", **options),
        pippin.compress(path, tmp_path / "b.mlpackage"),
    ):
        read_back(report.path)
        assert report.size_bytes < 0.8 * whole.size_bytes
        assert report.compression.loss.sqnr > 20


def sure_objects(scores, boxes, x):
    best, labels = scores[0].max(1)
    sure = best > 0.25
    return [{"boxes": corners(boxes[0])[sure], "scores": best[sure], "labels": labels[sure]}]


FORMS = {
    "a list of objects": (sure_objects, {"box_format": "xyxy"}),
    "corners in pixels": (
        lambda scores, boxes, x: {"boxes": in_pixels(corners(boxes), x)[0], "scores": scores[0]},
        {"box_format": "xyxy", "in_pixels": True},
    ),
    "joined": (lambda scores, boxes, x: torch.cat([boxes, scores], -1).mT, {}),
    "logits, and a box for each class": (
        lambda scores, boxes, x: (scores.logit(), boxes[..., None, :].expand(-1, -1, 3, 4)),
        {"decode": lambda result: (result[0].sigmoid(), result[1])},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_result(path, form):
    model, detector = Grid(FORMS[form][0]), pippin.Detector(LABELS, **FORMS[form][1])
    pippin.convert(model, (picture(0)[1],), path=path, detector=detector, precision="float32")
    image, x = picture(1)
    assert_same_objects(found_in(path, image), wanted_in(model, x))


def test_portrait_and_landscape_are_one_pipeline_on_ios17(path):
    model = Grid(lambda scores, boxes, x: (scores, boxes * x.shape[-1] / x.shape[-1]))
    shapes = ["1,3,32,48", "1,3,48,32", "1,3,16,16"]
    pippin.convert(model, path=path, shapes=shapes, detector=True, labels=LABELS, target="ios17")
    read_back(path)
    for size in (32, 48), (48, 32), (16, 16):
        image, x = picture(1, *size)
        assert_same_objects(found_in(path, image), wanted_in(model, x))


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        (lambda s, b, x: (s.logit(), b), {}, "need a sigmoid"),
        (lambda s, b, x: (s, in_pixels(b, x)), {}, "in_pixels=True"),
        (lambda s, b, x: (s, corners(b)), {}, "box_format"),
        (lambda s, b, x: (s[..., :2], b), {}, "cannot tell which"),
        (lambda s, b, x: (s, b[:, :5]), {}, r"must be \(N, classes\)"),
        (lambda s, b, x: (s, b), {"labels": None}, "does not know Grid"),
        (lambda s, b, x: (s, b), {"outputs": ["output_0"]}, "Leave out outputs"),
        (lambda s, b, x: (s, b), {"args": torch.randn(1, 3, 32, 32)}, "how it scales"),
    ],
)
def test_what_would_be_misread_is_refused(path, form, options, message):
    options = {"args": picture(0)[1], "labels": LABELS, "detector": True} | options
    with pytest.raises(pippin.PippinError, match=message):
        pippin.convert(Grid(form), path=path, **options)


def test_verify_tells_the_source_from_another(converted, tmp_path):
    model, path = converted
    assert pippin.verify(path, model, save=tmp_path / "recording").matches
    assert pippin.verify(path, tmp_path / "recording").matches
    for form in (
        lambda s, b, x: (s.roll(1, -1), b),
        lambda s, b, x: (s, b * 0.95),
        lambda s, b, x: (s * 0.9, b),
    ):
        other = Grid(form)
        other.conv = model.conv
        with pytest.raises(pippin.Mismatch, match="with confidence"):
            pippin.verify(path, other)


@pytest.mark.parametrize(
    "kind", ["exported", "function", "method", pytest.param("traced", marks=needs_torchscript)]
)
def test_other_kinds_of_source(path, kind):
    model, (image, x) = Grid(), picture(1)
    source = {
        "exported": lambda: torch.export.export(model, (x,)),
        "function": lambda: lambda photo: model(photo),
        "method": lambda: model.cells,
        "traced": lambda: torch.jit.trace(model, x),
    }[kind]()
    pippin.convert(source, x, path=path, detector=True, labels=LABELS, precision="float32")
    assert_same_objects(found_in(path, image), wanted_in(model, x))


def test_ties_for_the_last_place_are_no_mismatch(path):
    model = Grid()
    model.conv.weight.data[:3] *= 1e-4
    detector = pippin.Detector(LABELS, top_k=5)
    report = pippin.convert(model, picture(0)[1], path=path, detector=detector, precision="float16")
    assert report.verification.matches


def tiny_detr(kind):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], out_indices=[1]
    )
    layers = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("ffn_dim", 16), ("attention_heads", 2))
    }
    config = getattr(transformers, f"{kind}Config")(
        backbone_config=backbone,
        d_model=32,
        num_queries=40,
        id2label=dict(enumerate(LABELS)),
        init_std=0.3,
        **layers,
    )
    return getattr(transformers, f"{kind}ForObjectDetection")(config).eval()


@pytest.mark.parametrize("kind", ["Detr", "ConditionalDetr"])
def test_a_checkpoint_finds_what_its_processor_does(tmp_path, monkeypatch, cli, kind):
    model = tiny_detr(kind)
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(size={"height": 32, "width": 48})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    assert cli("convert", "tiny", "--detector", "--precision", "float32").status == 0
    assert "exists" in cli("convert", "tiny", "--detector").err
    assert cli("verify", "tiny.mlpackage", "tiny").status == 0

    image = picture(1)[0]
    outputs = model(**processor(images=image, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, threshold=0.01)
    rows = zip(*(theirs[name].tolist() for name in ("labels", "scores", "boxes")), strict=True)
    wanted = [(LABELS[label], score, box) for label, score, box in rows]
    assert_same_objects(found_in("tiny.mlpackage", image, confidenceThreshold=0.01), wanted)
