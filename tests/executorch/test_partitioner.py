import copy
import json
import logging
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.apple import coremltools as ct
from tests.support.apple import read_back
from tests.support.compare import Fn, assert_same, rand
from tests.support.refusing import Layers, refusing, spectrum, warp

pytest.importorskip("executorch")

from executorch.backends.apple.coreml import executorchcoreml
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.backend.backend_api import to_backend
from executorch.runtime import Runtime

from pippin.executorch import Partitioner, Program, compile_specs, localize_sizes

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Mutation on a buffer")

BATCH = {"x": {0: Dim("batch", min=1, max=8)}}
PACKAGE = "lowered_module/model.mlpackage"
CUMSUM = ["aten.cumsum.default"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pte"


@pytest.fixture
def lowers(path):
    """Saves a program, compares each call with eager PyTorch, and gives its execution plan."""

    def check(model, *calls, dynamic_shapes=None, passes=None, **options):
        reference = copy.deepcopy(model)
        calls = [call if isinstance(call, tuple) else (call,) for call in calls]
        exported = torch.export.export(model, calls[0], dynamic_shapes=dynamic_shapes)
        edge = to_edge_transform_and_lower(exported, passes, [Partitioner(**options)])
        path.write_bytes(edge.to_executorch().buffer)
        program = Program(path)
        for call in calls:
            assert_same(program(*call), reference(*call), 1e-2)
        return saved(path).execution_plan[0]

    return check


def saved(path):
    return deserialize_pte_binary(path.read_bytes()).program


def kernels(plan):
    return {op.name.partition("::")[2] for op in plan.operators}


def unpacked(program, index, folder):
    blob = program.backend_delegate_data[index].data
    folder.mkdir()
    assert executorchcoreml.unflatten_directory_contents(bytes(blob), str(folder))
    return json.loads((folder / "lowered_module" / "metadata.json").read_text())


def gapped():
    return Layers(lambda m, x: m.fc[1](m.fc[0](x).cumsum(-1)), (16, 16), (16, 8))


def test_blobs_have_the_stock_structure_and_both_backends_coexist(lowers, path, tmp_path):
    model, x = gapped(), rand(3, 16)
    specs = CoreMLBackend.generate_compile_specs(
        compute_unit=ct.ComputeUnit.CPU_AND_NE, minimum_deployment_target=ct.target.iOS17
    )
    options = {"compile_specs": specs, "skip_ops_for_coreml_delegation": CUMSUM}
    plan = lowers(model, x, rand(3, 16), **options)
    stock = to_edge_transform_and_lower(
        torch.export.export(model, (x,)), partitioner=[CoreMLPartitioner(**options)]
    )
    stock = deserialize_pte_binary(stock.to_executorch().buffer).program
    assert kernels(plan) == kernels(stock.execution_plan[0]) == {"cumsum"}
    assert [each.id for each in plan.delegates] == ["CoreMLBackend"] * 2
    assert plan.delegates[0].compile_specs == stock.execution_plan[0].delegates[0].compile_specs

    identifiers = set()
    for index in range(2):
        ours, theirs = tmp_path / f"ours{index}", tmp_path / f"stock{index}"
        metadata = unpacked(saved(path), index, ours)
        assert metadata.keys() == unpacked(stock, index, theirs).keys()
        files = [{p.relative_to(root) for p in root.rglob("*")} for root in (ours, theirs)]
        assert all("debug" in str(name) for name in files[1] - files[0])
        package = ours / PACKAGE
        read_back(package)
        assert [each for each in pippin.check(package) if each.level == "error"] == []
        loaded = pippin.load(package)
        assert [each.name for each in loaded.interface.inputs] == metadata["inputNames"]
        assert [each.name for each in loaded.interface.outputs] == metadata["outputNames"]
        assert str(loaded.package.target) == "ios17"
        assert "pippin" in loaded.user_defined_metadata
        assert "pippin" not in pippin.load(theirs / PACKAGE).user_defined_metadata
        identifiers.add(metadata["identifier"])
    assert len(identifiers) == 2


def test_the_older_to_backend_finds_our_backend_too():
    edge = to_edge(torch.export.export(gapped(), (rand(3, 16),))).exported_program()
    module = to_backend(edge, Partitioner()).graph_module.lowered_module_0
    assert b"origins.json" in module.processed_bytes


def test_our_interpreter_agrees_with_executorchs_runtime(path):
    def body(m, x):
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        chosen = chosen + m.fc[0].weight.exp().view(8, 2, 16).chunk(2, 1)[1].sum((0, 1))
        return m.fc[0](chosen).reshape(x.shape[0] * 2, 8).max(1)[1], torch.cat([x, x]).half()

    exported = torch.export.export(Layers(body, (16, 16)), (rand(3, 16),), dynamic_shapes=BATCH)
    path.write_bytes(to_edge(exported).to_executorch().buffer)
    native, ours = Runtime.get().load_program(path).load_method("forward"), Program(path)
    for x in (rand(3, 16).abs(), -rand(8, 16).abs()):
        assert_same(ours(x), native.execute([x]), 1e-3)


def test_arguments_of_every_kind_keep_their_order(lowers):
    def function(z, mask, count, scale, a):
        return (a > 0) & mask, (z * scale).sum(), count + z.argmax(), a.double() * 2

    call = rand(4), rand(4) > 0, torch.tensor([3, 5]), torch.tensor(0.5), rand(4)
    assert kernels(lowers(Fn(function), call, lower_full_graph=True)) == set()


def test_layers_are_kept_whole(lowers, path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).eval()
    assert kernels(lowers(layer, rand(2, 5, 16))) == set()
    (segment,) = Program(path).segments
    assert {"linear", "layer_norm"} <= {op.type for op in segment.functions["main"].block.walk()}


def test_an_op_outside_core_aten_is_delegated(lowers):
    assert kernels(lowers(Fn(lambda x: x.cumprod(1) + 1), rand(2, 4))) == set()


def test_a_call_is_judged_and_not_its_op(lowers, caplog):
    model = Layers(lambda m, x: m.fc[1](m.fc[0](x.tanh()).tanh()), (16, 16), (16, 8))
    with refusing(lambda node: node.name.endswith(("tanh_1", "tanh_default_1"))):
        plan = lowers(model, rand(3, 16))
    assert (kernels(plan), len(plan.delegates), len(plan.chains[0].instructions)) == (
        {"tanh"},
        2,
        3,
    )
    (record,) = (each for each in caplog.records if each.name.startswith("pippin"))
    assert "runs on the CPU: the test refuses it" in record.message


def test_a_skipped_op_may_be_one_that_decomposes(lowers):
    plan = lowers(gapped(), rand(3, 16), skip_ops_for_coreml_delegation=["aten.linear.default"])
    assert kernels(plan) == {"addmm", "permute_copy"}


@pytest.mark.parametrize("passes", [None, [localize_sizes]])
def test_no_size_is_passed_to_a_segment(lowers, passes):
    def body(m, x):
        batch = x.shape[0]
        hidden = m.fc[0](x.reshape(batch, 4, 4)).cumsum(-1)
        return m.fc[1](hidden.reshape(batch, 16)) + m.fc[1](x) * batch

    plan = lowers(
        Layers(body, (4, 4), (16, 8)),
        *(rand(batch, 16) for batch in (3, 1, 8)),
        dynamic_shapes=BATCH,
        passes=passes,
        skip_ops_for_coreml_delegation=CUMSUM,
    )
    assert (kernels(plan) == {"cumsum"}) == bool(passes)


def accumulating(m, x):
    m.total.add_(m.fc[0](x))
    return m.fc[1](m.total.relu().cumsum(-1))


def looping(m, x):
    m.total.copy_(m.fc[0](m.fc[0](x + m.total).cumsum(-1)))
    return m.total * 2


@pytest.mark.parametrize(
    ("body", "take_over", "states"),
    [(accumulating, True, 1), (accumulating, False, 0), (looping, True, 0)],
)
def test_state(lowers, path, body, take_over, states):
    model = Layers(body, (16, 16), (16, 8), total=torch.zeros(2, 16))
    calls = [rand(2, 16) for _ in range(3)]
    plan = lowers(
        model, *calls, take_over_mutable_buffer=take_over, skip_ops_for_coreml_delegation=CUMSUM
    )
    held = [each.functions["main"].interface.states for each in Program(path).segments]
    assert sum(map(bool, held)) == states
    assert ("copy_" in kernels(plan)) == (not states)


def test_a_buffer_that_executorch_keeps_has_its_first_value(lowers):
    model = Layers(looping, (16, 16), total=rand(2, 16))
    lowers(model, rand(2, 16), rand(2, 16), skip_ops_for_coreml_delegation=CUMSUM)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view(4, 8).view(2, 16)])
def test_a_buffer_may_take_anothers_value(lowers, view):
    def body(m, x):
        y = m.fc[0](x + m.older)
        m.older.copy_(view(m.newer))
        m.newer.copy_(x.cumsum(-1))
        return y

    model = Layers(body, (16, 16), newer=rand(2, 16), older=rand(2, 16))
    lowers(model, *(rand(2, 16) for _ in range(4)), skip_ops_for_coreml_delegation=CUMSUM)


def test_a_write_that_executorch_would_drop_is_an_error():
    def body(m, x):
        y = x + m.older
        m.older.copy_(m.newer)
        return y

    model = Layers(body, newer=rand(4), older=rand(4))
    functional = torch.export.export(model, (rand(4),)).run_decompositions({})
    with pytest.raises(pippin.PippinError, match="would drop the copy of newer into older"):
        to_edge_transform_and_lower(functional, partitioner=[Partitioner()])


def test_methods_cannot_share_a_state(path):
    model = Layers(accumulating, (16, 16), (16, 8), total=torch.zeros(2, 16))
    entries = {name: pippin.Entry(model, (rand(2, 16),)) for name in ("one", "two")}
    with pytest.raises(pippin.PippinError, match="share no state"):
        pippin.convert(entries, path=path, verify=False)


def test_a_weight_may_be_returned(lowers):
    lowers(Layers(lambda m, x: (m.fc[0](x), m.fc[0].bias), (16, 16)), rand(3, 16))


def test_a_segment_has_inputs_before_ios18(lowers):
    model = Layers(lambda m, x: (m.fc[0](m.fc[0].weight).cumsum(-1) + x).cumsum(0), (16, 16))
    skipped = [*CUMSUM, "aten.add.Tensor"]
    specs = compile_specs(target="ios17")
    plan = lowers(model, rand(16, 16), compile_specs=specs, skip_ops_for_coreml_delegation=skipped)
    assert plan.delegates == []


def test_constants_may_stay_with_executorch(lowers, path):
    lowers(gapped(), rand(3, 16), take_over_constant_data=False)
    assert len(Program(path).segments[0].functions["main"].interface.inputs) == 5


def test_settings_reach_the_segment(lowers, path):
    model, x = Layers(lambda m, x: m.fc[0](x), (256, 64)), rand(2, 256)
    exported = torch.export.export(model, (x,), dynamic_shapes=BATCH)
    listed = CoreMLBackend.generate_enumerated_shapes_compile_spec(
        exported, {"x": [[2, 256], [4, 256]]}
    )
    specs = [*compile_specs(precision="float32", compress="int8"), listed]
    lowers(model, x, rand(4, 256), dynamic_shapes=BATCH, compile_specs=specs, lower_full_graph=True)
    function = Program(path).segments[0].functions["main"]
    (feature,) = function.interface.inputs
    assert (str(feature.dtype), feature.enumerated) == ("fp32", ((2, 256), (4, 256)))
    assert any(op.type.startswith("constexpr") for op in function.block.walk())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower_full_graph": True, "take_over_constant_data": False}, "leaves no op"),
        ({"compile_specs": CoreMLBackend.generate_compile_specs(pass_names=["x"])}, "pass_pipe"),
        ({"compile_specs": compile_specs(compute_units="npu")}, "must be one of"),
        (
            {
                "compile_specs": CoreMLBackend.generate_compile_specs(
                    minimum_deployment_target=ct.target.iOS15
                )
            },
            "iOS 17",
        ),
    ],
)
def test_options_that_cannot_be_honored(options, message):
    with pytest.raises(pippin.PippinError, match=message):
        Partitioner(**options)


def test_refusals_name_the_cure(lowers):
    model = Layers(lambda m, x: spectrum(m.fc[0](x)), (16, 16))
    with pytest.raises(pippin.Refused, match=r"(?s)Core ML has no op.*lower_full_graph=False"):
        lowers(model, rand(3, 16), lower_full_graph=True)
    with pytest.raises(pippin.Refused, match=r"svdvals.*no portable kernel for aten._linalg_svd"):
        lowers(model, rand(3, 16))


def test_convert_in_one_step(path, caplog):
    def body(m, x):
        m.calls.add_(1)
        hashed = (m.fc[0](x).argmax(-1, keepdim=True) * 6364136223846793005 % 7).float()
        return {"y": m.fc[1](x * hashed).reshape(x.shape[0], 2, 4), "calls": m.calls * 2}

    model = Layers(body, (16, 16), (16, 8), calls=torch.tensor([5]))
    with caplog.at_level(logging.WARNING):
        report = pippin.convert(model, rand(3, 16), path=path, dynamic_shapes=BATCH)
    assert report.verification.matches
    assert report.split.segments == 2
    assert [each.name for each in caplog.records] == ["pippin.partition"]
    assert Program(path)(rand(1, 16))[1].item() == 12
    with pytest.raises(pippin.Refused, match="fallback=True"):
        pippin.convert(model, rand(3, 16), path=path, fallback=False)


def test_the_command_keeps_in_float32_only_what_needs_it(cli, path, tmp_path):
    model = Layers(lambda m, x: m.fc[0](x * 300) * 600 / 9e3, (16, 16))
    torch.export.save(torch.export.export(model, (rand(3, 16),)), tmp_path / "model.pt2")
    done = cli("convert", tmp_path / "model.pt2", "-o", path, "--json")
    (kept,) = done.json["kept_in_float32"]
    assert (done.status, "mul" in kept) == (0, True)


def test_a_custom_op_needs_the_apps_kernel(path, caplog):
    library = torch.library.Library("pippin_tests", "FRAGMENT")
    library.define("warp.out(Tensor x, float amount, *, Tensor(a!) out) -> Tensor(a!)")
    model = Layers(lambda m, x: m.fc[0](warp(m.fc[0](x), 0.5)), (16, 16))
    assert pippin.convert(model, rand(3, 16), path=path).verification.matches
    assert "no portable kernel for pippin_tests.warp" in caplog.text
    with pytest.raises(pippin.PippinError, match="Supply it"):
        Program(path)(rand(3, 16))


def test_without_the_extra_there_is_one_clear_error(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("executorch", "pippin.execu"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "executorch", None)
    with pytest.raises(pippin.PippinError, match=r"pippin\[executorch\]") as caught:
        __import__("pippin.executorch")
    assert isinstance(caught.value, ImportError)


@pytest.mark.sweep
@pytest.mark.parametrize("order", [1, -1])
def test_each_partitioner_gets_its_own_backend_in_either_import_order(order):
    imports = [
        "from pippin.executorch import Partitioner",
        "from executorch.backends.apple.coreml.partition import CoreMLPartitioner",
    ]
    script = """
import torch
from executorch.exir import to_edge_transform_and_lower
for each in (Partitioner, CoreMLPartitioner):
    program = torch.export.export(torch.nn.Linear(4, 4), (torch.ones(1, 4),))
    saved = to_edge_transform_and_lower(program, partitioner=[each()]).to_executorch()
    assert (b"origins.json" in saved.buffer) == (each is Partitioner)
"""
    subprocess.run([sys.executable, "-c", "\n".join([*imports[::order], script])], check=True)


@pytest.mark.sweep
def test_importing_prints_nothing():
    done = subprocess.run([sys.executable, "-c", "import pippin.executorch"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
