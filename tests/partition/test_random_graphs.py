"""Random calls of random graphs are refused, and the whole still matches eager PyTorch."""

import copy
import random
import zlib

import pytest
import torch
from torch.export import Dim

import pippin
from pippin.package.plan import Plan
from pippin.package.reader import read
from tests.support.compare import assert_same, rand
from tests.support.refusing import Layers, refusing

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
    lambda m, a, b: torch.view_as_real(torch.complex(a, b) * (0.5 + 0.5j)).sum(-1),
    lambda m, a, b: a.view(-1, 1, 1, 2, 1, 2).transpose(3, 5).sin().reshape(-1, 4),
    lambda m, a, b: b + m.first.add_(a.mean(0)).tanh(),
    lambda m, a, b: b * m.second.mul_(0.5).add_(a.amax(0).tanh()),
    lambda m, a, b: a - m.first,
]


def random_model(chance):
    program = [
        (chance.choice(STEPS), max(0, made - chance.choice([0, 0, 1, 3])), chance.randint(0, made))
        for made in range(chance.randint(4, 10))
    ]
    also = chance.randrange(len(program))

    def body(m, x):
        values = [x]
        for step, a, b in program:
            values.append(step(m, values[a], values[b]))
        return values[-1], values[also]

    return Layers(body, (4, 4), (4, 4), first=torch.zeros(4), second=torch.zeros(4))


def check(seed, path):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model, rate, is_flexible = random_model(chance), chance.choice([10, 25, 50]), seed % 3 == 0
    reference, refused = copy.deepcopy(model), set()
    calls = [rand(batch if is_flexible else 3, 4) for batch in (3, 1, 5)]
    shapes = {"x": {0: Dim("batch", min=1, max=5)}} if is_flexible else None

    def is_refused(node):
        if zlib.crc32(f"{seed}{node.name}".encode()) % 100 < rate:
            refused.add(node.name)
        return node.name in refused

    with refusing(is_refused):
        report = pippin.convert(
            model,
            calls[0],
            path=path,
            dynamic_shapes=shapes,
            fallback=True,
            precision="float32",
            verify=False,
        )
    loaded = pippin.load(path)
    for x in calls:
        assert_same(loaded(x), reference(x), 5e-3)
    package = read(path)
    assert (Plan.read(package) is not None) == bool(refused)
    held = [each.name for one in package.functions.values() for each in one.interface.states]
    assert len(held) == len(set(held))
    places = [step.runs_on for step in report.split.steps] if refused else []
    assert all(map(str.__ne__, places, places[1:]))


@pytest.mark.parametrize("seed", range(24))
def test_matches_eager(seed, tmp_path):
    check(seed, tmp_path / "model.mlpackage")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24, 200))
def test_more_match_eager(seed, tmp_path):
    check(seed, tmp_path / "model.mlpackage")
