"""PyTorch's OpInfo samples, as modules to convert."""

import io
import random
import warnings
from contextlib import redirect_stderr

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tests.support.zoo import tensors

# The results of these are whatever was in memory.
OPS = {op.full_name: op for op in op_db if not op.has_nondeterministic_output}
MOST_ELEMENTS = 50_000


class Calls(nn.Module):
    """Calls an op on several samples, so that one export serves them all.

    Every tensor is an input, or with `weights` the first of each sample: a call on constants
    alone would be folded by PyTorch, and prove nothing.
    """

    def __init__(self, op, samples, weights=False):
        super().__init__()
        self.op = op
        inputs = []

        def as_input(tensor):
            inputs.append(_dense(tensor))
            return _Input

        def marked(item, mark):
            return pytree.tree_map_only(torch.Tensor, mark, item, _is_size)

        rest = _dense if weights else as_input
        calls = [
            (marked(sample.input, as_input), *marked((sample.args, sample.kwargs), rest))
            for sample in samples
        ]
        self.leaves, self.layout = pytree.tree_flatten(calls, _is_size)
        self.inputs = tuple(inputs)

    def forward(self, *inputs):
        given = iter(inputs)
        leaves = [next(given) if leaf is _Input else leaf for leaf in self.leaves]
        calls = pytree.tree_unflatten(leaves, self.layout)
        return [tensors(self.op(first, *args, **kwargs)) for first, args, kwargs in calls]

    def expected(self, inputs):
        with torch.no_grad():
            return self(*(tensor.clone() for tensor in inputs))


class _Input:
    """Marks the place of an input among the arguments."""


def _is_size(item):
    return type(item) is torch.Size


def _dense(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def samples(op, dtype, count, seed=0):
    """A seeded choice among the samples that run in eager PyTorch and give a tensor."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        candidates = list(op.sample_inputs("cpu", dtype))
        random.Random(seed).shuffle(candidates)
        usable = (sample for sample in candidates if _is_usable(op, sample))
        return [sample for _, sample in zip(range(count), usable, strict=False)]


def _is_usable(op, sample):
    try:
        module = Calls(op, [sample])
        results = tensors(module.expected(module.inputs))
    except (RuntimeError, AssertionError):
        return False
    return bool(results) and all(
        tensor.layout is torch.strided and tensor.numel() <= MOST_ELEMENTS
        for tensor in (*module.inputs, *results)
    )


def export(module):
    """None if PyTorch cannot export it."""
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            return torch.export.export(module, tuple(x.clone() for x in module.inputs))
    except Exception:
        return None


def plainest(op):
    """One float32 sample that exports, for comparing converters: with no empty or rank-0 input
    if there is such a sample."""
    modules = [Calls(op, [sample]) for sample in samples(op, torch.float32, 24)]
    modules.sort(key=lambda module: not all(x.ndim and x.numel() for x in module.inputs))
    return next((module for module in modules if export(module)), None)
