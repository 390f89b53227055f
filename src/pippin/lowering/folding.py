"""Constant folding: a call on constants alone is left to PyTorch, so it is exact for any op."""

import functools
from typing import Any

import sympy
import torch

from pippin.capture.trace.internals import OpOverload, pytree
from pippin.lowering.builder import Builder
from pippin.lowering.emitter import EAGER_SIZE
from pippin.lowering.shapes import MOST_GROWN_CONSTANT
from pippin.lowering.value import Value, is_static


def fold(b: Builder, op: Any, args: Any, kwargs: Any) -> Any:
    """The call's result as constants, or `NotImplemented` if it must wait for run time."""
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded in op.tags:
        return NotImplemented
    leaves = pytree.tree_leaves((args, kwargs))
    constants = [leaf for leaf in leaves if isinstance(leaf, Value)]
    if not all(constant.is_constant for constant in constants):
        return NotImplemented
    if any(isinstance(leaf, sympy.Basic) for leaf in leaves):
        return NotImplemented

    sources = pytree.tree_leaves((b.node.args, b.node.kwargs))
    dtypes = {
        leaf: source.meta["val"].dtype
        for leaf, source in zip(leaves, sources, strict=True)
        if isinstance(leaf, Value) and not op.is_view
    }

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        # bfloat16 is taken for a way to store weights: Core ML does not compute in it.
        if isinstance(leaf, Value):
            data = leaf.data()
            return data.to(argument(dtypes[leaf])) if leaf in dtypes else data
        return torch.float32 if leaf is torch.bfloat16 else leaf

    def compute() -> Any:
        real_args, real_kwargs = pytree.tree_map(argument, (args, kwargs))
        return op(*real_args, **real_kwargs)

    name = constants[0].operand.name if constants else ""
    sizes = [torch.Size(shape).numel() for _, shape in b.results if is_static(*shape)]
    if len(sizes) < len(b.results) or sum(sizes) <= EAGER_SIZE:
        return pytree.tree_map_only(torch.Tensor, lambda data: b.constant(data, name), compute())
    size_in = sum(torch.Size(constant.shape).numel() for constant in constants)
    if sum(sizes) > max(MOST_GROWN_CONSTANT, 2 * size_in):
        return NotImplemented
    if isinstance(b.node.meta["val"], torch.Tensor):
        return b.lazy(compute, b.result.dtype, b.result.shape, name)

    def compute_one(index: int) -> torch.Tensor:
        return compute()[index]

    return [
        b.lazy(functools.partial(compute_one, index), result.dtype, result.shape, name)
        for index, result in enumerate(b.results)
    ]
