"""Small PyTorch programs that have gone wrong on their way to Core ML.

Importing a module of cases fills `CASES`; `CASES[name]()` builds a fresh `Case`.
The right answer is always what eager PyTorch returns.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import Dim

from tests.support.compare import rand


@dataclass
class Case:
    """A module and the calls to make on it: `example_inputs`, then `other_inputs` in order.

    A module with mutable buffers keeps its state from one call to the next. An exported
    program shares buffers with its module, so build the case again for the eager reference.
    """

    module: torch.nn.Module
    example_inputs: tuple
    dynamic_shapes: Any = None  # as torch.export.export takes it
    other_inputs: list = field(default_factory=list)


CASES = {}  # name -> function that returns a Case; its .source says where the form comes from


def case(source):
    """Register a case. Every build is the same, in eval mode, with weights float16
    holds exactly.
    """

    def register(fn):
        @functools.wraps(fn)
        def build():
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                built = fn()
            built.module.eval().requires_grad_(False)
            for weight in built.module.parameters():
                weight.copy_(weight.half())
            return built

        if fn.__name__ in CASES:
            raise ValueError(f"two cases are named {fn.__name__}")
        build.source = source
        CASES[fn.__name__] = build
        return build

    return register


def dynamic_batch(static, *batched):
    """The same case with dim 0 of the inputs at the given positions free between 1 and 8."""
    batch = Dim("batch", min=1, max=8)
    inputs = static.example_inputs

    def resized(x, size):
        fresh = rand(size, *x.shape[1:])
        return fresh > 0 if x.dtype == torch.bool else fresh

    return Case(
        static.module,
        inputs,
        dynamic_shapes=tuple({0: batch} if i in batched else None for i in range(len(inputs))),
        other_inputs=[
            tuple(resized(x, size) if i in batched else x for i, x in enumerate(call))
            for size, call in zip((1, 8), (inputs, *static.other_inputs, inputs), strict=False)
        ],
    )
