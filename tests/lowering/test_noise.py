"""Noise becomes Core ML's own, with PyTorch's distribution, and is verified with it fixed."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pippin
from pippin.lowering.ops import random as lowerings
from pippin.lowering.registry import LOWERINGS, Lowering
from tests.support.calls import each
from tests.support.compare import assert_converts, rand

COUNT = 4000


@each(
    normal=lambda x: torch.normal(x, 3.0) + torch.empty_like(x).normal_(1, 2),
    two_alike=lambda x: torch.randn_like(x) - torch.randn(COUNT),
    uniform=lambda x: x.clone().uniform_(-2, 5) * torch.rand_like(x),
    bernoulli=lambda x: (x * 0.6).bernoulli() + x.clone().bernoulli_(0.8) * 2,
    integers=lambda x: torch.randint(-2, 3, x.shape) + torch.randint_like(x, 2),
    permutation=lambda x: torch.randperm(COUNT).diff().abs() / COUNT,
    exponential=lambda x: x.clone().exponential_(3) + x.clone().log_normal_(0, 0.5),
    geometric=lambda x: x.clone().geometric_(0.3),
    cauchy=lambda x: x.clone().cauchy_(1, 2),
    choice=lambda x: (x[:, None] * torch.tensor([1, 0, 2, 5])).multinomial(2)[:, 1],
    replacement=lambda x: (x[:4] * torch.tensor([1, 0, 2, 5])).multinomial(COUNT, True),
    gumbel=lambda x: nn.functional.gumbel_softmax(x[:, None] * torch.arange(3))[:, 0],
)
def test_the_distribution_is_pytorchs(call, tmp_path):
    x = torch.full((COUNT,), 0.5)
    pippin.convert(call, x, path=tmp_path / "m.mlpackage", precision="float32")
    package = pippin.load(tmp_path / "m.mlpackage")
    torch.manual_seed(0)
    got, wanted = package(x), call(x)
    assert got.dtype == wanted.dtype and not torch.equal(got, package(x))
    # Kolmogorov and Smirnov's distance, which is this large by chance once in a thousand.
    below = ((each[:, None] <= wanted[::10]).float().mean(0) for each in (got, wanted))
    assert (next(below) - next(below)).abs().max() < 1.95 * (2 / COUNT) ** 0.5


def sampler(x):
    torch.rand_like(x)
    return x + torch.randn_like(x.T).T * x.exp() + torch.rand(())


def test_verification_fixes_the_noise_and_so_finds_a_fault(tmp_path, monkeypatch):
    path, options = tmp_path / "m.mlpackage", {"dynamic_shapes": ({0: Dim("n", max=8)},)}
    assert pippin.convert(sampler, rand(3, 4), path=path, **options).verification.matches
    assert pippin.verify(path, sampler, rand(3, 4)).matches

    halved = Lowering(lambda b, size: lowerings.draw(b, size) * 0.5, False, False)
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.randn.default, halved)
    with pytest.raises(pippin.Mismatch):
        pippin.convert(sampler, rand(3, 4), path=path)


def test_a_draw_that_nothing_uses_is_ignored():
    def function(x):
        return (x + torch.zeros_like(torch.randn(3)), torch.poisson(x.abs()))[0]

    assert not any(op.startswith("random") for op in assert_converts(function, rand(3)))


def test_noise_that_is_drawn_once_is_kept(tmp_path):
    class Fixed(nn.Module):
        noise = None

        def forward(self, x):
            self.noise = torch.randn_like(x) if self.noise is None else self.noise
            return x + self.noise

    pippin.convert(Fixed().eval(), rand(8), path=tmp_path / "m.mlpackage", precision="float32")
    package = pippin.load(tmp_path / "m.mlpackage")
    first = package(torch.zeros(8))
    assert first.any() and torch.allclose(first, package(torch.zeros(8)), atol=1e-5)


def test_noise_in_a_partitioned_package(tmp_path):
    def function(x):
        return torch.linalg.svdvals(x) + torch.randn(2) + torch.poisson(x.abs() + 9)

    report = pippin.convert(function, rand(2, 2), path=tmp_path / "m.mlpackage", fallback=True)
    assert report.verification.matches
