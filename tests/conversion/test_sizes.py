import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.package.reader import read
from tests.support.apple import read_back
from tests.support.compare import Fn, assert_same, rand

Q, KV = Dim("q", min=2, max=8), Dim("kv", min=2, max=32)
SHAPES = ({1: Q}, {1: KV}, {1: KV})


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(128, 128)

    def forward(self, q, k, v):
        return (self.project(q) @ k.mT / 16).softmax(-1) @ v


def call(q, kv):
    return rand(1, q, 128), rand(1, kv, 128), rand(1, kv, 128)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Attend().eval()


def convert(model, tmp_path, sizes, **options):
    path = tmp_path / "model.mlpackage"
    options.setdefault("dynamic_shapes", SHAPES)
    pippin.convert(model, call(3, 16), path=path, sizes=sizes, **options)
    read_back(path)
    return path


def test_every_combination_runs_over_one_copy_of_the_weights(model, tmp_path):
    path = convert(model, tmp_path, {"q": [2, 3, 8], "kv": [16, 32]})

    converted = pippin.load(path)
    for q, kv in itertools.product([2, 3, 8], [16, 32]):
        inputs = call(q, kv)
        assert_same(converted(*inputs), model(*inputs), 1e-2)
    with pytest.raises(pippin.PippinError, match="not listed"):
        converted(*call(4, 16))
    package = read(path)
    assert len(package.functions) == 6
    assert package.default_function == "main__q3_kv16"
    assert next(path.rglob("weight.bin")).stat().st_size < 1.1 * 128 * 128 * 2
    assert [found for found in pippin.check(path) if found.level == "error"] == []


def test_a_list_gives_only_the_chosen_combinations(model, tmp_path):
    path = convert(model, tmp_path, [{"q": 2, "kv": 8}, {"kv": 32, "q": 8}])

    assert set(read(path).functions) == {"main__q2_kv8", "main__q8_kv32"}


def test_one_varying_size_is_enumerated_on_the_inputs_that_share_it(model, tmp_path):
    path = convert(model, tmp_path, {"q": [3], "kv": [8, 16, 32]})

    (function,) = read(path).functions.values()
    q, k, v = function.interface.inputs
    assert q.enumerated is None
    assert k.enumerated == v.enumerated == ((1, 16, 128), (1, 8, 128), (1, 32, 128))
    with pytest.raises(pippin.PippinError):
        pippin.load(path)(*call(3, 9))


def test_listed_sizes_need_no_upper_bound(model, tmp_path):
    kv = Dim("kv")
    path = convert(model, tmp_path, {"kv": [16, 64]}, dynamic_shapes=(None, {1: kv}, {1: kv}))

    assert pippin.load(path)(*call(3, 64)).shape == (1, 3, 128)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"q": range(1, 10**6), "kv": range(1, 10**6)}, "the limit is 128"),
        ({"q": [2], "keys": [16]}, "no Dim has that name. The Dims are kv, q"),
        ({"q": [2, 3]}, "does not list kv"),
        ({"q": [2], "kv": [64]}, "kv=64 is outside its Dim"),
        ({"q": [2.5], "kv": [16]}, "whole number"),
        ({"q": [], "kv": [16]}, "needs a value"),
        ([{"q": 2, "kv": 8}, {"q": 3}], "needs a value"),
        ([16, 32], "sizes must be like"),
    ],
)
def test_bad_sizes_are_explained(model, tmp_path, sizes, message):
    with pytest.raises(pippin.PippinError, match=message):
        convert(model, tmp_path, sizes)


def test_several_functions_need_ios18(model, tmp_path):
    with pytest.raises(pippin.PippinError, match='target="ios18"'):
        convert(model, tmp_path, {"q": [2, 3], "kv": [8, 16]}, target="ios17")


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(64, 64)

    def forward(self, x):
        hidden = None
        for step in range(x.shape[1]):
            hidden = self.cell(x[:, step], hidden)
        return {"last": hidden if x.shape[1] > 2 else -hidden}


def test_python_that_depends_on_a_listed_size_is_captured_at_each(path):
    model = Looping().eval()
    options = {"dynamic_shapes": ({1: Dim("steps")},), "sizes": {"steps": [1, 3, 5]}}
    pippin.convert(model, (rand(2, 3, 64),), path=path, **options)

    package = pippin.load(path)
    for steps in (1, 3, 5):
        x = rand(2, steps, 64)
        assert_same(package(x), model(x), 1e-2)
    with pytest.raises(pippin.PippinError, match="4"):
        package(rand(2, 4, 64))
    assert pippin.verify(path, model, (rand(2, 5, 64),)).matches
    (weights,) = path.rglob("weight.bin")
    assert weights.stat().st_size < 1.1 * 2 * sum(each.numel() for each in model.parameters())


def test_results_must_have_one_form_at_every_listed_size(path):
    options = {"dynamic_shapes": ({0: Dim("rows")},), "sizes": {"rows": [2, 3]}}
    with pytest.raises(pippin.PippinError, match="differ in number"):
        pippin.convert(Fn(lambda x: list(x * 2)).eval(), (rand(2, 4),), path=path, **options)
