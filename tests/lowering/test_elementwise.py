import math

import pytest
import torch
from torch import special, tensor

import pippin
from pippin.package.reader import read
from tests.support.calls import arguments, each
from tests.support.compare import Fn, assert_converts

TENSORS = {
    "x": tensor([-2.5, -1.5, -0.5, -0.0, 0.0, 0.5, 1.5, 2.5, 7.25]),
    "y": tensor([2.0, -2.0, 0.75, 1.0, -3.0, -0.25, 1.5, -1.0, 4.0]),
    "odd": tensor([math.inf, -math.inf, math.nan, 0, -0.0, 1, -1, 3e38, -1e-30]),
    "m": tensor([9, -9, 9, -9, 0, 2047, 16_777_217, -1, 1]),
    "n": tensor([4, 4, -4, -4, 3, 23, 2, -3, -2]),
    "p": tensor([True, True, False] * 3),
    "q": tensor([True] * 4 + [False] * 5),
}


@each(
    bools=lambda p, q: (p + q, p * q, p.maximum(q), p.minimum(q), p ^ q, ~p & q | p, p > q, p + 1),
    mixed=lambda x, n, p: (x + n, n / 2, p * x, n * 0.5, n > x, x.where(p, n), n.where(p, 0.5)),
    alpha=lambda x, y: (x.add(y, alpha=-0.5), x.sub(2, alpha=3), torch.rsub(x, y, alpha=2)),
    rounding=lambda x: (x.round(), x.trunc(), x.frac(), x.floor(), (x * 20).round(decimals=-1)),
    float_division=lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x % 1),
    integer_division=lambda m, n: (
        m // n,
        m % n,
        m.fmod(n),
        m.div(n, rounding_mode="trunc"),
        7 % n,
    ),
    far_remainder=lambda y: (y * 1e6) % 0.7,
    clamp=lambda x, y, m: (x.clamp(1, -1), x.clamp(y), x.clamp(max=1), m.clamp(0), m.clamp(0, 0.5)),
    float_power=lambda x, y: (2**x, 10**y, y**x, *(y**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2))),
    integer_power=lambda n: (n**3, 2**n, n.sign() ** n, n**0.5),
    non_finite=lambda odd: (odd.isnan(), odd.isinf(), odd.isfinite(), odd.isneginf()),
    signs=lambda x, odd: (x.signbit(), x.copysign(-x), odd.fmax(x), odd.nan_to_num(1, 2, 3)),
    quadrants=lambda x, odd: (x[:, None].atan2(x), odd[:, None].atan2(odd), odd.angle()),
    logaddexp=lambda odd: (odd[:7, None].logaddexp(odd[:7]), odd[:2].hypot(odd[:2])),
    in_place_inside_a_kernel=lambda x, y: torch.hinge_embedding_loss(x, y.sign(), 2.0, 0),
    gcd=lambda m, n: (m.gcd(n), n.lcm(n + 1)),
)
def test_matches_pytorch(call):
    assert_converts(call, *arguments(call, **TENSORS))


SIZES = torch.logspace(-12, 1.5, 150)
BOTH_SIGNS = torch.cat([SIZES, -SIZES])
FRACTIONS = torch.cat([torch.logspace(-30, -0.31, 60), 1 - torch.logspace(-7, -0.31, 30)])
DOMAINS = {
    **dict.fromkeys([torch.log1p, torch.expm1, torch.asinh, torch.reciprocal], BOTH_SIGNS),
    **dict.fromkeys([torch.erfc, special.erfcx], BOTH_SIGNS[BOTH_SIGNS.abs() < 8]),
    **dict.fromkeys([torch.i0, special.i0e, special.i1, special.i1e], BOTH_SIGNS),
    **dict.fromkeys([torch.erfinv, special.ndtri], torch.cat([FRACTIONS, tensor([0, 1, 2])])),
    **dict.fromkeys([torch.lgamma, torch.digamma], tensor([0, 1e-9, 0.3, 3, 1e9, -0.25, -3, -7.1])),
    **dict.fromkeys([torch.log, torch.rsqrt], torch.logspace(-30, 30, 8)),
    torch.acosh: 1 + BOTH_SIGNS,
}


@pytest.mark.parametrize("function", DOMAINS, ids=lambda function: function.__name__)
def test_small_results_are_as_accurate_as_large_ones(function, tmp_path):
    x, path = DOMAINS[function], tmp_path / "f.mlpackage"
    pippin.convert(Fn(lambda x: function(x)).eval(), (x,), path=path, precision="float32")
    torch.testing.assert_close(pippin.load(path)(x), function(x), rtol=2e-5, atol=0, equal_nan=True)


def test_logarithms_of_powers_are_whole():
    assert_converts(
        lambda x, y: (x.log2().long(), x.log2().ceil().long(), y.log10().long()),
        2.0 ** torch.arange(-20, 31),
        10.0 ** torch.arange(9),
    )


def test_avoids_forms_that_devices_get_wrong(tmp_path):
    module = Fn(lambda x: (2**x, x.log(), x.rsqrt(), x.reciprocal())).eval()
    pippin.convert(module, (torch.ones(2),), path=tmp_path / "f.mlpackage", precision="float32")
    operations = read(tmp_path / "f.mlpackage").functions["main"].block.operations
    assert [op.type for op in operations] == ["exp2", "log", "rsqrt", "real_div"]
    assert [op.operand("epsilon").array() for op in operations[1:3]] == [0, 0]


@each(
    poisson=lambda x: torch.poisson(x.abs()),
    generator=lambda x: x + torch.randn(9, generator=torch.Generator().manual_seed(0)),
)
def test_noise_that_core_ml_cannot_draw_is_refused(call):
    (refusal,) = pippin.explain(Fn(call).eval(), (TENSORS["x"],))
    assert "random numbers" in refusal.reason
    assert "as an input" in refusal.cure
