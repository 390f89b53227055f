"""Each model converts with the defaults, and is then compared with PyTorch on fresh inputs."""

import socket

import pytest
import torch

import pippin
from tests.support.zoo import tensors
from tests.wild import audio, detectors, vision  # noqa: F401
from tests.wild.refused import REFUSED
from tests.wild.registry import MODELS

TOLERANCE = 0.03
FRESH_CALLS = 3


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*_, **__):
        raise OSError("these tests download nothing")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.fixture(autouse=True)
def noise_in_one_order(monkeypatch):
    """With one seed, the runtime then draws what PyTorch does, which goes by memory layout."""
    draw = torch.randn_like
    monkeypatch.setattr(torch, "randn_like", lambda x, **options: draw(x.contiguous(), **options))


def test_nine_in_ten_of_sixty_are_right():
    assert REFUSED.keys() <= MODELS.keys()
    assert len(MODELS) >= 60
    assert len(REFUSED) <= len(MODELS) / 10


@pytest.mark.wild
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_model(name, tmp_path):
    torch.manual_seed(0)
    wild, path = MODELS[name](), tmp_path / "model.mlpackage"
    if name in REFUSED:
        refusals = pippin.explain(wild.model, wild.call(), **wild.options)
        assert refusals[0].code == REFUSED[name][0]
        return
    pippin.convert(wild.model, wild.call(), path=path, **wild.options)
    package = pippin.load(path)
    answers = []
    for seed, call in enumerate([wild.call] * FRESH_CALLS + wild.other_calls, 1):
        args = call()
        got, wanted = (answer(each, args, seed) for each in (package, wild.model))
        answers.append(wanted)
        (got_tables, got), (tables, wanted) = map(wild.split, (got, wanted))
        for pair in zip(got_tables, tables, strict=True):
            assert_same_rows(*pair)
        for pair in zip(got, wanted, strict=True):
            assert is_close(*pair)
    assert not all(map(is_close, *answers[:2])), "the model's answer hardly depends on its input"


def answer(model, args, seed):
    torch.manual_seed(seed)
    return list(tensors(model(*args)))


def is_close(got, wanted):
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if wanted.is_floating_point():
        return (got - wanted).norm() <= TOLERANCE * wanted.norm()
    return torch.equal(got, wanted)


def assert_same_rows(got, wanted):
    """Each row has its like in the other table. A table is a list of groups of columns."""
    assert len(got[0]) == len(wanted[0]) > 0
    errors = [
        torch.cdist(ours, theirs) / theirs.norm(dim=1).clamp(min=1e-6)
        for ours, theirs in zip(got, wanted, strict=True)
    ]
    is_like = torch.stack(errors).amax(0) <= TOLERANCE
    assert is_like.any(0).all() and is_like.any(1).all()
