"""What `check` reports, in Python and as a command."""

from dataclasses import replace
from pathlib import Path

import pytest

import pippin
from pippin.checker import check_model, check_report, neural_engine
from pippin.checker.arithmetic import arithmetic
from pippin.checker.page import page
from pippin.package import layout, origins
from pippin.package.metadata import Loading
from pippin.package.program import Origin
from pippin.package.reader import read
from pippin.package.weights import MappedConstant
from pippin.package.writer import write
from tests.support.sketch import Sketch, zeros

ROW, HEADS = "fp16[1,8]", "fp16[1,2,4,8]"


def chain(*op_types):
    s = Sketch()
    x = s.input(ROW)
    for op_type in op_types:
        x = getattr(s, op_type)(ROW, x=x)
    return s.returning(x)


def saved(model, path):
    write(model, path)
    return path


def test_a_finding_names_the_op_its_source_the_symptom_and_the_fix(tmp_path):
    model = chain("relu", "softplus", "softplus")
    for line, op in enumerate(model.functions["main"].block.operations, start=40):
        op.origin = Origin("decoder.act", f"model.py:{line}")
    origins.attach(model)

    (finding,) = pippin.check(saved(model, tmp_path))
    assert (finding.rule, finding.level, finding.count) == ("W-SOFTPLUS", "error", 2)
    assert (finding.op, finding.source, finding.module) == (
        "softplus",
        "model.py:41",
        "decoder.act",
    )
    for piece in ("softplus", "model.py:41", finding.symptom, finding.fix):
        assert piece in finding.message


def test_repeats_fold_into_one_finding_for_each_cause():
    s = Sketch()
    names = ["a.0", "a.1", "b-2", "tensor"]
    findings = check_model(s.returning(*(s.relu(ROW, x=s.input(ROW, name)) for name in names)))
    assert [(each.rule, each.count) for each in findings] == [("H-NAME", 3), ("H-NAME", 1)]


def test_state_writes_keep_their_origins(tmp_path):
    s = Sketch()
    for _ in range(2):
        s.write_state(input=s.state(ROW), data=ROW)
    model = s.returning(s.relu(ROW, x=ROW))
    ops = s.function.block.operations
    ops[0].origin, ops[1].origin = Origin("keys", "a.py:1"), Origin("values", "a.py:2")
    origins.attach(model)

    copy = read(saved(model, tmp_path))
    origins.restore(copy)
    assert [op.origin for op in copy.functions["main"].block.walk()] == [op.origin for op in ops]


def test_damaged_origins_are_refused(tmp_path):
    model = replace(chain("relu"), attachments={origins.ATTACHMENT: b"[1"})
    with pytest.raises(pippin.PippinError, match="damaged"):
        pippin.check(saved(model, tmp_path))


def test_units_default_to_those_that_the_package_recommends():
    model = chain("softplus")
    assert check_model(model)
    Loading(compute_units="cpu_and_gpu").store(model)
    assert not check_model(model)
    assert check_model(model, "all")
    with pytest.raises(pippin.PippinError, match="cpu_and_ne"):
        check_model(model, "ane")


def test_fused_attention_is_no_error_by_default():
    s = Sketch()
    mask = s.input("fp16[?,4]", ranges=((1, 4), (4, 4)))
    wide = s.relu("fp16[1,4,512]", x="fp16[1,4,512]")
    result = s.scaled_dot_product_attention(
        "fp16[1,4,512]", query=wide, key=wide, value=wide, attn_mask=mask
    )
    found = {finding.rule: finding.level for finding in check_model(s.returning(result))}
    assert found["H-SDPA-CPU"] == found["H-SDPA-DYNMASK"] == "warning"
    assert "error" not in found.values()


def test_parts_and_stages_are_checked_one_by_one(tmp_path):
    for number, op_type in enumerate(["relu", "softplus"], start=1):
        write(chain(op_type), layout.part_path(tmp_path, number))
    report = check_report(tmp_path)
    assert [finding.part for finding in report.findings] == ["part2.mlpackage"]
    assert [each.part for each in report.neural_engine] == ["part1.mlpackage", "part2.mlpackage"]

    pipeline = replace(chain(), stages=[chain("relu"), chain("softplus")])
    assert [finding.part for finding in check_model(pipeline)] == ["stage 2"]


def test_weights_are_not_read(tmp_path, monkeypatch):
    s = Sketch()
    model = s.returning(s.softmax(ROW, x=s.add(ROW, x=ROW, y=zeros("fp16[8,8]"))))
    path = saved(model, tmp_path)
    monkeypatch.setattr(MappedConstant, "array", lambda _: pytest.fail("a weight was read"))
    assert pippin.check(path) == []


@pytest.mark.parametrize(
    ("op_type", "result", "operands", "expected"),
    [
        ("linear", "fp16[3,5]", {"x": "fp16[3,7]", "weight": "fp16[5,7]"}, 2 * 3 * 5 * 7),
        ("linear", "fp16[?,5]", {"x": "fp16[?,7]", "weight": "fp16[5,7]"}, 2 * 5 * 7),
        ("matmul", "fp16[3,5]", {"x": "fp16[7,3]", "y": "fp16[7,5]", "transpose_x": True}, 210),
        ("conv", "fp16[1,4,6]", {"x": "fp16[1,2,8]", "weight": "fp16[4,2,3]"}, 2 * 24 * 6),
        (
            "scaled_dot_product_attention",
            HEADS,
            dict.fromkeys(["query", "key", "value"], HEADS),
            1024,
        ),
        ("reduce_sum", "fp16[1]", {"x": ROW}, 8),
        ("transpose", "fp16[8,1]", {"x": ROW, "perm": [1, 0]}, 0),
    ],
)
def test_arithmetic(op_type, result, operands, expected):
    s = Sketch()
    getattr(s, op_type)(result, **operands)
    assert arithmetic(s.function.block.operations[0]) == expected


def test_neural_engine_shares_and_exits():
    s = Sketch()
    x = s.relu(ROW, x=s.gather(ROW, x=zeros("fp16[4,8]"), indices="int32[1]"))
    x = s.tanh("fp32[1,8]", x=s.cast("fp32[1,8]", x=x, dtype="fp32"))
    x = s.sigmoid(ROW, x=s.relu(ROW, x=s.cast(ROW, x=x, dtype="fp16")))

    (share,) = neural_engine(s.returning(x))
    assert (share.eligible_ops, share.ops, share.arithmetic_share) == (3, 7, 0.75)
    assert [(each.op, each.count, each.rule, each.splits) for each in share.exits] == [
        ("tanh", 1, "N-FP16", True),
        ("cast", 2, "N-FP16", True),
        ("gather", 1, "N-OPS", False),
    ]


def test_command(cli, tmp_path):
    clean, doubtful, faulty = (
        saved(chain(op_type), tmp_path / op_type) for op_type in ("relu", "inverse", "softplus")
    )
    outcome = cli("check", clean)
    assert outcome.status == 0
    assert "No known fault" in outcome.out
    assert "100.0% of the arithmetic" in outcome.out

    assert cli("check", doubtful).status == 0
    assert cli("check", doubtful, "--strict").status == 1

    outcome = cli("check", faulty, "--json")
    assert outcome.status == 1
    assert outcome.json["findings"][0]["rule"] == "W-SOFTPLUS"
    assert outcome.json["neural_engine"][0]["arithmetic_share"] == 1
    assert cli("check", faulty, "--compute-units", "cpu_and_gpu").status == 0

    assert cli("check", faulty, "--compute-units", "gpu").status == 2
    assert cli("check", tmp_path / "absent").status == 2


def test_the_rules_page_is_current():
    stored = (Path(__file__).parents[2] / "docs" / "rules.md").read_text("utf-8")
    assert stored == page(), "run `python -m pippin.checker.page > docs/rules.md`"
