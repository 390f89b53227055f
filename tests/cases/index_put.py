"""Every form of `index_put`, at a fixed and at a flexible batch size."""

import torch
from torch import tensor

from tests.cases.registry import Case, case, dynamic_batch
from tests.support.compare import Fn, rand

INDEX_PUT = "ExecuTorch's Core ML partitioner: index_put forms and what coremltools does with each"


def _put(x, indices, values, accumulate=False):
    """index_put where None stands for a whole dim. Unlike x[...] = v it keeps 0-d indices as
    tensors.
    """
    return torch.ops.aten.index_put(x, indices, values, accumulate)


@case(INDEX_PUT)
def index_put_one_entry():
    """A one-entry index next to a slice converts and has to stay right."""
    return Case(
        Fn(lambda x, i, v: _put(x, [None, i], v)),
        (rand(3, 4), tensor([2]), rand(3, 1)),
        other_inputs=[(rand(3, 4), tensor([-1]), rand(3, 1))],
    )


@case(INDEX_PUT)
def index_put_one_entry_dynamic():
    """A one-entry index next to a slice failed once the batch size was flexible."""
    return dynamic_batch(index_put_one_entry(), 0, 2)


@case(INDEX_PUT)
def index_put_cache_position():
    """Writing one position of a rank-4 cache converts and has to stay right."""
    return Case(
        Fn(lambda cache, pos, k: _put(cache, [None, None, pos], k)),
        (rand(3, 2, 6, 4), tensor([4]), rand(3, 2, 1, 4)),
        other_inputs=[(rand(3, 2, 6, 4), tensor([0]), rand(3, 2, 1, 4))],
    )


@case(INDEX_PUT)
def index_put_cache_position_dynamic():
    """Writing one cache position failed with a flexible batch: a symbolic size was taken for a
    constant.
    """
    return dynamic_batch(index_put_cache_position(), 0, 2)


@case(INDEX_PUT)
def index_put_two_entries():
    """An index of more than one entry next to a slice failed with a rank mismatch."""
    return Case(
        Fn(lambda x, i, v: _put(x, [None, i], v)),
        (rand(3, 4), tensor([0, 2]), rand(3, 2)),
        other_inputs=[(rand(3, 4), tensor([-1, 1]), rand(3, 2))],
    )


@case(INDEX_PUT)
def index_put_two_entries_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_two_entries(), 0, 2)


@case(INDEX_PUT)
def index_put_accumulate():
    """accumulate=True next to a slice was not implemented."""
    return Case(
        Fn(lambda x, i, v: _put(x, [None, i], v, accumulate=True)),
        (rand(3, 5), tensor([1, 4, 1]), rand(3, 3)),
        other_inputs=[(rand(3, 5), tensor([2, 2, 2]), rand(3, 3))],
    )


@case(INDEX_PUT)
def index_put_accumulate_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_accumulate(), 0, 2)


@case(INDEX_PUT)
def index_put_into_bool():
    """Writing into a bool tensor next to a slice failed below iOS 18."""
    return Case(
        Fn(lambda x, i, v: _put(x, [None, i], v)),
        (rand(3, 4) > 0, tensor([1]), tensor([[True], [False], [True]])),
        other_inputs=[(rand(3, 4) > 0, tensor([3]), tensor([[False], [True], [False]]))],
    )


@case(INDEX_PUT)
def index_put_into_bool_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_into_bool(), 0, 2)


@case(INDEX_PUT)
def index_put_mask_beside_slice():
    """A bool index next to a slice failed."""
    return Case(
        Fn(lambda x, mask, v: _put(x, [None, mask], v)),
        (rand(3, 4), tensor([True, False, False, True]), rand(3, 1)),
        other_inputs=[(rand(3, 4), tensor([False, True, True, True]), rand(3, 1))],
    )


@case(INDEX_PUT)
def index_put_mask_beside_slice_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_mask_beside_slice(), 0, 2)


@case(INDEX_PUT)
def index_put_mask_beside_index():
    """A bool index next to an integer index failed."""
    return Case(
        Fn(lambda x, mask, j, v: _put(x, [mask, j], v)),
        (rand(3, 4), tensor([True, False, True]), tensor([2]), rand(1)),
        other_inputs=[(rand(3, 4), tensor([False, True, False]), tensor([0]), rand(1))],
    )


@case(INDEX_PUT)
def index_put_mask_beside_index_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_mask_beside_index(), 0, 1)


@case(INDEX_PUT)
def index_put_mask_and_index_paired():
    """A bool index whose true entries pair up with an integer index failed."""
    return Case(
        Fn(lambda x, mask, j, v: _put(x, [None, mask, j], v)),
        (rand(3, 4, 5), tensor([True, False, True, False]), tensor([4, 1]), rand(3, 2)),
        other_inputs=[
            (rand(3, 4, 5), tensor([False, False, True, True]), tensor([0, 0]), rand(3, 2))
        ],
    )


@case(INDEX_PUT)
def index_put_mask_and_index_paired_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_mask_and_index_paired(), 0, 3)


@case(INDEX_PUT)
def index_put_mask_alone():
    """A bool mask as the only index converts and has to stay right."""
    return Case(
        Fn(lambda x, mask, v: _put(x, [mask], v.sum())),
        (rand(3, 4), rand(3, 4) > 0, rand(1)),
        other_inputs=[(rand(3, 4), torch.zeros(3, 4, dtype=torch.bool), rand(1))],
    )


@case(INDEX_PUT)
def index_put_mask_alone_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_mask_alone(), 0, 1)


@case(INDEX_PUT)
def index_put_indices_same_shape():
    """Index tensors of one shape, with no slice, convert and have to stay right."""
    return Case(
        Fn(lambda x, i, j, v: _put(x, [i, j], v)),
        (rand(3, 4), tensor([0, -1]), tensor([3, 1]), rand(2)),
        other_inputs=[(rand(3, 4), tensor([-1, 0]), tensor([0, -2]), rand(2))],
    )


@case(INDEX_PUT)
def index_put_indices_same_shape_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_indices_same_shape(), 0)


@case(INDEX_PUT)
def index_put_indices_broadcast():
    """Index tensors that broadcast against each other failed."""
    return Case(
        Fn(lambda x, i, j, v: _put(x, [i, j], v)),
        (rand(3, 5), tensor([[0], [2]]), tensor([4, 0, 1]), rand(2, 3)),
        other_inputs=[(rand(3, 5), tensor([[-1], [1]]), tensor([2, 3, 0]), rand(2, 3))],
    )


@case(INDEX_PUT)
def index_put_indices_broadcast_dynamic():
    """The form above with a batch size known only at run time."""
    built = dynamic_batch(index_put_indices_broadcast(), 0)
    built.other_inputs[0] = (
        rand(2, 5),
        tensor([[1], [0]]),
        tensor([1, 4, 2]),
        rand(2, 3),
    )  # needs two rows
    return built


@case(INDEX_PUT)
def index_put_0d_index():
    """With a 0-d index next to a slice, values that vary before the index landed in the wrong
    place.
    """
    return Case(
        Fn(lambda x, i, v: _put(x, [None, i], v)),
        (rand(3, 3, 3), tensor(1), rand(3, 3)),
        other_inputs=[(rand(3, 3, 3), tensor(-1), rand(3, 3))],
    )


@case(INDEX_PUT)
def index_put_0d_index_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_0d_index(), 0, 2)


@case(INDEX_PUT)
def index_put_0d_index_trailing_values():
    """A 0-d index with values that vary only after it converts and has to stay right."""
    return Case(
        Fn(lambda x, i, v: _put(x, [None, i], v)),
        (rand(3, 4, 5), tensor(2), rand(5)),
        other_inputs=[(rand(3, 4, 5), tensor(0), rand(5))],
    )


@case(INDEX_PUT)
def index_put_0d_index_trailing_values_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_0d_index_trailing_values(), 0)


@case(INDEX_PUT)
def index_put_adjacent_indices():
    """With two indices after a slice, values that vary before them landed in the wrong place."""
    return Case(
        Fn(lambda x, i, j, v: _put(x, [None, i, j], v)),
        (rand(3, 3, 3, 3), tensor([1]), tensor([2]), rand(3, 1, 3)),
        other_inputs=[(rand(3, 3, 3, 3), tensor([0]), tensor([-2]), rand(3, 1, 3))],
    )


@case(INDEX_PUT)
def index_put_adjacent_indices_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_adjacent_indices(), 0, 3)


@case(INDEX_PUT)
def index_put_separated_indices():
    """With two indices on either side of a slice, the written part was laid out unlike
    PyTorch's.
    """
    return Case(
        Fn(lambda x, i, j, v: _put(x, [None, i, None, j], v[None])),
        (rand(3, 2, 3, 4), tensor([1]), tensor([2]), rand(3, 3)),
        other_inputs=[(rand(3, 2, 3, 4), tensor([0]), tensor([3]), rand(3, 3))],
    )


@case(INDEX_PUT)
def index_put_separated_indices_dynamic():
    """The form above with a batch size known only at run time."""
    return dynamic_batch(index_put_separated_indices(), 0, 3)
