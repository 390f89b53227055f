from dataclasses import replace

import numpy as np
import pytest

from pippin import PippinError
from pippin.package.constant import ArrayConstant
from pippin.package.interface import Feature, Interface
from pippin.package.program import Block, Function, Model
from pippin.package.reader import read, read_spec
from pippin.package.text import program_text
from pippin.package.types import DType, Target
from tests.package import models
from tests.package.models import body, function, holding, op, variable, written
from tests.support.apple import read_back


def const_names(package):
    return [op.outputs[0].name for op in body(read_spec(package)).operations if op.type == "const"]


def test_all_of_a_model_comes_back(tmp_path):
    model = models.varied()
    package = written(model, tmp_path)
    assert set(read_back(package).functions) == {"step", "batch"}
    found = read(package)
    assert (
        replace(found, functions={}).__getstate__() == replace(model, functions={}).__getstate__()
    )
    assert list(found.functions) == ["step", "batch"]
    for name, each in model.functions.items():
        assert found.functions[name].interface == each.interface
    assert "write_state(data=total, input=cache)" in program_text(found)


def test_const_names_are_legal_and_unique(tmp_path):
    wanted = ["a.b", "a_b", "x", "y0", "0", "state", "é", ""]
    constants = [ArrayConstant(np.float32(i), name=name) for i, name in enumerate(wanted)]
    assert const_names(written(holding(*constants), tmp_path)) == [
        *("a_b", "a_b_1", "x_1", "y0_1", "var_0", "state_", "_", "x_2")
    ]


def test_small_constants_share_a_const_op_only_if_they_are_the_same(tmp_path):
    zeros = [np.float32(0), np.float32(0), np.float32(-0.0), np.int32(0), np.float32([0])]
    assert len(const_names(written(holding(*map(ArrayConstant, zeros)), tmp_path))) == 4


def test_functions_share_weights(tmp_path):
    weight = ArrayConstant(np.ones((4, 8), np.float32))
    functions = {f"rows{rows}": models.linear_function(weight, rows) for rows in (1, 2)}
    package = written(Model(Target.IOS18, functions, "rows2"), tmp_path)
    read_back(package)
    assert (package / models.WEIGHTS).stat().st_size == 64 + 64 + weight.nbytes
    assert len(read(package).constants()) == 1


def test_a_branch_never_uses_the_const_ops_of_its_sibling(tmp_path):
    steps = body(read_spec(written(models.varied(), tmp_path)), "step").operations
    assert [[op.type for op in block.operations] for block in steps[-1].blocks] == [
        ["const", "mul"],
        ["const", "mul"],
    ]


def test_constants_as_outputs_take_the_described_names(tmp_path):
    ones = ArrayConstant(np.ones(12, np.float32), name="some.buffer")
    x, y = variable("x", (12,)), variable("y", (12,))
    main = function([x], [op("add", y, x=x, y=ones)], [ones, y, ones])
    main.interface.outputs = [Feature(name, DType.FP32, (12,)) for name in ("a", "y", "b")]
    package = written(Model(Target.IOS18, {"main": main}), tmp_path)
    assert [each.name for each in read_back(package).functions["main"].outputs] == ["a", "y", "b"]
    assert [each.name for each in read(package).functions["main"].block.outputs] == ["a", "y", "b"]


@pytest.mark.parametrize(
    "feature",
    [
        Feature("x", DType.FP16, (1, 2), enumerated=((1, 2), (1, 4), (1, 2))),
        Feature("x", DType.INT32, (2,), optional=True, default=7, description="a count"),
        Feature("x", DType.FP32, (2,), optional=True, default=0.0),
        Feature("x", DType.INT8, (2,), ranges=((1, -1),)),
        Feature("x", DType.FP16, (1, 1, 3, 5), kind="image", color="GRAYSCALE_FLOAT16"),
    ],
)
def test_features_come_back_as_given(feature, tmp_path):
    model = holding()
    model.functions["main"].interface.inputs = [feature]
    assert read(written(model, tmp_path)).functions["main"].interface.inputs == [feature]


def test_pipeline(tmp_path):
    stages = [replace(models.linear(fill), attachments={}) for fill in (1, 2)]
    interface = Interface(outputs=[Feature("y", DType.FP32, (1, 4))])
    main = Function("CoreML8", [], Block([], []), interface)
    package = written(Model(Target.IOS18, {"main": main}, stages=stages), tmp_path)
    assert len(read_back(package)) == 2
    found = read(package)
    assert found.functions["main"].interface == interface
    assert [constant.array().max() for constant in found.constants()] == [1, 2]


def test_an_existing_package_is_not_written_over(tmp_path):
    written(models.linear(1), tmp_path)
    with pytest.raises(PippinError, match="already exists"):
        written(models.linear(2), tmp_path)


@pytest.mark.parametrize("name", ["../../../escaped", "a/../../../../escaped"])
def test_an_attachment_stays_inside(name, tmp_path):
    with pytest.raises(PippinError, match="leads out"):
        written(replace(models.linear(), attachments={name: b""}), tmp_path)
    assert not list(tmp_path.iterdir())
