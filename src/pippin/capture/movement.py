"""The ATen ops that only move data, by what they do with it."""

import torch

aten = torch.ops.aten

COPIES = {aten.contiguous, aten.clone, aten.alias, aten.detach}
CASTS = {aten.to, aten._to_copy, aten.type_as}
# These keep the order of the elements.
RESHAPES = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.view_as, aten.reshape_as, aten.ravel),
    *(aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
}
# Each is its own inverse.
TRANSPOSES = {aten.transpose, aten.swapaxes, aten.swapdims, aten.t, aten.mT, aten.numpy_T}
SPLITS = {aten.split, aten.split_with_sizes, aten.chunk}
# These replace part of their first operand, unless they are told to accumulate.
OVERWRITES = {
    aten.slice_scatter,
    aten.select_scatter,
    aten.index_put,
    aten.index_copy,
    aten.scatter,
}
GATHERS = {aten.index, aten.index_select, aten.gather}
# Each element of the result is an element of an operand.
REARRANGEMENTS = {
    *(*COPIES, *RESHAPES, *TRANSPOSES, *SPLITS, *GATHERS),
    *(aten.permute, aten.cat, aten.concat, aten.stack, aten.roll, aten.flip, aten.repeat),
}
# These read only the shape and dtype of their first operand.
SHAPE_READERS = {
    *(aten.sym_size, aten.sym_numel, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.empty_like, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
    *(aten.rand_like, aten.randn_like, aten.randint_like),
}
# These read only the shape and dtype of their second.
IMITATORS = {aten.type_as, aten.to, aten.expand_as, aten.view_as, aten.reshape_as}
