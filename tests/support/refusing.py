"""Calls that Core ML will never run, and a way to refuse any other."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor, nn

from pippin.lowering import Unsupported
from pippin.lowering.interpreter import Interpreter


@torch.library.custom_op("pippin_tests::warp", mutates_args=())
def warp(x: Tensor, amount: float) -> Tensor:
    return x + amount * x.flip(-1).sin()


@warp.register_fake
def _(x, amount):
    return torch.empty_like(x)


def spectrum(x):
    """One refused call: the singular values of each row, seen as a 4 by 4 matrix."""
    return torch.linalg.svdvals(x.unflatten(-1, (4, 4)))


class Layers(nn.Module):
    """`body(layers, *inputs)`, with linear layers of these (in, out) sizes and these buffers."""

    def __init__(self, body, *sizes, **buffers):
        super().__init__()
        self.body = body
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.fc = nn.ModuleList(nn.Linear(*size) for size in sizes)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.body(self, x)


@contextmanager
def refusing(is_refused):
    """Makes the lowerings refuse each node for which `is_refused` is true."""
    original = Interpreter._lower

    def lower(self, node, *rest):
        if not self._decomposing and is_refused(node):
            raise Unsupported("the test refuses it")
        return original(self, node, *rest)

    with mock.patch.object(Interpreter, "_lower", lower):
        yield
