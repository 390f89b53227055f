"""What a device would get wrong or refuse, the portable runtime refuses, naming the op."""

import numpy as np
import pytest
import torch

import pippin
from pippin import PippinError
from pippin.package.types import Target
from pippin.runtime import from_model
from tests.runtime.programs import apple_package, mb, run_op
from tests.support.sketch import Sketch

BIG = np.array([2**31 - 1, 2**31 - 1], np.int32)
FOUR = np.arange(4, dtype=np.float32)
IMAGE = np.ones((1, 1, 2, 2), np.float32)


def test_each_fp16_result_is_rounded():
    sketch = Sketch()
    total = sketch.add("fp16[1]", x="fp16[1]", y=1.0)
    model = from_model(sketch.returning(sketch.sub("fp16[1]", x=total, y=2048.0)))
    assert model([2048.0]).item() == 0
    assert run_op("square", "fp16[1]", x=[300.0]).isinf()


def test_rounding_can_be_turned_off():
    sketch = Sketch()
    state, x = sketch.state("fp16[1]"), sketch.cast("fp16[1]", x="fp32[1]", dtype="fp16")
    sketch.write_state(input=state, data=sketch.pow("fp16[1]", x=x, y=2.0))
    result = sketch.sqrt("fp16[1]", x=sketch.read_state("fp16[1]", input=state))
    package = sketch.returning(sketch.concat("fp16[2]", values=(result, [1.0]), axis=0))
    assert from_model(package)([2049.0]).tolist() == [np.inf, 1]
    assert from_model(package, round_fp16=False)([2049.0]).tolist() == [2049, 1]


def test_a_callers_autocast_changes_nothing():
    x = torch.full((1, 8, 8), 1.001)
    with torch.autocast("cpu"):
        got = run_op("matmul", "fp32[1, 8, 8]", x=x, y=x)
    torch.testing.assert_close(got, x @ x)


@pytest.mark.parametrize(
    ("op", "result", "parameters"),
    [
        ("add", "int32[2]", {"x": BIG, "y": 1}),
        ("sub", "int32[2]", {"x": -BIG, "y": 2}),
        ("mul", "int32[2]", {"x": BIG, "y": BIG}),
        ("square", "int32[2]", {"x": BIG}),
        ("abs", "int32[2]", {"x": -BIG - 1}),
        ("pow", "int32[]", {"x": 2, "y": 64}),
        ("reduce_sum", "int32[]", {"x": BIG}),
        ("reduce_prod", "int32[]", {"x": [2**16] * 4}),
        ("cumsum", "int32[2]", {"x": BIG}),
        ("matmul", "int32[1, 1]", {"x": BIG[None], "y": BIG[:, None]}),
        ("cast", "int32[1]", {"x": np.float32([3e9]), "dtype": "int32"}),
        ("cast", "int32[99]", {"x": np.full(99, np.nan, np.float32), "dtype": "int32"}),
        ("cast", "uint16[1]", {"x": [65536], "dtype": "uint16"}),
        ("cast", "uint8[1]", {"x": [-1], "dtype": "uint8"}),
    ],
)
def test_integers_never_wrap(op, result, parameters):
    with pytest.raises(PippinError, match=f"Op {op} '{op}0'.* does not fit in"):
        run_op(op, result, **parameters)


@pytest.mark.parametrize(
    ("op", "result", "parameters", "reason"),
    [
        ("gather", "fp32[1]", {"x": FOUR, "indices": [4]}, "index 4 is out of range"),
        ("gather", "fp32[1]", {"x": FOUR, "indices": [-1]}, "index -1 is out of range"),
        ("gather", "fp32[1]", {"x": FOUR, "indices": [0], "validate_indices": None}, "missing"),
        ("gather_nd", "fp32[1]", {"x": FOUR.reshape(2, 2), "indices": [[0, 2]]}, "index 2"),
        ("scatter", "fp32[4]", {"data": FOUR, "indices": [9], "updates": FOUR[:1]}, "index 9"),
        ("slice_by_size", "fp32[?]", {"x": FOUR, "begin": [3], "size": [2]}, "exceeds"),
        (
            "slice_update",
            "fp32[4]",
            {"x": FOUR, "update": FOUR, "begin": [2], "end": [6]},
            "update",
        ),
        ("conv", "fp32[1, 1, 1, 1]", {"x": IMAGE, "weight": IMAGE, "pad": None}, "missing"),
        ("pad", "fp32[?]", {"x": FOUR, "pad": [4, 0], "mode": "reflect"}, "cannot reflect"),
        ("add", "fp32[4]", {"x": FOUR, "y": 1}, "mix fp32 and int32"),
        ("floor_div", "int32[]", {"x": 1, "y": 0}, "ZeroDivision"),
        ("relu", "fp32[5]", {"x": FOUR}, r"shape \(4,\), but is declared as fp32\[5\]"),
        ("relu", "fp32[4]", {"x": FOUR, "slope": 1}, "no parameter 'slope'"),
        ("gelu", "fp32[4]", {"x": FOUR, "mode": "FAST"}, "must be one of"),
        ("teleport", "fp32[4]", {"x": FOUR}, "no such op"),
        ("fill", "fp32[?, ?]", {"shape": [2**20, 2**20]}, "past the limit"),
        ("tile", "fp32[?]", {"x": FOUR, "reps": [2**30]}, "past the limit"),
        ("range_1d", "fp32[?]", {"start": 0.0, "end": 1e12, "step": 1.0}, "past the limit"),
        ("relu", "fp32[65536, 65536]", {"x": FOUR}, "past the limit"),
    ],
)
def test_a_broken_rule_names_its_op(op, result, parameters, reason):
    with pytest.raises(PippinError, match=f"Op {op} '{op}0' cannot run: .*{reason}"):
        run_op(op, result, **parameters)


def test_a_broadcast_cannot_pass_the_limit():
    column = np.zeros((2**17, 1), np.float32)
    for op in ("add", "less", "matmul"):
        with pytest.raises(PippinError, match="past the limit"):
            run_op(op, "fp32[?, ?]", x=column, y=column.T)


def test_an_op_needs_its_opset():
    with pytest.raises(PippinError, match="needs ios16, and the function is for ios15"):
        run_op("fill_like", "fp32[4]", Target.IOS15, ref_tensor=FOUR)


def test_an_endless_loop_is_stopped(tmp_path):
    def endless(x):
        def going(value):
            return mb.greater(x=mb.reduce_sum(x=value), y=0.0)

        return mb.while_loop(_cond=going, _body=lambda value: mb.abs(x=value), loop_vars=(x,))

    model = pippin.load(apple_package(tmp_path, endless, (1,)), backend="portable")
    with pytest.raises(PippinError, match=r"Op while_loop .* limit of 100,000 trips"):
        model([1.0])


def test_names_never_reach_the_generated_source():
    name = "x); raise SystemExit(#\n"
    sketch = Sketch()
    result = sketch.gelu("fp16[1]", x=sketch.input("fp16[1]", name), mode="EXACT")
    result.name = name * 2
    model = from_model(sketch.returning(result))
    assert model.predict({name: [0.0]})[name * 2] == 0
    source = model._engine.graph("main").source
    assert "SystemExit" not in source
    assert "EXACT" not in source
