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
from tests.support.refusing import random_model, refusing


def through_complex(m, a, b):
    return torch.view_as_real(torch.complex(a, b) * (0.5 + 0.5j)).sum(-1)


def check(seed, path):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model = random_model(chance, [through_complex])
    rate, is_flexible = chance.choice([10, 25, 50]), seed % 3 == 0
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
