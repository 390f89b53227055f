"""Detectors' pipelines that others wrote, with coremltools' own classes."""

import numpy as np
import pytest
import torch
from torch import nn

import pippin
from pippin.package import layout
from pippin.package.reader import read, read_spec
from tests.support.apple import read_back

# Two overlapping boxes of class 0, one on them of class 1, one apart and one too faint.
SCORES = [[0.8, 0.1], [0.9, 0], [0.1, 0.7], [0.6, 0], [0.2, 0]]
BOXES = [[0.3, 0.3, 0.2, 0.2], [0.31, 0.3, 0.2, 0.2], [0.3, 0.3, 0.2, 0.2], [0.8] * 4, [0.1] * 4]
ROWS = torch.cat([torch.tensor(SCORES), torch.tensor(BOXES)], 1)


def split(x):
    return {"scores": x[:, :2].abs(), "boxes": x[:, 2:].abs()}


def pipeline(path, model=split, example=ROWS, rows=(0, -1), per_class=True):
    pippin.convert(model, (example,), path=path, precision="float32")
    network = read_spec(path)
    whole = type(network)(specificationVersion=network.specificationVersion)
    whole.pipeline.models.append(network)
    stage = whole.pipeline.models.add(specificationVersion=network.specificationVersion)
    stage.description.input.extend(network.description.output)
    whole.description.input.extend(network.description.input)
    for name in ("iouThreshold", "confidenceThreshold"):
        # A stage may declare its thresholds, and need not.
        for each in (stage, whole) if name == "iouThreshold" else [whole]:
            each.description.input.add(name=name, type={"doubleType": {}})
    for name, width in (("confidence", 2), ("coordinates", 4)):
        ranges = [{"lowerBound": low, "upperBound": high} for low, high in (rows, (width, width))]
        array = {"dataType": "FLOAT32", "shapeRange": {"sizeRanges": ranges}}
        for each in (stage, whole):
            each.description.output.add(name=name, type={"multiArrayType": array})
    nms = stage.nonMaximumSuppression
    nms.confidenceInputFeatureName, nms.coordinatesInputFeatureName = "scores", "boxes"
    nms.confidenceOutputFeatureName, nms.coordinatesOutputFeatureName = "confidence", "coordinates"
    nms.iouThresholdInputFeatureName = "iouThreshold"
    nms.confidenceThresholdInputFeatureName = "confidenceThreshold"
    nms.iouThreshold, nms.confidenceThreshold, nms.pickTop.perClass = 0.45, 0.25, per_class
    nms.stringClassLabels.vector.extend(["cat", "dog"])
    layout.Contents(path).specification().write_bytes(whole.SerializeToString())
    return path


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return pipeline(tmp_path_factory.mktemp("pipeline") / "m.mlpackage")


@pytest.mark.parametrize(
    ("thresholds", "kept"),
    [
        ({}, [1, 2, 3]),
        ({"iouThreshold": 1.0}, [1, 0, 2, 3]),
        ({"confidenceThreshold": 0.1}, [1, 2, 3, 4]),
        ({"confidenceThreshold": 0.95}, []),
    ],
)
def test_suppression_keeps_the_best_of_each_object(detector, thresholds, kept):
    outputs = pippin.load(detector).predict({"x": ROWS, **thresholds})
    np.testing.assert_array_equal(outputs["confidence"], ROWS[kept, :2])
    np.testing.assert_array_equal(outputs["coordinates"], ROWS[kept, 2:])


def test_classes_may_compete_and_a_fixed_size_is_filled_with_zeros(tmp_path):
    path = pipeline(tmp_path / "m.mlpackage", rows=(3, 3), per_class=False)
    boxes = pippin.load(path).predict({"x": ROWS})["coordinates"]
    np.testing.assert_array_equal(boxes, [*ROWS[[1, 3], 2:].tolist(), [0] * 4])


def test_a_threshold_out_of_range_is_refused(detector):
    with pytest.raises(pippin.PippinError, match="must be from 0 to 1"):
        pippin.load(detector).predict({"x": ROWS, "iouThreshold": 45})


def test_it_is_inspected_and_checked(detector, cli):
    shown = cli("inspect", detector)
    assert shown.status == 0
    assert "cat, dog" in shown.out
    assert cli("inspect", detector, "--json").json["stages"][1]["suppression"]["per_class"]
    assert "iou_threshold=0.45" in cli("inspect", detector, "--mil").out
    assert cli("check", detector).status == 0
    assert "W-NMS-CLASSES" in {each.rule for each in pippin.check(detector)}


def test_a_stage_needs_no_thresholds_labels_or_ranges(tmp_path, cli):
    spec = read_spec(path := pipeline(tmp_path / "m.mlpackage"))
    network, stage = spec.pipeline.models
    stage.specificationVersion = 5
    stage.nonMaximumSuppression.ClearField("stringClassLabels")
    del spec.description.input[1:], stage.description.input[2:]
    for each in (spec, stage):
        for ours, theirs in zip(each.description.output, network.description.output, strict=True):
            ours.type.CopyFrom(theirs.type)
    layout.Contents(path).specification().write_bytes(spec.SerializeToString())
    np.save(tmp_path / "x.npy", ROWS)

    assert cli("inspect", path).status == cli("check", path).status == 0
    found = cli("run", path, tmp_path / "x.npy", "--json").json
    assert found["outputs"]["confidence"]["shape"] == [5, 2]
    assert [each["label"] for each in found["objects"]] == [0, 1, 0]


def test_it_is_compressed_and_measured_before_suppression(tmp_path):
    torch.manual_seed(0)
    layers, x = nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 6)).eval(), torch.randn(20, 64)
    path = pipeline(tmp_path / "m.mlpackage", lambda x: split(layers(x).sigmoid()), x)
    report = pippin.compress(path, tmp_path / "small.mlpackage", "int4")
    read_back(report.path)

    assert report.compression.bytes < report.compression.float_bytes / 2
    assert 15 < report.compression.loss.sqnr < 60
    assert read(report.path).stages[1].suppression == read(path).stages[1].suppression
    assert len(pippin.load(report.path).predict({"x": x})["confidence"])


def test_core_ml_is_given_the_thresholds_as_numbers(detector, a_mac):
    model = pippin.load(detector, backend="coreml")
    assert len(model.predict({"x": ROWS})["confidence"]) == 3
    assert len(model.predict({"x": ROWS, "confidenceThreshold": 0.85})["confidence"]) == 1
