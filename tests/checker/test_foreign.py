"""Packages that coremltools wrote: ours to order, and other people's."""

import numpy as np
import pytest

from pippin.apple import coremltools as ct
from pippin.apple import mil
from pippin.checker import check, check_report
from tests.support.conformance import conformance_cases
from tests.support.shared import shared

mb, types = mil.Builder, mil.types
HEADS, CONTEXT, WIDTH = 2, 64, 32

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def save(tmp_path):
    def convert(body, specs, inputs=None):
        program = mb.program(input_specs=specs, opset_version=ct.target.iOS18)(body)
        package = ct.convert(
            program, inputs=inputs, minimum_deployment_target=ct.target.iOS18, skip_model_load=True
        )
        package.save(str(tmp_path / "model.mlpackage"))
        return tmp_path / "model.mlpackage"

    return convert


def fp16(*shape):
    return mb.TensorSpec(shape, types.fp16)


def state(*shape):
    return mb.StateTensorSpec(shape, types.fp16)


def found(path, units=None, level="error"):
    return {finding.rule for finding in check(path, units) if finding.level == level}


def test_gpu_recipe_is_refused_only_for_the_neural_engine(save):
    def attend(x, mask, keys, values):
        sizes = mb.shape(x=mask)
        length, end = (mb.gather(x=sizes, indices=[axis]) for axis in (2, 3))
        begin = mb.concat(values=[[0, 0, 0], mb.sub(x=end, y=length), [0]], axis=0)
        stop = mb.concat(values=[[1, 1, HEADS], end, [WIDTH]], axis=0)
        layer = {"end": stop, "squeeze_mask": [True, False, False, False, False]}
        past = []
        for cache in (keys, values):
            new = mb.slice_update(x=mb.read_state(input=cache), update=x, begin=begin, **layer)
            stored = mb.coreml_update_state(state=cache, value=new)
            past.append(mb.slice_by_index(x=stored, begin=[0] * 5, **layer))
        return mb.scaled_dot_product_attention(query=x, key=past[0], value=past[1], attn_mask=mask)

    q, e = ct.RangeDim(1, CONTEXT), ct.RangeDim(1, CONTEXT)
    caches = [state(1, 1, HEADS, CONTEXT, WIDTH) for _ in range(2)]
    path = save(
        attend,
        [fp16(1, HEADS, q.symbol, WIDTH), fp16(1, 1, q.symbol, e.symbol), *caches],
        [ct.TensorType("x", (1, HEADS, q, WIDTH)), ct.TensorType("mask", (1, 1, q, e))],
    )
    assert found(path, "cpu_and_gpu") == set()
    assert found(path) == {"H-STATE-ANE-FLEX"}
    assert "-14" in check(path)[0].message
    assert "H-STATE-ANE-FLEX" in found(path, "cpu_and_ne")


@pytest.mark.parametrize("width", [256, 270])
def test_neural_engine_recipe_and_its_state_width(save, width):
    def attend(x, mask, position, cache):
        new = mb.slice_update(
            x=mb.read_state(input=cache),
            update=x,
            begin=mb.concat(values=[[0, 0], position, [0]], axis=0),
            end=mb.concat(values=[[1, 0], mb.add(x=position, y=8), [0]], axis=0),
            end_mask=[False, True, False, True],
        )
        stored = mb.coreml_update_state(state=cache, value=new)
        past = mb.slice_by_index(x=stored, begin=[0] * 4, end=[1, HEADS, CONTEXT, width])
        scores = mb.add(x=mb.matmul(x=x, y=past, transpose_y=True), y=mask)
        return mb.matmul(x=mb.softmax(x=scores), y=past)

    inputs = [fp16(1, HEADS, 8, width), fp16(1, 1, 8, CONTEXT), mb.TensorSpec((1,), types.int32)]
    report = check_report(save(attend, [*inputs, state(2, HEADS, CONTEXT, width)]), "cpu_and_ne")
    assert [each.rule for each in report.findings] == ["H-STATE-ANE-32"] * (width == 270)
    assert report.neural_engine[0].arithmetic_share > 0.99


@pytest.mark.parametrize(
    ("queries", "keys", "expected"),
    [
        ([16, 16, 32, 32], [256, 512, 256, 512], {"H-ENUM-PAIR"}),
        ([8, 16, 16, 32, 32], [128, 256, 512, 256, 512], set()),
    ],
)
def test_enumerated_rows_that_collapse_to_their_diagonal(save, queries, keys, expected):
    shapes = [ct.EnumeratedShapes([(size, 4) for size in sizes]) for sizes in (queries, keys)]
    path = save(
        lambda q, k: mb.matmul(x=q, y=k, transpose_y=True),
        [fp16(*each.symbolic_shape) for each in shapes],
        [ct.TensorType(name, each, np.float16) for name, each in zip("qk", shapes, strict=True)],
    )
    assert found(path) == expected


def test_published_packages_have_no_error():
    paths = [*shared("packages").glob("*/*.mlpackage"), *shared("packages").glob("*/*.mlmodel")]
    assert paths
    assert {path.name: errors for path in paths if (errors := found(path))} == {}


def test_apples_op_tests_trip_only_the_rules_about_their_op(tmp_path):
    errors = {
        (rule, case.op)
        for case in conformance_cases()
        for rule in found(case.materialise(tmp_path))
    }
    assert errors == {
        ("H-CEXPR-1D", "constexpr_lut_to_dense"),
        ("H-CEXPR-1D", "constexpr_sparse_to_dense"),
        ("H-CEXPR-OUT", "constexpr_lut_to_dense"),
        ("W-EPS-NORM", "instance_norm"),
        ("W-RESHAPE0", "reshape"),
        ("W-SOFTPLUS", "softplus"),
    }
