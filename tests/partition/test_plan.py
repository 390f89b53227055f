"""A plan is data from a package that may be damaged, or somebody else's."""

import copy
import json
import re

import pytest
import torch

import pippin
from pippin.package.metadata import KEY
from pippin.package.reader import read
from pippin.runtime import from_model
from pippin.runtime.pure_ops import pure_op
from tests.support.compare import assert_same, rand
from tests.support.refusing import Layers, spectrum, warp

MODEL = Layers(
    lambda m, x: m.fc[1](warp(spectrum(m.fc[0](x)) + m.shift, 0.5)),
    (16, 16),
    (4, 8),
    shift=torch.ones(4),
)
OPS = {"pippin_tests.warp": warp}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "model.mlpackage"
    pippin.convert(MODEL, rand(3, 16), path=path, fallback=True)
    return path


def run_edited(path, edit):
    package = copy.copy(read(path))
    sections = json.loads(package.user_metadata[KEY])
    edit(sections["plan"]["routes"]["main"])
    package.user_metadata = {KEY: json.dumps(sections)}
    return from_model(package, ops=OPS)(rand(3, 16))


def test_no_allowed_op_writes_or_takes_a_path_or_an_object():
    registered = (name.split("::") for name in torch._C._dispatch_get_all_op_names())
    names = (name + ".default" * ("." not in name) for _, name in registered)
    allowed = [op for name in names if (op := pure_op(f"aten.{name}"))]
    assert len(allowed) > 1000
    for op in allowed:
        assert not re.search(
            r"!|Storage|Stream|Any|__torch__|str\S* \w*(file|path)", str(op._schema)
        )


def call(route):
    return route["steps"][1]["calls"][0]


def test_a_custom_op_is_supplied_by_the_caller(path):
    x = rand(3, 16)
    with pytest.raises(pippin.PippinError, match=r"ops=\{'pippin_tests.warp'"):
        pippin.load(path)(x)
    own = {"pippin_tests.warp": lambda x, amount: (x + amount * x.flip(-1).sin()).numpy()}
    assert_same(pippin.load(path, ops=own)(x), MODEL(x), 1e-2)
    assert pippin.verify(path, MODEL, (x,), ops=own).matches
    with pytest.raises(pippin.PippinError, match=r"gave float32 \[4\], and the plan has"):
        pippin.load(path, ops={"pippin_tests.warp": lambda x, amount: x[0]})(x)


def test_a_segment_can_be_run_alone(path):
    outputs = pippin.load(path, function="main_segment1").predict({"x": rand(3, 16)})
    assert [value.shape for value in outputs.values()] == [(3, 4, 4)]


@pytest.mark.parametrize(
    "name",
    [
        *("from_file.default", "_print.default", "save.default", "warn.default", "add_.Tensor"),
        *(
            "__iand__.Tensor",
            "add.out",
            "add.t",
            "empty.memory_format",
            "_unsafe_index.Tensor",
            "set.source_Storage",
        ),
        *(
            "max_pool2d_with_indices_backward.default",
            "__class__.__init__",
            "add.__call__",
            "nope.x",
        ),
    ],
)
def test_only_pure_tensor_ops_are_allowed(name):
    assert pure_op(f"aten.{name}") is None


@pytest.mark.parametrize(
    "name",
    [
        "linalg_eigh.default",
        "linalg_qr.default",
        "to.dtype",
        "einsum.default",
        "equal.default",
        "_unique2.default",
        "arange.start_step",
        "poisson.default",
        "__lshift__.Scalar",
        "__and__.Tensor",
    ],
)
def test_ordinary_ops_are_allowed(name):
    assert str(pure_op(f"aten.{name}")) == f"aten.{name}"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda r: call(r).update(op="aten._print.default"), "not one of PyTorch's pure"),
        (lambda r: call(r).update(op="builtins.print"), "leaves builtins.print to its caller"),
        (lambda r: call(r).update(op="operator.mul", args=["a", 9]), "takes only numbers"),
        (lambda r: call(r).update(op="operator.pow", args=[9, 9**9]), "failed on the CPU"),
        (lambda r: call(r).update(args=[{"kind": "torch", "name": "load"}]), "not a dtype"),
        (lambda r: call(r).update(args=[]), "failed on the CPU"),
        (lambda r: call(r).update(args=[{"kind": "code"}]), "damaged"),
        (lambda r: r["steps"].reverse(), "used before it is made"),
        (lambda r: r["steps"][0].update(function="main"), "which is no function"),
        (lambda r: r["steps"][0].update(inputs=[]), "other features"),
        (lambda r: r["values"].pop("x"), "has no type"),
        (lambda r: r["values"]["x"].update(dtype="nn"), "no dtype"),
        (lambda r: r["values"]["x"].update(dtype="complex64"), "damaged"),
        (lambda r: r["results"].clear(), "results are not the outputs"),
        (lambda r: r["constants"].update(shift="absent"), "has no data"),
        (lambda r: r["values"]["shift"].update(shape=[1 << 40]), "is not float32"),
    ],
)
def test_a_bad_plan_gets_a_clear_error(path, edit, message):
    with pytest.raises(pippin.PippinError, match=message):
        run_edited(path, edit)


def test_a_call_that_asks_for_too_much_memory_is_refused_before_it_runs(path):
    def edit(route):
        call(route).update(op="aten.ones.default", args=[[1 << 20, 1 << 20]], kwargs={})

    with pytest.raises(pippin.PippinError, match="past the limit"):
        run_edited(path, edit)
