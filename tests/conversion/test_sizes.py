import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.package.reader import read
from tests.support.apple import read_back
from tests.support.compare import assert_same, rand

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
