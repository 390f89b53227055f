"""Inputs and outputs of every kind, and calls that follow a signature."""

import collections
import dataclasses
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import pippin
from pippin import PippinError
from pippin.apple import coremltools
from pippin.package.constant import Constant
from pippin.package.signature import Branch, Fixed, Leaf, Signature, Signatures
from pippin.package.types import DType, Target
from pippin.runtime import from_model
from tests.runtime.programs import apple_package, mb
from tests.support.sketch import Sketch


def echo(*inputs, target=Target.IOS18):
    """A model that returns each (name, type, description) as `<name>_out`."""
    sketch = Sketch(target)
    outputs = []
    for name, text, described in inputs:
        outputs.append(sketch.identity(text, x=sketch.input(text, name, **described)))
        outputs[-1].name = f"{name}_out"
    return sketch.returning(*outputs)


IDS = ("input_ids", "int32[1, ?]", {"ranges": ((1, 1), (1, 4))})
HALF = ("x", "fp16[2]", {})


@pytest.mark.parametrize(
    "ids",
    [
        [[1, 2]],
        np.array([[1, 2]], np.uint64),
        np.array([[1.0, 2.0]]),
        np.array([[2, 1]], ">i4")[:, ::-1],
        np.broadcast_to(np.int32([1, 2]), (1, 2)),
        torch.tensor([[1, 2]], dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_values_that_fit_are_taken(ids):
    outputs = from_model(echo(IDS, HALF)).predict({"input_ids": ids, "x": [0.5, -np.inf]})
    assert (outputs["input_ids_out"].dtype, outputs["x_out"].dtype) == (np.int32, np.float32)
    assert outputs["input_ids_out"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"inputIds": [[1]]}, r"no input 'inputIds'.*int32 \(1, 1..4\).*Did you mean 'input_ids'"),
        ({"input_ids": [1]}, r"shape \(1,\) \(rank 1, not 2\)"),
        ({"input_ids": [[1] * 5]}, r"shape \(1, 5\), and the package takes \(1, 1..4\)"),
        ({"input_ids": [[2**31]]}, "2147483648 does not fit in int32"),
        ({"input_ids": [[2**70]]}, "takes int32 values"),
        ({"input_ids": [[1.5]]}, "1.5 does not fit in int32"),
        ({"input_ids": [[1], [1, 2]]}, "takes int32 values"),
        ({"input_ids": "text"}, "given a str"),
        ({"input_ids": Image.new("L", (1, 1))}, "given an image"),
        ({"x": [1e5, 0]}, "100000.0 does not fit in fp16"),
    ],
)
def test_values_that_do_not_fit_are_explained(inputs, message):
    with pytest.raises(PippinError, match=message):
        from_model(echo(IDS, HALF)).predict({"input_ids": [[1]], "x": [0, 0]} | inputs)


def test_missing_optional_and_batched_inputs():
    model = from_model(echo(HALF, ("y", "fp32[1]", {"optional": True, "default": 7.0})))
    results = model.predict([{"x": [0, 0]}, {"x": [0, 0], "y": [1]}])
    assert [each["y_out"] for each in results] == [7, 1]
    with pytest.raises(PippinError, match="Missing input 'x'"):
        model.predict({})


def test_enumerated_shapes_go_together_by_position():
    lists = {"q": ((1,), (2,)), "kv": ((3,), (4,))}
    model = from_model(echo(*((name, "fp32[?]", {"enumerated": lists[name]}) for name in lists)))
    assert model(np.ones(2), kv=np.ones(4)).kv_out.shape == (4,)
    with pytest.raises(PippinError, match=r"\(\(1,\), \(4,\)\), a combination that"):
        model(np.ones(1), np.ones(4))


def test_a_model_that_is_dropped_frees_its_decoded_weights_at_once(tmp_path):
    layer, x = torch.nn.Linear(256, 256).eval(), torch.ones(1, 256)
    pippin.convert(layer, x, path=tmp_path / "model", compress="int8", verify=False)
    model = pippin.load(tmp_path / "model.mlpackage", backend="portable")
    model(x)
    weights = model._engine._store._weights.values()
    decoded = weakref.ref(max((each.tensor() for each in weights), key=lambda each: each.nbytes))
    assert decoded().shape == (256, 256)
    del model
    assert decoded() is None


def test_ios26_takes_int8():
    model = echo(("x", "int8[1]", {"dtype": DType.INT8}), target=Target.IOS26)
    assert from_model(model).predict({"x": [-128]})["x_out"].dtype == np.int8
    with pytest.raises(PippinError, match="128 does not fit in int8"):
        from_model(model).predict({"x": [128]})


@pytest.mark.parametrize(
    ("layout", "mode", "pixel", "first_channel"),
    [("RGB", "RGB", (10, 20, 30), 5), ("BGR", "RGB", (10, 20, 30), 15), ("GRAYSCALE", "L", 40, 20)],
)
def test_images_go_in_and_come_out(layout, mode, pixel, first_channel, tmp_path):
    def brighten(x):
        return mb.mul(x=x, y=4.0, name="bright"), mb.identity(x=x, name="seen")

    color = {"color_layout": coremltools.colorlayout[layout]}
    inputs = [coremltools.ImageType("x", (1, len(mode), 2, 3), scale=0.5, **color)]
    outputs = [coremltools.ImageType(**color), coremltools.TensorType()]
    path = apple_package(tmp_path, brighten, (1, len(mode), 2, 3), inputs=inputs, outputs=outputs)
    results = pippin.load(path).predict({"x": Image.new(mode, (3, 2), pixel)})
    assert results["seen"][0, 0, 0, 0] == first_channel
    assert np.array_equal(results["bright"].convert(mode).getpixel((2, 1)), np.multiply(pixel, 2))
    with pytest.raises(PippinError, match="has shape"):
        pippin.load(path).predict({"x": Image.new(mode, (2, 3))})


@pytest.mark.parametrize("labels", [["cat", "dog"], [7, 2**40]])
def test_a_classifier_gives_its_label_and_odds(labels, tmp_path):
    def classifier(x):
        return mb.softmax(x=x)

    config = coremltools.ClassifierConfig(labels)
    model = pippin.load(apple_package(tmp_path, classifier, (1, 2), classifier_config=config))
    results = model.predict({"x": np.log([[1, 3]])})
    label = results[model.interface.predicted_label]
    assert (label, type(label)) == (labels[1], type(labels[1]))
    odds = results[model.interface.predicted_probabilities]
    assert odds == pytest.approx(dict(zip(labels, [0.25, 0.75], strict=True)), abs=1e-3)


def test_a_pipeline_runs_its_stages_in_turn(tmp_path):
    def first(x):
        return mb.add(x=x, y=np.arange(16, dtype=np.float32), name="y")

    def second(y):
        return mb.mul(x=y, y=np.full(16, 2, np.float32), name="z")

    paths = [apple_package(tmp_path, body, (16,)) for body in (first, second)]
    stages = [coremltools.models.MLModel(str(path), skip_model_load=True) for path in paths]
    coremltools.utils.make_pipeline(*stages).save(str(tmp_path / "both.mlpackage"))
    assert pippin.load(tmp_path / "both.mlpackage")(np.ones(16)).tolist() == list(range(2, 34, 2))


@pytest.fixture
def signed():
    """Like `forward(self, batch, count, flag=True)`, returning its arguments nested anew."""
    model = echo(("mask", "fp32[2]", {}), ("z", "fp32[1, 2]", {}), ("count", "int32[1]", {}))
    mask = Leaf(feature="mask", dtype="bool", rank=1)
    z = Leaf(feature="z", dtype="complex64", rank=1)
    count = Leaf(kind="number", feature="count", dtype="int64", rank=0)
    out = [each.model_copy(update={"feature": f"{each.feature}_out"}) for each in (mask, z, count)]
    pair = Branch(kind="record", keys=["z", "count"], children=out[1:], named_tuple=True)
    signature = Signature(
        parameters=["batch", "count", "flag"],
        arguments={
            "batch": Branch(kind="record", keys=["mask", "z"], children=[mask, z]),
            "count": count,
            "flag": Fixed(value=True),
        },
        result=Branch(kind="record", keys=["mask", "pair"], children=[out[0], pair]),
    )
    Signatures(functions={"main": signature}).store(model)
    return from_model(model)


BATCH = {"mask": torch.tensor([True, False]), "z": torch.tensor([1 + 2j])}


@pytest.mark.parametrize(
    "container",
    [dict, collections.namedtuple("Batch", BATCH), dataclasses.make_dataclass("Batch", BATCH)],
)
def test_a_call_has_the_modules_nesting_and_dtypes(signed, container):
    result = pickle.loads(pickle.dumps(signed(container(**BATCH), count=3)))
    assert result.mask is result["mask"] is result[0]
    z, count = result.pair
    torch.testing.assert_close((result.mask, z), tuple(BATCH.values()))
    assert count == result.pair.count == result.pair["count"] == 3
    assert type(count) is int


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((BATCH,), {}, "count is missing"),
        ((BATCH, 1, False), {}, "converted with True built in"),
        ((BATCH, 1, True, 0), {}, "4 arguments were given"),
        ((BATCH, 1), {"count": 1}, "both by position and by name"),
        ((BATCH, 1), {"flags": 1}, "without argument flags.*Did you mean 'flag'"),
        ((BATCH, 2**40), {}, "does not fit in int32"),
        ((BATCH, [1]), {}, "takes rank 0"),
        ((BATCH | {"mask": [2, 0]}, 1), {}, r"batch\['mask'\] takes bool values, and holds 2"),
        ((3, 1), {}, "batch is a int"),
    ],
)
def test_a_wrong_call_is_explained(signed, args, kwargs, message):
    with pytest.raises(PippinError, match=message):
        signed(*args, **kwargs)


class Counted(Constant):
    reads = 0

    def array(self):
        self.reads += 1
        return np.ones(self.shape, self.dtype.numpy)


@pytest.mark.parametrize(("keep_bytes", "reads"), [(1 << 20, 1), (0, 3)])
def test_a_lazy_weight_is_read_when_used_and_kept_if_there_is_room(keep_bytes, reads):
    sketch, weight = Sketch(), Counted(DType.FP16, (256, 256))
    package = sketch.returning(sketch.linear("fp16[1, 256]", x="fp16[1, 256]", weight=weight))
    package.functions["other"] = replace(sketch.function)
    model = from_model(package, keep_bytes=keep_bytes)
    assert weight.reads == 0
    for each in (model, model, model.entry("other")):
        assert each(np.ones((1, 256))).unique() == 256
    assert weight.reads == reads


def test_intermediates_and_the_first_overflow():
    sketch = Sketch()
    squared = sketch.square("fp16[1]", x=sketch.abs("fp16[1]", x=sketch.input("fp16[1]", "x")))
    model = from_model(sketch.returning(sketch.tanh("fp16[1]", x=squared)))
    assert model.intermediates({"x": [-3]}, names=["square1"]) == {"square1": 9}
    assert list(model.intermediates({"x": [-3]})) == ["abs0", "square1", "tanh2"]
    assert model.first_non_finite({"x": [3]}) is None
    assert "square 'square1' is the first" in str(model.first_non_finite({"x": [300]}))
    with pytest.raises(PippinError, match="Did you mean 'square1'"):
        model.intermediates({"x": [3]}, names=["square"])
    with pytest.raises(ZeroDivisionError):
        model.run({"x": [3]}, observer=lambda *_: 1 / 0)


def test_a_long_function_keeps_few_names():
    sketch = Sketch()
    x = sketch.input("fp16[2]")
    for _ in range(300):
        x = sketch.add(
            "fp16[2]", x=x, y=sketch.relu("fp16[2]", x=sketch.mul("fp16[2]", x=x, y=0.0))
        )
    model = from_model(sketch.returning(x))
    assert model(torch.tensor([1.0, 2.0])).tolist() == [1, 2]
    assert model._engine.graph("main").code.__code__.co_nlocals < 10
