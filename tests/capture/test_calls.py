"""Arguments and results of every form, and what a wrong source or example is told."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.export import Dim

import pippin
from pippin.package.reader import read
from tests.support.compare import Fn, assert_converts, rand


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def features(path):
    interface = read(path).functions["main"].interface
    return [[feature.name for feature in side] for side in (interface.inputs, interface.outputs)]


@dataclasses.dataclass(frozen=True)
class Batch:
    image: torch.Tensor
    extras: dict
    scale: float = 2.0


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


def test_unregistered_dataclasses_and_named_tuples_keep_their_names(path):
    def function(batch, pair):
        shifted = batch.image * batch.scale + batch.extras["shift"]
        return Batch(shifted, {"range": Pair(pair.high, pair.low), "top": shifted.topk(2)})

    def call(size):
        return Batch(rand(size, 3), {"shift": rand(3)}), Pair(rand(2), rand(2))

    flexible = {"batch": {"image": {0: Dim("n", max=4)}}}
    pippin.convert(function, call(2), path=path, dynamic_shapes=flexible)

    assert features(path) == [
        ["batch_image", "batch_extras_shift", "pair_low", "pair_high"],
        [
            "image",
            "extras_range_low",
            "extras_range_high",
            "extras_top_values",
            "extras_top_indices",
        ],
    ]
    batch, pair = call(3)
    result = pippin.load(path)(batch, pair)
    torch.testing.assert_close(result.image, function(batch, pair).image, rtol=2e-3, atol=2e-3)
    assert torch.equal(result.extras["range"].low, pair.high)


def test_variadic_and_keyword_arguments(path):
    def function(first, *rest, gain, **named):
        return (first + rest[0] - rest[1]) * gain + named["bias"]

    n = Dim("n", max=4)
    args, kwargs = (rand(2), rand(2), rand(2)), {"bias": rand(2), "gain": rand(1)}
    flexible = {"first": [n], "rest": ([n], [n]), "bias": [n]}
    pippin.convert(function, args, kwargs, path=path, dynamic_shapes=flexible, precision="float32")

    assert features(path)[0] == ["first", "rest_0", "rest_1", "bias", "gain"]
    args, kwargs = (rand(3), rand(3), rand(3)), {"gain": rand(1), "bias": rand(3)}
    torch.testing.assert_close(pippin.load(path)(*args, **kwargs), function(*args, **kwargs))


def test_plain_arguments_are_built_in(path):
    Mode = enum.Enum("Mode", "SUM MEAN")

    def function(x, factor, mode, dtype):
        return (x.sum() if mode is Mode.SUM else x.mean()).to(dtype) * factor

    x = rand(3)
    pippin.convert(function, (x, 3, Mode.SUM, torch.float32), path=path, precision="float32")
    model = pippin.load(path)

    torch.testing.assert_close(model(x, 3, Mode.SUM, torch.float32), x.sum() * 3)
    for other in ((x, 4, Mode.SUM, torch.float32), (x, 3, Mode.MEAN, torch.float32)):
        with pytest.raises(pippin.PippinError, match="built in"):
            model(*other)


@pytest.mark.parametrize("dim", [Dim.DYNAMIC, Dim("n", max=9)])
def test_a_flexible_integer_is_an_input(dim):
    x = rand(4)
    others = [(x, 0), (x, 1), (x, 7)]
    assert_converts(
        lambda x, n: (x * n + n // 2, n + 1),
        x,
        1,
        others=others,
        dynamic_shapes=(None, dim),
        verify=True,
    )


def test_a_transformers_cache_in_the_result_is_none(path):
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=2, n_head=2, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.randint(16, (1, 5))
    pippin.convert(model, (ids,), path=path, precision="float32")

    result = pippin.load(path)(ids)
    torch.testing.assert_close(result.logits, model(ids).logits)
    assert [value for name, value in result.items() if name != "logits"] == [None]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_modules_of_other_float_types(dtype, path):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(dtype).eval()
    x = rand(2, 4).to(dtype)
    pippin.convert(model, (x,), path=path)

    torch.testing.assert_close(pippin.load(path)(x), model(x), rtol=0.03, atol=0.03)
    assert model[0].weight.dtype is dtype


def test_tensors_held_anywhere_are_weights():
    table, layer = rand(3), nn.Linear(3, 3)

    class Loose(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = {"gains": [rand(3), rand(3)]}
            self.register_buffer("reach", torch.tensor(2))

        def forward(self, x):
            x = layer(x + table) * self.parts["gains"][1]
            return x[: self.reach] if self.reach + 1 > 2 else x

    assert_converts(Loose(), rand(4, 3))


def test_vmap():
    assert_converts(lambda x: torch.vmap(lambda row: row.dot(row) * row)(x), rand(3, 4))


def test_vmap_with_numbers():
    assert_converts(lambda x: torch.vmap(lambda entry: 1.5 - entry * 2)(x), rand(3))
    assert_converts(lambda x: torch.vmap(lambda row: row.sum() / x.shape[0])(x), rand(3, 4))


def test_vmap_over_indices():
    """As transformers builds a mask."""

    def gathered(x):
        with TransformGetItemToIndex():
            return torch.vmap(lambda index: x[index] * 2)(torch.tensor([2, 0]))

    assert_converts(gathered, rand(3))


def test_a_loop_over_a_list_of_constants():
    def sums(x):
        bounds = (torch.arange(4).view(2, 2) * 2).tolist()
        return [sum(x[i] for i in range(*pair)) for pair in bounds]

    assert_converts(sums, rand(6, 2))


def test_an_exported_program_is_left_as_it_was(path):
    program = torch.export.export(Fn(lambda x: (x + 1).relu_()), (rand(3),))
    before = str(program)
    pippin.convert(program, path=path)
    assert str(program) == before


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


def linear():
    return nn.Linear(2, 2).eval()


@pytest.mark.parametrize(
    ("make", "args", "message"),
    [
        (lambda: nn.Linear(2, 2), (rand(2),), r"training mode.*model\.eval\(\)"),
        (
            lambda: nn.Sequential().eval().append(nn.Dropout()),
            (rand(2),),
            "module 0 is in training",
        ),
        (lambda: nn.Linear, (rand(2),), "the class Linear"),
        (linear, (), "needs arguments.*example"),
        (linear, (rand(2), rand(2)), "does not fit.*input"),
        (linear, (rand(3),), "PyTorch itself fails on the example.*shapes"),
        (linear, (np.zeros(2),), "from_numpy"),
        (lambda: linear().to("meta"), (rand(2),), "weight is on the meta device"),
        (lambda: nn.LazyLinear(2).eval(), (rand(2),), "Call the model once"),
        (lambda: lambda box: box.tensor, (Holder(rand(2)),), "Holder that holds tensors"),
        (lambda: Holder(None).__init__, (rand(2),), "returns no tensor"),
        (lambda: lambda x: Holder(x), (rand(2),), "returns a Holder"),
    ],
)
def test_a_wrong_source_or_example_is_told_what_to_pass(make, args, message, path):
    with pytest.raises(pippin.PippinError, match=message):
        pippin.convert(make(), args, path=path)


def branches(x):
    return x + 1 if x.sum() > 0 else x - 1


def leaves_pytorch(x):
    return torch.from_numpy(np.sin(x.numpy()))


@pytest.mark.parametrize(
    ("function", "cure"), [(branches, "torch.cond"), (leaves_pytorch, "torch functions")]
)
def test_what_cannot_be_traced_is_refused_at_its_line(function, cure, capfd):
    model = nn.Sequential(nn.ReLU(), nn.Sequential(Fn(function))).eval()
    (refusal,) = pippin.explain(model, (rand(3),))

    assert refusal.source == f"test_calls.py:{function.__code__.co_firstlineno + 1}"
    assert refusal.module == "1.0"
    assert cure in refusal.cure
    assert capfd.readouterr() == ("", "")
