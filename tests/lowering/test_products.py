import math

import pytest
import torch
from torch import linalg, nn, tensor
from torch.export import Dim

import pippin
from tests.support.calls import arguments, each
from tests.support.compare import Fn, assert_converts, rand

torch.manual_seed(0)
WEIGHT = rand(4, 3)
TENSORS = {
    "v": rand(4),
    "m": rand(3, 4),
    "x": rand(2, 3, 4),
    "n": torch.arange(6).view(2, 3) * 500,
    # The first needs its rows swapped.
    "a": torch.stack([tensor([[0.0, 2, 1], [1, 0, 3], [4, 1, 0]]), rand(3, 3) + 3 * torch.eye(3)]),
}


@each(
    vectors=lambda v, m, x: (v @ v, m @ v, v @ x.mT, v @ WEIGHT, v.outer(v)),
    integers=lambda n: (n @ n.T, nn.functional.linear(n, n, n[:, 0])),
    added=lambda m, x, v: (m.baddbmm(x @ x.mT, x, beta=2, alpha=-1), v[:3].addmv(m, v, alpha=3)),
    bilinear=lambda m, x, v: nn.functional.bilinear(m[:, :3], m, x, v[:2]),
    zeroth_power=lambda a: linalg.matrix_power(a, 0) + a,
    summed=lambda m, x: m.addbmm(x @ x.mT, x),
    unread_bias=lambda m: torch.addmm(m[:, :3] * math.nan, m, WEIGHT, beta=0),
    empty=lambda m: m[:, :0] @ m[:0],
    inverse=lambda a: (a.inverse(), linalg.det(a), *linalg.slogdet(a), linalg.matrix_power(a, -2)),
    singular=lambda a: (linalg.det(a * tensor([1, 0, 1])), linalg.inv_ex(a * 0).info),
    solve=lambda a, x: (
        linalg.solve(a, x),
        linalg.solve(a, x[..., 0]),
        linalg.solve(a, a, left=False),
    ),
    triangular=lambda a, x: linalg.solve_triangular(a[1], x, upper=True),
    cholesky=lambda a, x: x.cholesky_solve(linalg.cholesky(a @ a.mT)),
    distances=lambda m, x: (torch.cdist(x, m + 1), torch.cdist(x, m, p=1), torch.pdist(m)),
)
def test_matches_pytorch(call):
    assert_converts(call, *arguments(call, **TENSORS))


@pytest.mark.parametrize(
    ("equation", "shapes", "types"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)], ["matmul"]),
        ("bhqk,bhkd->bhqd", [(2, 3, 4, 6), (2, 3, 6, 5)], ["matmul"]),
        ("bsd,ed", [(2, 3, 4), (5, 4)], None),
        ("bsd,ed->bse", [(2, 3, 4), (5, 4)], ["matmul"]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)], ["reshape", "matmul", "reshape"]),
        ("...,r->...r", [(2, 5), (3,)], None),
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)], None),
        ("ij,ij->", [(3, 1), (3, 4)], None),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)], None),
        ("abcde,abcde->abcd", [(2, 2, 2, 2, 3)] * 2, None),
        ("ii->i", [(3, 3)], None),
    ],
)
def test_einsum(equation, shapes, types):
    def contract(*operands):
        return torch.einsum(equation, *operands)

    emitted = assert_converts(contract, *(rand(*shape) for shape in shapes))
    assert types is None or emitted == types


def test_einsum_with_flexible_sizes():
    def call(batch, length):
        return rand(batch, length, 2, 4), rand(batch, length, 2, 4)

    flexible = {0: Dim("batch", max=4), 1: Dim("length", max=8)}
    assert_converts(
        lambda q, k: torch.einsum("bqhd,bkhd->bhqk", q, k),
        *call(2, 3),
        others=[call(1, 1), call(4, 8)],
        dynamic_shapes=(flexible, flexible),
    )


def test_identity_of_flexible_size():
    assert_converts(
        lambda x: x @ x.T + torch.eye(x.shape[0]),
        rand(4, 2),
        others=[(rand(1, 2),), (rand(9, 2),)],
        dynamic_shapes=({0: Dim("rows", max=9)},),
    )


def test_tied_weights_are_stored_once(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(512, 64)

        def forward(self, ids):
            x, weight = self.table(ids), self.table.weight
            return x @ weight.T, torch.einsum("bsd,vd->bsv", x * 2, weight)

    path = tmp_path / "tied.mlpackage"
    pippin.convert(Tied().eval(), (tensor([[1, 2]]),), path=path, precision="float32")
    assert next(path.rglob("weight.bin")).stat().st_size < 1.1 * 512 * 64 * 4


def test_large_systems_are_refused():
    (refusal,) = pippin.explain(Fn(lambda a: a.inverse()).eval(), (torch.eye(65),))
    assert "65 columns" in refusal.reason
