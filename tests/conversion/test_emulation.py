"""The Neural Engine's reported numerics: what emulating them shows, and how conversion cures it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pippin
from pippin.checker import neural_engine
from pippin.graph.passes import wide_layers
from pippin.layouts import caches
from pippin.package.reader import read, read_parts
from pippin.package.types import DType
from tests.support.compare import Fn, assert_same, rand
from tests.support.language import (
    assert_matches,
    random_tokens,
    reference_logits,
    tiny,
    token_errors,
)


def both(path, model, x):
    """An unverified float16 package's results, without emulation and with it."""
    pippin.convert(model.eval(), (x,), path=path, precision="float16", verify=False)
    return pippin.load(path, "portable")(x), pippin.load(path, emulate="ane")(x)


def test_products_saturate_near_half_of_the_range(path):
    layer = nn.Linear(1, 3, bias=False)
    layer.weight.data = torch.tensor([[30.0], [40.0], [-40.0]])
    plain, emulated = both(path, layer, torch.tensor([[1000.0]]))
    assert plain.tolist() == [[30000, 40000, -40000]]
    assert emulated.tolist() == [[30000, torch.inf, -torch.inf]]


def test_only_a_slice_with_an_offset_on_the_last_axis_saturates(path):
    model = Fn(lambda x: (x[:, 1:], x[:, :1], x[1:]))
    _, (offset, first, rows) = both(path, model, torch.tensor([[5000.0, 4000], [5000, 5000]]))
    assert offset.tolist() == [[4000], [torch.inf]]
    assert first.isfinite().all()
    assert rows.isfinite().all()


def test_small_squares_are_flushed(path):
    plain, emulated = both(path, Fn(lambda x: x * x), torch.tensor([2.0**-8, 2.0**-7]))
    assert plain.tolist() == [2.0**-16, 2.0**-14]
    assert emulated.tolist() == [0, 2.0**-14]


@pytest.mark.parametrize(("function", "most"), [(F.silu, 0.016), (F.gelu, 0.007)])
def test_activations_are_coarse(path, function, most):
    x = torch.linspace(-3, 3, 385)
    plain, emulated = both(path, Fn(lambda x: function(x)), x)
    assert (plain - function(x)).abs().max() < 1e-3
    assert most / 2 < (emulated - function(x)).abs().max() < most


def test_bad_options(path):
    both(path, nn.ReLU(), rand(2))
    for options in ({"emulate": "gpu"}, {"emulate": "ane", "round_fp16": False}):
        with pytest.raises(pippin.PippinError, match="emulate"):
            pippin.load(path, **options)


@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.GELU("tanh")])
def test_an_activation_is_written_out_where_its_coarseness_harms(path, activation, precision):
    layers = nn.Linear(32, 32, bias=False), activation, nn.Linear(32, 32, bias=False)
    model, x = nn.Sequential(*layers).eval(), rand(8, 32, scale=0.1)
    report = pippin.convert(model, (x,), path=path, precision=precision)
    assert "Neural Engine's reported numerics" in str(report)
    assert_same(pippin.load(path, emulate="ane")(x), model(x), 5e-3)


def test_a_stream_that_layer_norms_read_is_scaled_in_float16(path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.grow, self.norm, self.head = (
                nn.Linear(768, 768),
                nn.LayerNorm(768),
                nn.Linear(768, 768),
            )
            self.grow.bias.data[0] = 5e4

        def forward(self, x):
            return self.head(self.norm(x + self.grow(x * 1000)))

    model, x = Block().eval(), rand(4, 768)
    assert pippin.convert(model, (x,), path=path).float32_share < 1e-3
    assert_same(pippin.load(path, emulate="ane")(x), model(x), 5e-3)


@torch.no_grad()
def with_large_product(peak):
    model, found = tiny(), []
    layer = model.model.layers[0].mlp.down_proj
    with layer.register_forward_hook(lambda *given: found.append(given[-1].abs().max())):
        model(torch.tensor([random_tokens(24)]))
    gain = (peak / found[0]) ** 0.5
    layer.weight.mul_(gain)
    model.model.layers[0].mlp.up_proj.weight.mul_(gain)
    return model


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("peak", [40_000, 400_000])
def test_a_large_product_in_the_ane_layout(path, peak, parts):
    model = with_large_product(peak)
    pippin.convert(model, path=path, layout="ane", parts=parts, verify=False)
    with pytest.raises(AssertionError):
        assert_matches(pippin.load_lm(path, emulate="ane"), model)
    if peak < 65504:
        assert_matches(pippin.load_lm(path), model)

    pippin.convert(model, path=path, layout="ane", parts=parts)
    assert_matches(pippin.load_lm(path, emulate="ane"), model)
    functions = (each for part in read_parts(path).values() for each in part.functions.values())
    assert DType.FP32 not in {x.tensor.dtype for each in functions for x in each.variables()}


def test_a_large_product_is_cured_in_every_rung_and_in_every_piece(path, monkeypatch):
    monkeypatch.setattr(caches, "_FIRST_RUNG", 72)
    monkeypatch.setattr(wide_layers, "_ALIGNMENT", 8)
    monkeypatch.setattr(wide_layers, "is_slow_to_stream", lambda rows, *_: rows == 32)
    model, tokens = with_large_product(400_000), random_tokens(24)
    pippin.convert(model, path=path, layout="ane", context=128, parts=2)
    package = pippin.load_lm(path, emulate="ane")
    for reach in (72, 128):
        session = package.session(reach=reach)
        rows = [*session.feed(tokens[:-1]), session.advance(tokens[-1:])]
        assert token_errors(rows, reference_logits(model, tokens)).max() < 0.01


def test_a_head_over_a_large_vocabulary_is_eligible_and_stays_tied(path):
    embed, head = nn.Embedding(40000, 32), nn.Linear(32, 40000)
    head.weight = embed.weight
    model, ids = (
        nn.Sequential(embed, nn.Linear(32, 32), head).eval(),
        torch.tensor([[0, 20000, 39999]]),
    )
    report = pippin.convert(model, (ids,), path=path)
    assert neural_engine(read(path))[0].arithmetic_share > 0.99
    assert report.size_bytes < 1.1 * 2 * 40000 * 33
    assert_same(pippin.load(path)(ids.flip(1)), model(ids.flip(1)), 5e-3)
