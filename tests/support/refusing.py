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


# Each takes the model and two (batch, 4) tensors, and gives another.
STEPS = [
    lambda m, a, b: m.fc[0](a),
    lambda m, a, b: m.fc[1](a).tanh(),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: a @ m.fc[0].weight.T.cos(),
    lambda m, a, b: torch.cat([a.chunk(2, 1)[1], b.chunk(2, 1)[0]], 1),
    lambda m, a, b: a.reshape(a.shape[0] * 2, 2).flip(1).reshape(b.shape[0], 4),
    lambda m, a, b: a.sort(1).values - b.sum() / b.shape[0],
    lambda m, a, b: torch.where(torch.arange(4) % 2 == 0, a, b),
    lambda m, a, b: a[:, torch.arange(4).flip(0)] + torch.arange(b.shape[0])[:, None] / 8,
    lambda m, a, b: a.view(-1, 1, 1, 2, 1, 2).transpose(3, 5).sin().reshape(-1, 4),
    lambda m, a, b: b + m.first.add_(a.mean(0)).tanh(),
    lambda m, a, b: b * m.second.mul_(0.5).add_(a.amax(0).tanh()),
    lambda m, a, b: a - m.first,
]


def random_model(chance, more_steps=()):
    program = [
        (
            chance.choice([*STEPS, *more_steps]),
            max(0, made - chance.choice([0, 0, 1, 3])),
            chance.randint(0, made),
        )
        for made in range(chance.randint(4, 10))
    ]
    also = chance.randrange(len(program))

    def body(m, x):
        values = [x]
        for step, a, b in program:
            values.append(step(m, values[a], values[b]))
        return values[-1], values[also]

    return Layers(body, (4, 4), (4, 4), first=torch.zeros(4), second=torch.zeros(4))
