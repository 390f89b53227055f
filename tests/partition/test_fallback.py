import copy
import logging

import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.package.plan import Gap, Plan
from pippin.package.reader import read
from tests.support.apple import read_back
from tests.support.compare import TOLERANCES, Fn, assert_same, rand
from tests.support.refusing import Layers, refusing, spectrum, warp

BATCH = {"x": {0: Dim("batch", min=1, max=8)}}
OPS = {"pippin_tests.warp": warp}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


@pytest.fixture
def converts(path):
    """Compares each call with eager PyTorch, and gives the steps: C for Core ML, g for a gap."""

    def check(model, *calls, precision="float32", **options):
        reference = copy.deepcopy(model)
        calls = [call if isinstance(call, tuple) else (call,) for call in calls]
        pippin.convert(model, calls[0], path=path, fallback=True, precision=precision, **options)
        loaded = pippin.load(path, ops=OPS)
        for call in calls:
            assert_same(loaded(*call), reference(*call), max(TOLERANCES[precision], 2e-3))
        return "".join("g" if isinstance(step, Gap) else "C" for step in route(path).steps)

    return check


def route(path):
    return next(iter(Plan.read(read(path)).routes.values()))


def cpu_ops(path):
    return [call.op.split(".")[1] for call in route(path).calls()]


def one(m, x):
    return m.fc[1](spectrum(m.fc[0](x)))


def several(m, x):
    return m.fc[1](warp(m.fc[2](spectrum(m.fc[0](x))), 0.5))


def adjacent(m, x):
    return m.fc[1](warp(spectrum(m.fc[0](x)), 0.5))


def parallel(m, x):
    hidden = m.fc[0](x)
    return m.fc[1](spectrum(hidden) + spectrum(hidden.tanh())) + hidden[:, :8]


def first(m, x):
    return m.fc[0](warp(x, 2.0))


def last(m, x):
    return spectrum(m.fc[0](x))


def layers(body):
    return Layers(body, (16, 16), (4, 8), (4, 4))


SHAPES = {one: "CgC", several: "CgCgC", adjacent: "CgC", parallel: "CgC", first: "gC", last: "Cg"}


@pytest.mark.parametrize("body", SHAPES)
def test_refused_calls_run_between_the_fewest_segments(converts, path, body):
    assert converts(layers(body), rand(3, 16), rand(3, 16), precision="auto") == SHAPES[body]
    assert set(cpu_ops(path)) <= {"linalg_svdvals", "warp"}


@pytest.mark.parametrize("body", [several, parallel])
def test_flexible_batch(converts, path, body):
    calls = [rand(batch, 16) for batch in (3, 1, 8)]
    assert converts(layers(body), *calls, dynamic_shapes=BATCH) == SHAPES[body]
    read_back(path)
    with pytest.raises(pippin.PippinError, match=r"1\.\.8"):
        pippin.load(path, ops=OPS)(rand(9, 16))


def test_listed_sizes_give_fixed_functions(converts, path):
    converts(layers(one), rand(2, 16), rand(4, 16), dynamic_shapes=BATCH, sizes={"batch": [2, 4]})
    assert len(read(path).functions) == 4
    assert "H-MF-RANGE" not in {finding.rule for finding in pippin.check(path)}


def test_a_model_that_converts_whole_has_no_plan(path):
    report = pippin.convert(nn.Linear(4, 4).eval(), rand(1, 4), path=path, fallback=True)
    assert report.split is None
    assert Plan.read(read(path)) is None


def test_a_model_with_nothing_for_core_ml(converts):
    assert converts(Fn(lambda x: torch.linalg.svdvals(x)).eval(), rand(3, 3)) == "g"


def test_a_tiny_segment_joins_the_gap(converts, path):
    model = layers(lambda m, x: m.fc[1](warp(spectrum(m.fc[0](x)).sqrt(), 0.5)))
    assert converts(model, rand(3, 16)) == "CgC"
    assert cpu_ops(path) == ["linalg_svdvals", "sqrt", "warp"]


def test_work_waits_for_the_segment_that_needs_it(converts, path):
    model = layers(lambda m, x: one(m, x)[..., None] * x[:, :1, None].expand(3, 8, 64).exp())
    converts(model, rand(3, 16))
    crossing = [route(path).values[name].shape for name in route(path).steps[0].outputs]
    assert [3, 8, 64] not in crossing


def test_state_stays_in_one_segment(converts, path):
    def body(m, x):
        early = m.fc[2](m.total)
        m.total.add_(spectrum(m.fc[0](x)))
        return m.fc[1](m.total + early)

    model = Layers(body, (16, 16), (4, 8), (4, 4), total=torch.zeros(2, 4))
    assert converts(model, *(rand(2, 16) for _ in range(3))) == "CgC"
    assert [len(each.interface.states) for each in read(path).functions.values()] == [0, 2]


def test_the_plan_keeps_a_state_that_passes_through_a_gap(converts, path):
    def body(m, x):
        m.hidden.copy_(m.fc[1](spectrum(m.fc[0](x + m.hidden))))
        return m.hidden * 2

    model = Layers(body, (16, 16), (4, 16), hidden=rand(2, 16))
    assert converts(model, *(rand(2, 16) for _ in range(3))) == "CgC"
    loaded, x = pippin.load(path), rand(2, 16)
    fresh = loaded(x)
    assert_same(torch.tensor(loaded.state.read_state("hidden")) * 2, fresh, 1e-6)
    loaded.reset_state()
    assert torch.equal(loaded(x), fresh)


def test_entry_points_share_a_state(path):
    class Meter(Layers):
        def record(self, x):
            self.total.add_(spectrum(self.fc[0](x)))

        def report(self, x):
            return self.fc[1](self.total) + x

    model, x = Meter(None, (16, 16), (4, 16), total=torch.ones(2, 4)), rand(2, 16)
    entries = {name: pippin.Entry(getattr(model, name), (x,)) for name in ("record", "report")}
    pippin.convert(entries, path=path, fallback=True)
    loaded = pippin.load(path)
    for each in (loaded, loaded, model.record, model.record):
        each(x)
    assert_same(loaded.entry("report")(x), model.report(x), 1e-2)


def test_what_the_model_asserts_is_checked(converts, path):
    def body(m, x):
        count = (x[0] > 0).sum().item()
        torch._check(count < 16)
        return one(m, x) * count

    converts(layers(body), torch.linspace(-1, 1, 32).view(16, 2).T.contiguous())
    with pytest.raises(pippin.PippinError, match="break an assertion"):
        pippin.load(path)(torch.ones(2, 16))


def test_an_integer_input_reaches_a_segment(converts):
    model = layers(one)
    function = Fn(lambda x, n: model(x)[:, :n] * model.fc[2](x[:, :4]).sum()).eval()
    shapes = {"x": None, "n": Dim("n", min=1, max=8)}
    assert converts(function, (rand(3, 16), 3), (rand(3, 16), 7), dynamic_shapes=shapes).endswith(
        "C"
    )


def test_values_of_every_kind_cross(converts, path):
    def body(m, x):
        square = m.fc[0](x).unflatten(-1, (4, 4))
        roots = torch.linalg.eigvals(square.triu())
        rank = torch.linalg.matrix_rank(square * (x[:, :4, None] > 0))
        norm = torch.linalg.svdvals(square[0]).sum()
        mixed = (roots * roots * 1j).imag * (x[:, :4] > 0) + rank[:, None] * norm
        return {"mixed": m.fc[1](mixed), "rank": rank, "roots": roots, "x": x, "same": rank}

    with refusing(lambda node: node.name in ("sum_1", "gt_1") or "rank" in node.name):
        converts(layers(body), rand(3, 16))
    entering = {str(route(path).values[name]) for name in route(path).steps[-1].inputs}
    assert {"complex64 [3, 4]", "int64 [3]", "float32 []", "bool [3, 4]"} <= entering


def test_sizes_and_numbers_cross(converts):
    def body(m, x):
        batch = x.shape[0]
        whole = torch.linalg.svdvals(m.fc[0](x).reshape(batch * 2, 8).T @ x.reshape(batch * 2, 8))
        count = (whole[0] > 0).sum().item()
        return m.fc[1](whole[:4] * count).expand(batch, 8) / batch, batch + 1

    calls = [rand(batch, 16) for batch in (3, 1, 8)]
    assert converts(layers(body), *calls, dynamic_shapes=BATCH).count("C") == 2


def test_a_size_that_depends_on_data_stays_on_the_cpu(converts, path):
    model = layers(lambda m, x: m.fc[1](m.fc[0](x)[:, :4] * x[x > 9].exp().sum()))
    with refusing(lambda node: node.name == "index"):
        converts(model, rand(3, 16), rand(3, 16, scale=5))
    assert cpu_ops(path)[-2:] == ["exp", "sum"]


def test_integers_too_wide_for_core_ml_stay_on_the_cpu(converts):
    model = layers(lambda m, x: m.fc[0](((x > 0).long() * 6364136223846793005 % 7).float()))
    assert converts(model, rand(3, 16)).endswith("gC")


def test_a_gap_may_fill_an_empty_tensor(converts):
    def body(m, x):
        wide = torch.empty(3, 16, dtype=torch.int64)
        wide[:] = (x > 0).long() * 6364136223846793005
        return m.fc[0](((wide >> 40) & 7).float())

    assert converts(layers(body), rand(3, 16)).endswith("gC")


def test_a_gap_gets_its_weights_and_segments_share_theirs(converts, path):
    def body(m, x):
        return m.fc[0](torch.linalg.svdvals(m.fc[0](x) + m.fc[0].weight.T)), m.table

    model = Layers(body, (64, 64), table=torch.arange(3) << 40)
    with refusing(lambda node: node.name == "add"):
        assert converts(model, rand(1, 64)) == "CgC"
    (weights,) = path.rglob("weight.bin")
    assert weights.stat().st_size < 1.2 * 64 * 64 * 4


def test_auto_precision_widens_what_crosses(converts, path):
    model = layers(lambda m, x: m.fc[1](spectrum(m.fc[0](x) * 300).square() / 9e4))
    with refusing(lambda node: "square" in node.name or "pow" in node.name):
        converts(model, rand(3, 16), precision="auto")
    first, second = (each.interface.inputs[0].dtype for each in read(path).functions.values())
    assert (str(first), str(second)) == ("fp16", "fp32")


def test_compression(converts):
    model = Layers(one, (256, 16), (4, 8))
    assert converts(model, rand(3, 256), precision="auto", compress="int8") == "CgC"


def test_each_refused_call_is_logged_once(path, caplog):
    with caplog.at_level(logging.INFO, "pippin"):
        report = pippin.convert(layers(several), rand(3, 16), path=path, fallback=True)
    assert [message.split()[0] for message in caplog.messages] == [
        "aten.linalg_svdvals",
        "pippin_tests.warp",
    ]
    assert all("runs on the CPU: " in message for message in caplog.messages)
    assert "3 segments in Core ML" in str(report)
    assert [each.rule for each in report.findings if each.rule.startswith("F-")] == ["F-PARTIAL"]


def test_without_fallback_the_error_names_it(path):
    with pytest.raises(pippin.Refused, match=r"(?s)linalg_svdvals.*fallback=True"):
        pippin.convert(layers(one), rand(3, 16), path=path)


def test_a_refused_call_in_a_branch_is_an_error(path):
    model = Fn(lambda x: torch.cond(x.sum() > 0, spectrum, lambda x: x[:, :4].clone(), (x,))).eval()
    with pytest.raises(pippin.Refused, match="a plan cannot hold cond"):
        pippin.convert(model, rand(3, 16), path=path, fallback=True)


def test_commands(cli, path, tmp_path):
    source = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(layers(one), (rand(3, 16),)), source)
    explained = cli("explain", source, "--json")
    split = explained.json["split"]
    assert (explained.status, split["segments"], split["share_of_ops"]) == (1, 2, 0.75)
    assert 0.8 < split["share_of_arithmetic"] < 1
    assert (
        "With --fallback: 2 segments in Core ML, with 75% of the ops" in cli("explain", source).out
    )
    assert cli("convert", source, "-o", path, "--fallback").status == 0
    shown = " ".join(cli("inspect", path).out.split())
    assert "2. Gap, on the CPU input unflatten float32 [3, 4, 4] output linalg_svdvals" in shown
    assert "F-PARTIAL" in cli("check", path).out
    assert cli("verify", path, source).status == 0
