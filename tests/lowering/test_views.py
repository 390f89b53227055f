import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import pippin
from tests.support.compare import Fn, assert_converts, rand
from tests.support.tables import assert_all_convert


def changed(x, change):
    x = x.clone()
    change(x)
    return x


def swap(x):
    return x.transpose(1, 2)


VIEWS = {
    "slices": lambda x: (x[:, 1:-1, ::2], x[-1], x[:, -2:][:, 1], x[::2], x.narrow(2, -2, 2)),
    "roll": lambda x: (x.roll((1, -2), (0, 2)), x.roll(7)),
    "triangles": lambda x: (x.tril(), x.triu(1), (x > 0).tril(-1), x[:, 0].triu(-1)),
    "diagonals": lambda x: (x.diagonal(1, 1, 2), x.diagonal(0, 2, 0), x[0].diag_embed(-1, 0, 2)),
    "unfold": lambda x: (x.unfold(2, 3, 2), x.unfold(1, 2, 2)),
    "as_strided": lambda x: (x * 2).as_strided((x.shape[0], 3), (24, 5), 1),
    "im2col": lambda x: F.unfold(x[:, None], (2, 3), padding=(1, 0), stride=(1, 2), dilation=2),
    "col2im": lambda x: F.fold(x, (3, 2), 2, padding=(0, 1)),
    "pixel_shuffle": lambda x: (
        F.pixel_shuffle(x[..., None], 2),
        F.pixel_shuffle(x[..., None] > 0, 2),
    ),
    "pixel_unshuffle": lambda x: (F.pixel_unshuffle(x[:, None], 2), F.pixel_unshuffle(x, 2)),
    "joins": lambda x: (torch.stack([x, x > 0], 1), *x.split([1, 3], 1), x.repeat(2, 1, 2)),
    "view_of_constant": lambda x: x + torch.arange(24.0).view(6, 4).T.contiguous().view(-1, 4, 6),
}
WRITES = {
    "slice": lambda x: changed(x, lambda y: y[:, 1:3].mul_(2)),
    "nested": lambda x: changed(x, lambda y: y[-1, :, 2:5].copy_(x[0, :, :1])),
    "strided": lambda x: changed(x, lambda y: y[::2, :, 1::2].zero_()),
    "bools": lambda x: changed(x > 0, lambda y: y[0, 1].fill_(True)),
    "diagonal": lambda x: changed(x, lambda y: y.diagonal(1, 1, 2).add_(1)),
    "transposed": lambda x: changed(x, lambda y: swap(y)[:, 0].neg_()),
    "split": lambda x: changed(x, lambda y: y.split([1, 3], 1)[1].exp_()),
    "unfolded": lambda x: changed(x, lambda y: y[0].unfold(1, 2, 2)[:, :, 0].neg_()),
    "one_of_the_copies": lambda x: changed(x, lambda y: y.expand(3, -1, -1, -1)[1].add_(1)),
    "one_of_overlapping_windows": lambda x: changed(x, lambda y: y.unfold(2, 3, 1)[:, :, 1].neg_()),
    "as_strided": lambda x: changed(x, lambda y: y.as_strided((3,), (7,), 2).fill_(5)),
}
HIGH_RANK = {
    "transpose": lambda x: x.view(-1, 2, 2, 2, 3, 1).permute(4, 2, 0, 5, 3, 1).flatten(2),
    "reversed_axes": lambda x: six(x).permute(5, 4, 3, 2, 1, 0).flatten(1),
    "broadcast": lambda x: (six(x)[:, :1, :, :1, :, :1] * six(x)[:1, :, :1, :, :1]).flatten(1),
    "where": lambda x: torch.where(six(x) > 0, six(x).exp(), x[0, 0, :2]).flatten(1),
    "reductions": lambda x: (six(x).sum((1, 3, 5)), six(x).argmax(2), six(x).amax(0)),
    "along_axis": lambda x: six(x).softmax(3).cumsum(1).sort(4)[0].flip(2, 5).flatten(1),
    "slices": lambda x: changed(six(x), lambda y: y[:, 1:, :, 0, ::2].add_(1)).flatten(1),
    "joins": lambda x: torch.stack(torch.cat([six(x), -six(x)], 4).chunk(2, 4), 2).flatten(1),
    "repeat": lambda x: six(x).repeat(2, 2, 2, 2, 2, 2).flatten(1),
    "matmul": lambda x: (six(x) @ six(x)[:, :1].mT).flatten(1),
    "linear": lambda x: F.linear(six(x), torch.eye(2) * 3, torch.ones(2)).flatten(1),
    "layer_norm": lambda x: F.layer_norm(six(x), (3, 2), torch.ones(3, 2) * 2).flatten(1),
    "pad": lambda x: F.pad(six(x), (1, 0, 0, 0, 0, 2)).flatten(1),
    "index": lambda x: six(x)[:, :, (x[0, :2, :2] > 0).long()].flatten(1),
    "zeros": lambda x: [torch.zeros_like(six(x)).flatten(axis) for axis in (0, 0, 1)],
}
EMPTY = {
    "joined": lambda x: torch.cat([x[:, :0], x, torch.empty(0)], 1),
    "summed": lambda x: x[:, 2:2].sum(1),
    "product": lambda x: x[..., :0] @ torch.ones(0, 3) + 1,
    "written": lambda x: changed(x, lambda y: y[:, 4:].add_(1)),
    "split": lambda x: torch.cat(x.split([0, 4], 1)[::-1], 1),
}


def six(x):
    return torch.cat([x, x * 2], 2).view(-1, 2, 2, 2, 3, 2)


@pytest.mark.parametrize("flexible", [False, True], ids=["fixed", "flexible"])
@pytest.mark.parametrize(
    "table", [VIEWS, WRITES, HIGH_RANK, EMPTY], ids=["views", "writes", "high_rank", "empty"]
)
def test_matches_eager(table, flexible):
    torch.manual_seed(0)
    options = {
        "others": [(rand(1, 4, 6),), (rand(4, 4, 6),)],
        "dynamic_shapes": ({0: Dim("batch", min=1, max=4)},),
    }
    assert_all_convert(table, rand(3, 4, 6), **options if flexible else {"target": "ios17"})


def test_several_flexible_axes_down_to_size_one():
    table = {
        "patches": lambda x: F.fold(F.unfold(x[:, None], 3, padding=1), x.shape[1:], 3, padding=1),
        "diagonal": lambda x: x.diagonal(1, 1, 2).sum(-1),
        "repeats": lambda x: (x.repeat_interleave(x.shape[1], 2), x.repeat(1, x.shape[0], 2)),
        "product_of_nothing": lambda x: x[:, 1:].mT @ x[:, 1:],
        "no_copies": lambda x: x[:, :1].expand(-1, x.shape[1] - 1, -1).sum(1),
        "stack_of_nothing": lambda x: torch.stack([x[:, 1:], x[:, :-1]]).sum((0, 2)),
        "flat_nothing": lambda x: x[:, 1:, 1:].flatten(1).sum(1),
    }
    assert_all_convert(
        table,
        rand(2, 5, 7),
        others=[(rand(1, 1, 1),), (rand(3, 2, 1),), (rand(1, 9, 4),)],
        dynamic_shapes=({axis: Dim(f"size{axis}", min=1, max=9) for axis in range(3)},),
    )


def test_an_update_within_an_update_is_one_op():
    def write(cache, new):
        return changed(cache, lambda y: y[1, :, 2:4].copy_(new))

    assert assert_converts(write, rand(2, 3, 8), rand(3, 2)) == ["reshape", "slice_update"]


def test_a_slice_within_one_part_of_a_join_skips_the_join():
    op_types = assert_converts(lambda x, y: torch.cat([x, y])[4:].exp(), rand(3), rand(4))
    assert "concat" not in op_types


def test_bounds_counted_from_the_end_compute_no_sizes():
    op_types = assert_converts(
        lambda x: (x[:, -1], x[:, 1:-1]),
        rand(2, 6),
        others=[(rand(2, 4),)],
        dynamic_shapes=({1: Dim("length", min=4, max=8)},),
    )
    assert op_types == ["slice_by_index", "reshape", "slice_by_index"]


def test_a_slice_that_is_empty_at_some_sizes_never_reaches_concat():
    op_types = assert_converts(
        lambda x: torch.cat([torch.ones(2, 1), x[:, :-1].exp()], 1),
        rand(2, 4),
        others=[(rand(2, 1),), (rand(2, 2),)],
        dynamic_shapes=({1: Dim("length", min=1, max=8)},),
    )
    assert "slice_update" in op_types


def test_a_number_of_chunks_that_depends_on_a_size_is_refused():
    last = Fn(lambda x: x.chunk(2)[-1] + 1).eval()
    (refusal,) = pippin.explain(last, (rand(4),), dynamic_shapes=({0: Dim("n", min=1, max=8)},))
    assert "fewer than 2 pieces" in refusal.reason


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x: x.view(1, 2, 1, 2, 1, 2), (8,), "rank 6"),
        (lambda x: x.sum(), (2, 1, 2, 1, 2, 1), "rank 6"),
        (lambda x: x[1:].as_strided((2,), (1,), 0), (3,), "outside the tensor"),
    ],
)
def test_refusals(function, shape, reason):
    (refusal,) = pippin.explain(Fn(function).eval(), (rand(*shape),))
    assert reason in refusal.reason


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.unfold(1, 3, 1).transpose(0, 2).add_(1),
        lambda y: y.expand(3, -1, -1).index_put_((torch.tensor([0]),), torch.tensor(1.0)),
    ],
)
def test_a_write_to_entries_that_share_memory_is_refused(write):
    (refusal,) = pippin.explain(Fn(lambda x: changed(x, write)).eval(), (rand(4, 6),))
    assert "share memory" in refusal.reason


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_a_split_into_many_pieces(precision):
    def join(x):
        return torch.cat([piece.flip(1).tanh() for piece in (x * 2).split(3, 1)], 1)

    assert "split" in assert_converts(join, torch.randn(2, 200), precision=precision)
