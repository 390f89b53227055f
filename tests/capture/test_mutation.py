"""In-place ops on tensors, their views and the inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import pippin
from tests.support.compare import assert_converts, rand

VIEWS = {
    "slice": lambda y: y[:, 1:3],
    "strided": lambda y: y[..., ::2],
    "nested": lambda y: y[:, 2][:, 1:],
    "transposed": lambda y: y.transpose(1, 2)[:, 0],
    "permuted": lambda y: y.permute(2, 0, 1)[1:],
    "moved": lambda y: y.movedim(0, 2)[1],
    "reshaped": lambda y: y.reshape(-1, 16)[:, 3:9],
    "reshaped_copy": lambda y: y.mT.reshape(-1, 16),
    "unbound": lambda y: y.unbind(1)[2],
    "chunk": lambda y: y.chunk(2, -1)[1],
    "narrow": lambda y: y.narrow(1, -3, 2),
    "diagonal": lambda y: y.diagonal(0, 1, 2),
    "same_dtype": lambda y: y.float(),
    "other_dtype": lambda y: y.double(),
    "dropout": lambda y: F.dropout(y, training=False),
    "data": lambda y: y.data,
}


@pytest.mark.parametrize("flexible", [None, ({0: Dim("n", max=5)},)], ids=["fixed", "flexible"])
def test_a_write_reaches_the_base_and_its_other_views(flexible):
    def write_through(view, x):
        y = x * 2
        sibling, copied, part = y[:, 1], y + 0, view(y)
        part.mul_(3).add_(1)
        y[:, 0] -= 1
        return y, sibling, copied, part

    def function(x):
        return {name: write_through(view, x) for name, view in VIEWS.items()}

    others = [(rand(5, 4, 4),), (rand(1, 4, 4),)] if flexible else []
    assert_converts(function, rand(3, 4, 4), others=others, dynamic_shapes=flexible)


def test_the_written_tensor_keeps_its_dtype():
    def function(x):
        small, flags, compared = (x * 40).abs().to(torch.uint8), x > 0, x.clone()
        small += torch.tensor([250, 250, 250, 250], dtype=torch.int32)[: len(x)].to(torch.uint8)
        flags |= x < -1
        compared.gt_(0)
        whole = torch.zeros(4, dtype=torch.long)
        whole[1:] = x[1:] * 3
        single = x.clone()
        single += x.double()
        return small, flags, compared, whole, single

    assert_converts(function, torch.tensor([0.5, -1.5, 2.25, -0.25]))


def test_inputs_and_out_arguments():
    def function(x, y):
        x[0].zero_()
        x.clamp_(-1, 1).t_()
        x[1:].fill_diagonal_(7)
        torch.add(x[0], 1, out=y[:2])
        values, places = torch.empty(2), torch.empty(2, dtype=torch.long)
        torch.max(x, 0, out=(values, places))
        return x, y.masked_fill_(y > 1, 5), values, places

    assert_converts(function, rand(2, 3), rand(4))


def test_a_write_that_cannot_be_followed_is_refused():
    def function(x):
        y = x + 1
        y.view(torch.int32).add_(1)
        return y

    (refusal,) = pippin.explain(function, (rand(2),))
    assert "writes through" in refusal.reason
    assert refusal.source == f"test_mutation.py:{function.__code__.co_firstlineno + 2}"
