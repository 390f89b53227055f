import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.export import Dim

import pippin
from tests.support.compare import Fn, assert_converts, rand
from tests.support.tables import assert_all_convert

BATCH = Dim("batch", min=1, max=6)


def put(x, indices, values, accumulate=False):
    return torch.ops.aten.index_put(x, indices, values, accumulate)


def written(x, where, values):
    x = x.clone()
    x[where] = values
    return x


def call(batch):
    """Data; indices that may be negative; distinct indices that are not; a mask of axis 1."""
    return (
        rand(batch, 4, 5),
        torch.randint(-4, 4, (3,)),
        torch.randperm(4)[:3],
        torch.randperm(4) < torch.randint(1, 5, ()),
    )


ALL = slice(None)
READS = {
    "one_axis": lambda x, i, j, m: x[:, i],
    "adjoining": lambda x, i, j, m: x[:, i, j],
    "broadcast": lambda x, i, j, m: x[:, i[:, None], j],
    "apart": lambda x, i, j, m: x.permute(1, 0, 2)[i, :, j],
    "rank_0": lambda x, i, j, m: torch.ops.aten.index(x, [None, i[0]]),
    "rank_0_of_rank_5": lambda x, i, j, m: torch.ops.aten.index(x[None, None], [None] * 3 + [i[0]]),
    "each_row": lambda x, i, j, m: x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)],
    "constant": lambda x, i, j, m: x[:, [3, -1, 0]],
    "constant_on_flexible_axis": lambda x, i, j, m: x[[-1, 0]],
    "constant_mask": lambda x, i, j, m: x[:, tensor([True, False, True, True])],
    "bools": lambda x, i, j, m: (x > 0)[:, i],
    "index_select": lambda x, i, j, m: x.index_select(-1, j),
    "gather": lambda x, i, j, m: x.gather(2, x.argsort(1)[:, :2]),
    "gather_expanded": lambda x, i, j, m: x.gather(1, j[:, None].expand(x.shape[0], 3, 5)),
    "take": lambda x, i, j, m: x.take(i),
    "take_along_dim": lambda x, i, j, m: x[0].take_along_dim(j[:, None], 0),
    "embedding": lambda x, i, j, m: F.embedding(j, x[0]),
    "one_hot": lambda x, i, j, m: F.one_hot(j, 6),
}
WRITES = {
    "number": lambda x, i, j, m: written(x, (ALL, i), 2.0),
    "apart": lambda x, i, j, m: put(x.permute(1, 0, 2), [j, None, i], x[:, :3, 0].T),
    "accumulate": lambda x, i, j, m: put(x, [None, i, i], x[:, :3, 1], True),
    "constant": lambda x, i, j, m: written(x, (ALL, [1, 2]), x[:, :2] * 2),
    "mask": lambda x, i, j, m: written(x, x > 0, -1.0),
    "mask_read_and_written": lambda x, i, j, m: written(x, x > 0, x[x > 0].log() * 2),
    "rows_read_and_written": lambda x, i, j, m: written(x, (ALL, m), x[:, m].relu() + x[0, 0]),
    "mask_of_rows": lambda x, i, j, m: written(x, (ALL, m), x[:, :1]),
    "mask_accumulates": lambda x, i, j, m: put(x, [None, m], x[:, :1], True),
    "mask_beside_index": lambda x, i, j, m: put(x, [None, m, i[:1]], x[:, 0, :1]),
    "two_masks": lambda x, i, j, m: put(x[..., :4], [None, m, m.flip(0)], x[:, 0, :1]),
    "mask_of_two": lambda x, i, j, m: put(x, [None, x[0, :, 0].argsort() < 2], x[:, :2] + 1),
    "scatter": lambda x, i, j, m: x.scatter(2, x.argsort(2)[..., :2], x * 2),
    "scatter_part": lambda x, i, j, m: x.scatter(1, j[None, :, None], 7),
    "scatter_add": lambda x, i, j, m: x.scatter_add(2, (x > 0).long(), x),
    "index_add": lambda x, i, j, m: x.index_add(1, i.abs() % 4, x[:, :3], alpha=2),
    "index_copy": lambda x, i, j, m: x.index_copy(2, j, x[..., 2:]),
    "index_fill": lambda x, i, j, m: (x > 0).index_fill(1, i, True),
    "put": lambda x, i, j, m: x.put(i, x[0, 0, :3], accumulate=True),
    "masked_scatter": lambda x, i, j, m: x.masked_scatter(m[:, None], x * 3),
} | {
    f"{reduce}_{keeps}": lambda x, i, j, m, reduce=reduce, keeps=keeps: x.scatter_reduce(
        2, (x > 0).long(), x + 1, reduce, include_self=keeps
    )
    for reduce in ("sum", "prod", "mean", "amax", "amin")
    for keeps in (True, False)
}
SORTS = {
    "sort": lambda x, i, j, m: x.sort(1, descending=True),
    "stable": lambda x, i, j, m: x.round().sort(dim=2, stable=True, descending=True),
    "stable_flexible": lambda x, i, j, m: (x > 0).int().argsort(dim=0, stable=True),
    "topk": lambda x, i, j, m: x.topk(2, largest=False),
    "topk_flexible": lambda x, i, j, m: x.flatten().topk(x.shape[0])[0],
    "kthvalue": lambda x, i, j, m: x.kthvalue(2, 1),
    "median": lambda x, i, j, m: (x.median(), *x.median(0)),
    "median_of_nan": lambda x, i, j, m: (x.sqrt().median(1)[0], x.sqrt().nanmedian(1)[0]),
    "mode": lambda x, i, j, m: x.round().mode(2),
    "searchsorted": lambda x, i, j, m: torch.searchsorted(x.sort()[0], x.flip(1), right=True),
    "bucketize": lambda x, i, j, m: torch.bucketize(x, torch.arange(-150, 150) / 64),
    "histc": lambda x, i, j, m: (x.histc(4, -1, 1), x.histc(3)),
    "nonzero_static": lambda x, i, j, m: torch.nonzero_static(x > 1, size=7),
    "repeat_interleave": lambda x, i, j, m: x.repeat_interleave(2, 0),
} | {
    f"embedding_bag_{mode}": lambda x, i, j, m, mode=mode: F.embedding_bag(
        torch.cat([j, i.abs() % 4]), x[0], tensor([0, 2, 2]), mode=mode, padding_idx=1
    )
    for mode in ("sum", "mean", "max")
}
SIZED_BY_DATA = {
    "mask": lambda x, i, j, m: x[x > 0],
    "mask_of_rows": lambda x, i, j, m: x[:, m].sum(1),
    "nonzero": lambda x, i, j, m: (x > 1).nonzero(),
    "where": lambda x, i, j, m: torch.where(x > 1),
    "masked_select": lambda x, i, j, m: x.masked_select(m[:, None]),
    "nothing_selected": lambda x, i, j, m: torch.cat([x[x > 9], x[0, 0]]),
    "written_back": lambda x, i, j, m: written(x, x > 0, x[x > 0].flip(0)),
    "nothing_written": lambda x, i, j, m: written(x, x > 9, x[x > 9].cumsum(0)),
    "unique": lambda x, i, j, m: x.round().unique(return_inverse=True, return_counts=True),
    "unique_rows": lambda x, i, j, m: (x[..., :2] > 0).unique(dim=1, return_inverse=True),
    "unique_consecutive": lambda x, i, j, m: x.round().unique_consecutive(return_counts=True),
    "repeat_interleave": lambda x, i, j, m: x[:, :3].repeat_interleave(j, 1),
    "bincount": lambda x, i, j, m: j.bincount(minlength=2),
    "slice_to_item": lambda x, i, j, m: x[:, : j.max().item()],
}


@pytest.mark.parametrize("flexible", [False, True], ids=["fixed", "flexible"])
@pytest.mark.parametrize(
    "table",
    [READS, WRITES, SORTS, SIZED_BY_DATA],
    ids=["reads", "writes", "sorts", "sized_by_data"],
)
def test_matches_eager(table, flexible):
    torch.manual_seed(0)
    op_types = assert_all_convert(
        table,
        *call(3),
        others=[call(batch) for batch in ((1, 6) if flexible else (3, 3))],
        dynamic_shapes=({0: BATCH}, None, None, None) if flexible else None,
        target="ios18" if flexible else "ios17",
    )
    assert ("non_zero" in op_types) == (table is SIZED_BY_DATA)


def test_indices_that_cannot_be_negative_are_not_wrapped():
    op_types = assert_converts(lambda x: x[x[:, 0].argsort()], rand(4, 3))
    assert "select" not in op_types


def test_evenly_spaced_constant_indices_are_a_slice():
    assert assert_converts(lambda x: x[:, [1, 3, 5]], rand(2, 6)) == ["slice_by_index"]


def test_a_stable_sort_too_long_for_its_keys_is_refused():
    (refusal,) = pippin.explain(Fn(lambda x: x.argsort(stable=True)).eval(), (rand(50000),))
    assert "stable=False" in refusal.cure


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_mixture_of_experts(implementation, tokens):
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    torch.manual_seed(0)
    config = MixtralConfig(hidden_size=8, intermediate_size=16, num_local_experts=4)
    config._experts_implementation = implementation
    block = MixtralSparseMoeBlock(config)
    for weight in block.parameters():
        torch.nn.init.normal_(weight)
    flexible = ({1: Dim("tokens", min=1, max=8)},) if tokens > 1 else None
    op_types = assert_converts(
        block, rand(1, tokens, 8), others=[(rand(1, 1, 8),)], dynamic_shapes=flexible
    )
    assert "non_zero" not in op_types
