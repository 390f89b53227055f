import pytest
import torch
from torch import tensor

import pippin
from tests.support.calls import arguments, each
from tests.support.compare import Fn, assert_converts

INT64 = torch.iinfo(torch.int64)
TENSORS = {
    "u": tensor([0, 1, 100, 200, 255, 44], dtype=torch.uint8),
    "i": tensor([-128, -100, -1, 0, 100, 127], dtype=torch.int8),
    "n": tensor([-70_000, -300, -1, 0, 300, 16_777_217]),
    "wide": tensor([-(2**31), 2**31 - 1, -2, 2**30, 12345, -(2**30) - 7]),
    "k": tensor([0, 1, 5, 3, 7, 2]),
    "x": tensor([-2.7, -0.5, 0.3, 1.001, 200.9, 1 + 2**-8]),
}


@each(
    uint8=lambda u: (u + u, u - 3, u * u, -u, ~u, u << 3, u**2, (u + 100) // 3, (u + 200).float()),
    int8=lambda i: (i + i, i.abs(), i * 3, i // -1, i >> 1, i[:, None] @ i[None]),
    promoted=lambda u, i: (u + i, u.sum(), u.cumsum(0, dtype=torch.uint8), u.short() * 300),
    compared=lambda u: (u == 300, u > -1, u - 1 < u, u > u.sum(), u[3] > u.sum(), u[3] > -1),
    operands_wrap_first=lambda u: (
        *(u.sum() < u, u.maximum(u.sum()), u.min(u.sum()), u.clamp(max=u.sum())),
        *(u // 300, u % 300, u.fmod(u.sum()), u.div(300, rounding_mode="trunc"), u / 300),
    ),
    narrowed=lambda n: (n.byte(), n.char(), n.short(), n.int(), n.bool()),
    reinterpreted=lambda u, i: (u.view(torch.int8), i.view(torch.uint8)),
    bitwise=lambda n, wide: (n & wide, n | wide, n ^ wide, ~wide, n & 255, n & 12, 5 | n, n & -4),
    shifts=lambda n, k, wide: (n << 3, k << k, 1 << k, wide >> k, wide >> 31, n >> 40),
    truncated=lambda x: (x.int().float(), x.long() * x, x.bool().float()),
    sentinels=lambda n: (n == INT64.max, n > INT64.min, n.clamp(0, INT64.max), n < 2**31),
    doubles=lambda x, n: (x.double() * n, x.double().sum()),
)
def test_matches_pytorch(call):
    assert_converts(call, *arguments(call, **TENSORS))


def test_uint8_images_only_move_and_widen():
    image = torch.arange(24, dtype=torch.uint8).view(2, 3, 4)
    types = assert_converts(lambda image: image.permute(2, 0, 1).flip(0) / 255, image)
    assert types == ["transpose", "reverse", "cast", "real_div"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_lossy_float_casts_round_as_pytorch_does(dtype):
    ties = 1 + torch.arange(32) / 512
    x = torch.cat([torch.randn(200) * 100, ties, -ties, tensor([0, 2 - 1e-7, 4 + 1e-6])])
    assert_converts(lambda x, rounded: x.to(dtype).float() == rounded, x, x.to(dtype).float())


def test_integers_stay_exact_in_half_precision():
    assert_converts(
        lambda n, x: (n * 3 // 7, n.cumsum(0), n.max(), n.clamp(min=0), n % 4099, x * 2),
        TENSORS["n"],
        TENSORS["x"],
        precision="float16",
    )


@each(
    factor=lambda k: k * 2**32,
    factors=lambda k: (k * 100_003 + 1) * 100_003 % 97,
    shift=lambda k: k << 40,
    sentinel=lambda k: k.masked_fill(k > 2, INT64.max).min(),
    bound=lambda k: k.clamp(min=2**40),
    result=lambda k: (k, torch.full((2,), 2**40)),
    cast=lambda k: k + tensor(1e12).long(),
    unsigned=lambda k: (k - 3).to(torch.uint32).long(),
)
def test_integers_that_cannot_fit_are_refused(call):
    (refusal,) = pippin.explain(Fn(call).eval(), (TENSORS["k"],))
    assert "does not fit int32" in refusal.reason


def test_a_double_that_cannot_fit_is_refused():
    (refusal,) = pippin.explain(Fn(lambda x: x.double() * 1e300).eval(), (TENSORS["x"],))
    assert "does not fit float32" in refusal.reason


@each(product=lambda k: k * k, shift=lambda k: 1 << k, cast=lambda k: (k * 1e5).long())
def test_an_overflow_that_depends_on_the_input_raises(call, tmp_path):
    path = tmp_path / "f.mlpackage"
    pippin.convert(Fn(call).eval(), (tensor([3, 4]),), path=path)
    with pytest.raises(pippin.PippinError, match="does not fit"):
        pippin.load(path, backend="portable")(tensor([40, 100_000]))


def test_an_overflow_on_integers_of_an_ordinary_size_is_refused(tmp_path):
    with pytest.raises(pippin.Mismatch, match="integers have 32 bits"):
        pippin.convert(
            Fn(lambda k: (k * 1e6).long()).eval(), (tensor([3, 4]),), path=tmp_path / "f.mlpackage"
        )
